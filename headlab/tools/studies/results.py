"""What a comparison holds: its groups, and the gaps between them."""

from dataclasses import dataclass, field
from itertools import chain

from .groups import Group
from .plan import StudyPlan
from .runs import Run
from .statistics import Difference, Estimate

Pair = tuple[Group, Group]


@dataclass
class Trend:
    """How one layout's gap from the baseline's changes with the size of the model."""

    name: str
    largest: Group  # of that layout
    gaps: dict[int, Estimate]  # by parameters
    slope: Estimate  # for each doubling of them
    direction: str  # grows, shrinks, reverses or no trend


@dataclass
class Comparison:
    groups: list[Group]
    without_result: list[Group]  # those of which no run finished
    baseline: Group  # in a ladder, that of the largest size
    metric: str  # val_loss or val_bpb
    margin: float  # in the metric's unit
    plan: StudyPlan
    left_out: dict[Run, str]  # with the reasons
    gaps: dict[Pair, Difference] = field(default_factory=dict)  # the first minus the second
    trends: list[Trend] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the checkpoints were measured
    decode_context: int | None = None  # of the groups' decode_speed

    @property
    def unit(self) -> str:
        return "nats per token" if self.metric == "val_loss" else "bits per byte"

    @property
    def peers(self) -> list[Group]:
        """The baseline and the groups compared with it: all, or a ladder's largest size."""
        return [group for group in self.groups if group.baseline is self.baseline]

    @property
    def candidates(self) -> list[Group]:
        return [group for group in self.peers if not group.at_target or group.at_target.fits]

    @property
    def unbeaten(self) -> list[Group]:
        """The candidates that are not clearly worse than another."""
        candidates = self.candidates
        beaten = {
            group if gap.verdict == "worse" else other
            for (group, other), gap in self.gaps.items()
            if gap.verdict in ("better", "worse") and group in candidates and other in candidates
        }
        return [group for group in candidates if group not in beaten] or candidates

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
