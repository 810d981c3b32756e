"""From run folders to verdicts."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import median
from typing import Any

from headlab.errors import UserError
from headlab.model import Layout
from headlab.tools.target import Size, Target

from . import fairness
from .groups import AtTarget, Group, differing, group_runs, is_ladder
from .names import find_group, name_and_sort
from .plan import StudyPlan, read_plans
from .results import Comparison, Pair
from .runs import Run
from .statistics import ALPHA, difference, estimate
from .trends import find_trends

SIZE_KEYS = ("model.layers", "model.width", "heads", "head_dim", "model.context")


def compare(
    runs: Sequence[Run],
    baseline: str | None = None,
    margin: float | None = None,
    plan: StudyPlan | None = None,
) -> Comparison:
    """`margin` is in nats per token. It and `plan` default to those of the runs' study."""
    require_comparable(runs)
    plan = plan or read_plans({run.folder.parent for run in runs})
    margin = plan.margin if margin is None else margin
    every = group_runs(runs)
    left_out = {run: run.problem for run in runs if run.problem}
    for group in every:
        left_out |= group.left_out
    edges = every
    if len(every) == 1:  # with nothing else to compare, the learning rates are the groups
        (only,) = every
        every = [Group(only.settings, [r for r in only.tried if r.lr == lr]) for lr in only.by_lr]
        only.name = "This sweep"
    name_and_sort(every)
    groups = [group for group in every if group.runs]
    set_baselines(groups, baseline)
    base = groups[-1].baseline

    metric = "val_loss"
    if tokenizers_differ(groups):
        metric, margin = "val_bpb", margin * bits_per_nat(base)
    target = plan.read_target()
    for group in groups:
        group.loss = estimate(group.values(metric).values())
        group.train_speed = speed_alone(group)
        group.at_target = at_target(group.first.config, target) if target else None
    without_result = [group for group in every if not group.runs]
    result = Comparison(groups, without_result, base, metric, margin, plan, left_out)
    judge(result)
    lowest = math.inf
    for group in sorted(result.peers, key=lambda group: (group.cache, group.paired_loss)):
        group.on_frontier = group.paired_loss < lowest
        lowest = min(lowest, group.paired_loss)
    result.trends = find_trends(result)
    result.warnings = [*fairness.warnings(result), *fairness.learning_rates(edges)]
    return result


def judge(result: Comparison) -> None:
    """Each group against its baseline, and the candidates against each other where it matters."""

    def add(pair: Pair, comparisons: int) -> None:
        group, other = pair
        own, theirs = group.values(result.metric), other.values(result.metric)
        # Bonferroni's shares. Any pair of learning rates might have been picked as the best.
        comparisons *= len(group.by_lr) * len(other.by_lr)
        alpha = ALPHA * result.plan.share(min(len(own), len(theirs))) / comparisons
        result.gaps[pair] = gap = difference(own, theirs, alpha, result.margin)
        # The seeds that failed might have been a group's worst, so without them it can only lose.
        if (group.lost_runs and gap.verdict != "worse") or (
            other.lost_runs and gap.verdict != "better"
        ):
            gap.verdict, gap.seeds_needed = "inconclusive", None

    pairs = [(group, group.baseline) for group in result.groups if group.baseline is not group]
    rivals = list(combinations([g for g in result.candidates if g is not result.baseline], 2))
    both = len(pairs) + len(rivals)
    for pair in pairs:
        add(pair, both if result.plan.target else len(pairs))
        pair[0].gap = result.gaps[pair]
    for pair in rivals:  # without a budget, the baseline is the one to match until it is beaten
        if result.plan.target or any(group.verdict == "better" for group in pair):
            add(pair, both)


def require_comparable(runs: Sequence[Run]) -> None:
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


def set_baselines(groups: Sequence[Group], wanted: str | None) -> None:
    """In a ladder, each size has its own. Unless another is wanted, it is the first group."""
    ladder = is_ladder(groups)
    if ladder:  # a name such as "mqa width=32" stands for that layout at every size
        wanted = next((group.layout_name for group in groups if group.name == wanted), wanted)
    for group in groups:
        peers = [other for other in groups if not ladder or other.size == group.size]
        group.baseline = find_group(peers, wanted) if wanted else peers[0]


def speed_alone(group: Group) -> float | None:
    """The median over the runs that had the machine to themselves."""
    alone = [run.summary for run in group.runs.values() if run.summary.get("workers", 1) == 1]
    speeds = [speed for summary in alone if (speed := summary.get("tokens_per_second"))]
    return median(speeds) if speeds else None


def at_target(config: dict[str, Any], target: Target) -> AtTarget:
    here = Size(*(config[key] for key in SIZE_KEYS))
    layout = here.carry(Layout.from_settings(config), target.size)
    needed = target.cache_bytes(layout)
    return AtTarget(layout.short_name, needed, needed <= target.cache_budget)


def bits_per_nat(group: Group) -> float:
    """Bits per byte, for each nat per token."""
    loss, bits = group.first.summary["val_loss"], group.first.summary["val_bpb"]
    return float(bits / loss) if loss else 1.0


def tokenizers_differ(groups: Sequence[Group]) -> bool:
    keys, ratios = differing(groups), [bits_per_nat(group) for group in groups]
    # One setting can still give two tokenizers: BPE learnt from other text, or `init`.
    unlike = "data_hash" in keys and not math.isclose(min(ratios), max(ratios), rel_tol=1e-6)
    return unlike or any(key.startswith("tokenizer.") for key in keys)
