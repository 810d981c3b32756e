"""From runs to verdicts: which gaps are tested, and which of them are still open."""

from dataclasses import replace
from itertools import chain, combinations

from . import fairness, scorecard
from .groups import Group, Pair, group_runs, split_by_rate, tokenizers_differ
from .names import name_and_sort, name_at_target, set_baselines
from .plan import StudyPlan, read_plan
from .runs import Run, sort_runs
from .statistics import ALPHA, Difference, difference
from .trends import find_trends


class Comparison:
    """The groups of some runs, and the gaps between them.

    `margin` is in nats per token. It and `plan` default to those of the runs' study.
    """

    metric, unit = "val_loss", "nats per token"
    decode_context: int | None = None  # of the groups' decode_speed

    def __init__(
        self,
        given: list[Run],
        baseline: str | None = None,
        margin: float | None = None,
        plan: StudyPlan | None = None,
    ) -> None:
        runs, self.recall_runs, longer_runs = sort_runs(given)
        plan = plan or read_plan(run.folder.parent for run in runs)
        self.plan = plan if margin is None else replace(plan, margin=margin)
        self.target, self.margin = plan.read_target(), self.plan.margin

        by_settings = group_runs(runs)
        self.arrange(split_by_rate(by_settings), baseline)
        for group in self.groups:
            group.add_results(self.metric, self.recall_runs, longer_runs)
        self.judge()
        self.trends = [] if self.task else find_trends(self.groups, self.baseline, plan)

        self.notes: list[str] = []  # how the checkpoints were measured
        self.warnings = [
            *fairness.warnings(self.groups, plan.analyses),
            *fairness.unequal_terms(self.peers),
            *fairness.learning_rates(by_settings),
        ]
        self.left_out = fairness.left_out(given, by_settings + self.groups, self.recall_runs)

    def arrange(self, groups: list[Group], baseline: str | None) -> None:
        """Name the groups, and choose their baseline and the measure of their loss."""
        name_and_sort(groups)
        self.without_result = [group for group in groups if not group.runs]
        self.groups = groups = [group for group in groups if group.runs]
        if self.target:
            name_at_target(groups, self.target)
        planned = (g.name for g in groups if g.layout and g.layout.name == self.plan.baseline)
        set_baselines(groups, baseline or next(planned, None))
        self.baseline = groups[-1].baseline  # in a ladder, that of the largest size
        self.peers = [group for group in groups if group.baseline is self.baseline]
        self.task = self.baseline.first.task
        if tokenizers_differ(groups):
            self.metric, self.unit = "val_bpb", "bits per byte"
            self.margin *= self.baseline.bits_per_nat

    def judge(self) -> None:
        """Each group against its baseline, and candidates against each other where it matters."""
        fitting = [group for group in self.peers if group.fits]
        self.passed_over = {group: why for group in fitting if (why := group.forgets(fitting))}
        self.candidates = [group for group in fitting if group not in self.passed_over]
        self.gaps: dict[Pair, Difference] = {}  # the first minus the second
        self.findings: list[dict[str, str]] = []
        if self.task:  # its seeds are counted instead
            return
        others = [group for group in self.groups if group.baseline is not group]
        rivals = list(combinations([group for group in others if group in self.candidates], 2))
        both = len(others) + len(rivals)
        for group in others:
            group.gap = self.add_gap(group, group.baseline, both if self.target else len(others))
        if self.baseline.first.study == "scorecard":
            self.findings, self.unsettled = scorecard.check(self.peers, self.add_gap)
            return
        for pair in rivals:  # without a budget, the baseline is the one to match until it is beaten
            beaten = any(group.verdict == "better" for group in pair)
            if self.target or beaten or self.baseline in self.passed_over:
                self.add_gap(*pair, both)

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
    def frontier(self) -> list[Group]:
        """The groups whose loss no other beats without a larger cache."""
        peers = [] if self.task else self.peers
        return [
            group
            for group in peers
            if not any(g.cache <= group.cache and g.paired_loss < group.paired_loss for g in peers)
        ]

    @property
    def unbeaten(self) -> set[Group]:
        """The candidates that are not clearly worse than another."""
        candidates = set(self.candidates)
        beaten = {
            group if gap.verdict == "worse" else other
            for (group, other), gap in self.gaps.items()
            if gap.verdict in ("better", "worse") and {group, other} <= candidates
        }
        return candidates - beaten or candidates

    @property
    def open_pairs(self) -> list[Pair]:
        """Unsettled: a group against its baseline, or two unbeaten candidates."""
        if self.findings:
            return self.unsettled
        unbeaten = self.unbeaten
        return [
            (group, other)
            for (group, other), gap in self.gaps.items()
            if gap.verdict == "inconclusive"
            and (other is group.baseline or {group, other} <= unbeaten)
        ]

    @property
    def spoiled(self) -> bool:
        """Whether runs are missing that could change the decision. More seeds would not help."""
        in_play = chain(self.unbeaten, *self.open_pairs)
        return bool(self.without_result) or any(group.lost_runs for group in in_play)
