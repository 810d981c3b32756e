"""From run folders to verdicts."""

import math
from dataclasses import replace
from itertools import chain, combinations
from typing import Any

from headlab.errors import UserError
from headlab.model import Layout
from headlab.tools.target import Size, Target

from . import fairness
from .groups import Group, differing, group_runs, is_ladder
from .names import find_group, name_and_sort
from .plan import StudyPlan, read_plan
from .runs import Run
from .statistics import ALPHA, Difference, difference, estimate
from .trends import find_trends

SIZE_KEYS = ("model.layers", "model.width", "heads", "head_dim", "model.context")
Pair = tuple[Group, Group]


class Comparison:
    """The groups of some runs, and the gaps between them.

    `margin` is in nats per token. It and `plan` default to those of the runs' study.
    """

    decode_context: int | None = None  # of the groups' decode_speed

    def __init__(
        self,
        runs: list[Run],
        baseline: str | None = None,
        margin: float | None = None,
        plan: StudyPlan | None = None,
    ) -> None:
        require_comparable(runs)
        plan = plan or read_plan(run.folder.parent for run in runs)
        self.plan = plan if margin is None else replace(plan, margin=margin)
        self.target = plan.read_target()

        every = by_settings = group_runs(runs)
        if len(every) == 1:  # with nothing else to compare, the learning rates are the groups
            (only,) = every
            only.name = "This sweep"
            by_rate = ([run for run in only.tried if run.lr == lr] for lr in only.by_lr)
            every = [Group(only.layout, only.settings, tried) for tried in by_rate]
        name_and_sort(every)
        self.groups = groups = [group for group in every if group.runs]
        self.without_result = [group for group in every if not group.runs]
        set_baselines(groups, baseline)
        self.baseline = groups[-1].baseline  # in a ladder, that of the largest size
        self.peers = [group for group in groups if group.baseline is self.baseline]

        self.metric, self.unit, self.margin = "val_loss", "nats per token", self.plan.margin
        if tokenizers_differ(groups):
            self.metric, self.unit = "val_bpb", "bits per byte"
            self.margin *= bits_per_nat(self.baseline)
        for group in groups:
            group.losses = group.values(self.metric)
            group.loss = estimate(group.losses.values())
            group.label, group.cache = group.name, group.summary["kv_cache_bytes"]
            if self.target:
                layout = layout_at_target(group.first.config, self.target)
                group.label, group.cache = layout.short_name, self.target.cache_bytes(layout)
                group.fits = group.cache <= self.target.cache_budget
        self.candidates = [group for group in self.peers if group.fits]

        self.gaps: dict[Pair, Difference] = {}  # the first minus the second
        self.judge()
        self.trends = find_trends(groups, self.baseline, plan)
        self.left_out = {run: run.problem for run in runs if run.problem}  # with the reasons
        for group in by_settings:
            self.left_out |= group.left_out
        self.warnings = [
            *fairness.warnings(groups, plan.analyses),
            *fairness.unequal_terms(self.peers, self.metric),
            *fairness.learning_rates(by_settings),
        ]
        self.notes: list[str] = []  # how the checkpoints were measured

    def judge(self) -> None:
        """Each group against its baseline, and candidates against each other where it matters."""
        others = [group for group in self.groups if group.baseline is not group]
        rivals = list(combinations([group for group in others if group in self.candidates], 2))
        both = len(others) + len(rivals)
        for group in others:
            group.gap = self.add_gap(group, group.baseline, both if self.target else len(others))
        for pair in rivals:  # without a budget, the baseline is the one to match until it is beaten
            if self.target or any(group.verdict == "better" for group in pair):
                self.add_gap(*pair, both)
        for group in self.peers:
            group.on_frontier = not any(
                other.cache <= group.cache and other.paired_loss < group.paired_loss
                for other in self.peers
            )

    def add_gap(self, group: Group, other: Group, comparisons: int) -> Difference:
        # Bonferroni's shares. Any pair of learning rates might have been picked as the best.
        comparisons *= len(group.by_lr) * len(other.by_lr)
        alpha = ALPHA * self.plan.share(min(len(group.runs), len(other.runs))) / comparisons
        self.gaps[group, other] = gap = difference(group.losses, other.losses, alpha, self.margin)
        # The seeds that failed might have been a group's worst, so without them it can only lose.
        if (group.lost_runs and gap.verdict != "worse") or (
            other.lost_runs and gap.verdict != "better"
        ):
            gap.verdict, gap.seeds_needed = "inconclusive", None
        return gap

    @property
    def unbeaten(self) -> list[Group]:
        """The candidates that are not clearly worse than another."""
        beaten = {
            group if gap.verdict == "worse" else other
            for (group, other), gap in self.gaps.items()
            if gap.verdict in ("better", "worse") and {group, other}.issubset(self.candidates)
        }
        return [group for group in self.candidates if group not in beaten] or self.candidates

    @property
    def open_pairs(self) -> list[Pair]:
        """Unsettled: a group against its baseline, or two unbeaten candidates."""
        unbeaten = set(self.unbeaten)
        return [
            (group, other)
            for (group, other), gap in self.gaps.items()
            if gap.verdict == "inconclusive"
            and (other is group.baseline or {group, other} <= unbeaten)
        ]

    @property
    def spoiled(self) -> bool:
        """Whether runs are missing that could change the decision. More seeds would not help."""
        in_play = [*self.unbeaten, *chain(*self.open_pairs)]
        return bool(self.without_result) or any(group.lost_runs for group in in_play)


def require_comparable(runs: list[Run]) -> None:
    texts = {run.summary.get("val_hash"): run for run in runs if not run.problem}
    if not texts:
        listed = "".join(f"\n  {run}: {run.problem}" for run in runs)
        raise UserError(
            "no run has finished with a result, so there is no decision. Resume those that "
            f"stopped. For any that diverged, give a lower train.lr and a new out=:{listed}"
        )
    if len(texts) > 1:
        listed = "".join(f"\n  text {digest}: {run}" for digest, run in texts.items())
        raise UserError(
            "these runs were validated on different text, so their losses cannot be ranked. "
            f"Compare each set alone, or train with one data.val_path. One run of each:{listed}"
        )


def set_baselines(groups: list[Group], wanted: str | None) -> None:
    """In a ladder, each size has its own. Unless another is wanted, it is the first group."""
    ladder = is_ladder(groups)
    if ladder:  # a name such as "mqa width=32" stands for that layout at every size
        wanted = next((group.layout_name for group in groups if group.name == wanted), wanted)
    for group in groups:
        peers = [other for other in groups if not ladder or other.size == group.size]
        group.baseline = find_group(peers, wanted) if wanted else peers[0]


def layout_at_target(config: dict[str, Any], target: Target) -> Layout:
    here = Size(*(config[key] for key in SIZE_KEYS))
    return here.carry(Layout.from_settings(config), target.size)


def bits_per_nat(group: Group) -> float:
    """Bits per byte, for each nat per token."""
    loss, bits = group.summary["val_loss"], group.summary["val_bpb"]
    return float(bits / loss) if loss else 1.0


def tokenizers_differ(groups: list[Group]) -> bool:
    keys, ratios = differing(groups), [bits_per_nat(group) for group in groups]
    # One setting can still give two tokenizers: BPE learnt from other text, or `init`.
    unlike = "data_hash" in keys and not math.isclose(min(ratios), max(ratios), rel_tol=1e-6)
    return unlike or any(key.startswith("tokenizer.") for key in keys)
