"""What a comparison holds: a row for each group, and the gaps between rows."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from headlab.tools.study_plan import StudyPlan

from .groups import Group
from .runs import Run
from .statistics import Difference, Estimate, verdict

CACHE_BYTES = 2  # for an element, as models are served
TABLE_CONTEXT = 2048  # the table shows decoding at this context, the chart at all of them


@dataclass(frozen=True)
class AtTarget:
    """A row's layout, carried over to the model that the study stands in for."""

    layout: str
    cache_bytes: int
    fits: bool


@dataclass(eq=False)
class Row:
    group: Group
    loss: Estimate
    against: "Row | None" = None  # the baseline; in a ladder, that of its own size
    gap: Difference | None = None  # from that
    verdict: str = "baseline"
    seeds_needed: int | None = None
    at_target: AtTarget | None = None
    # measure.py fills these in from the checkpoints.
    recall_by_distance: dict[int, dict[int, float]] = field(default_factory=dict)  # then by seed
    recall: Estimate | None = None
    decode_speed: dict[int, float] = field(default_factory=dict)  # by context
    train_speed: float | None = None

    @property
    def name(self) -> str:
        return self.group.name

    @property
    def cache_bytes(self) -> float:
        """Per token of the run's context, since a window or a fixed state stops growing."""
        run = self.group.first
        if isinstance(total := run.summary.get("kv_cache_bytes"), int):
            per_token: float = total / run.config["model.context"]
            return int(per_token) if per_token.is_integer() else per_token
        return int(run.summary["kv_elements_per_token"]) * CACHE_BYTES

    @property
    def cache(self) -> float:
        """The size that a decision goes by."""
        return self.at_target.cache_bytes if self.at_target else self.cache_bytes

    @property
    def paired_loss(self) -> float:
        """Its baseline's loss plus its gap. A mean over other seeds would carry their luck."""
        return (
            self.against.loss.mean + self.gap.mean if self.against and self.gap else self.loss.mean
        )

    @cached_property
    def overfit(self) -> Run | None:
        return next((run for run in self.group.runs.values() if run.overfits), None)

    def typical(self, key: str) -> float | None:
        """The median over the seeds, so that one disturbed run does not move it."""
        values = self.group.values(key).values()
        return median(values) if values else None


@dataclass(frozen=True)
class Trend:
    """How one layout's gap from the baseline's changes with the size of the model."""

    name: str
    baseline: str
    gaps: dict[int, Estimate]  # by parameters
    slope: Estimate  # for each doubling of them
    direction: str  # grows, shrinks, reverses or no trend
    larger: int  # a count of parameters that was not trained
    predicted: tuple[float, float] | None  # the gap there
    held_out: tuple[float, float] | None  # the largest size's gap, from the other sizes alone


@dataclass
class Comparison:
    rows: list[Row]
    baseline: Row
    metric: str  # val_loss or val_bpb
    margin: float  # in the metric's unit
    left_out: list[Run]
    plan: StudyPlan
    gaps: dict[tuple[Row, Row], Difference] = field(default_factory=dict)  # first minus second
    trends: list[Trend] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the checkpoints were measured

    @property
    def unit(self) -> str:
        return "nats per token" if self.metric == "val_loss" else "bits per byte"

    @property
    def decode_context(self) -> int | None:
        contexts = [context for row in self.rows for context in row.decode_speed]
        return max((context for context in contexts if context <= TABLE_CONTEXT), default=None)

    @property
    def frontier(self) -> list[Row]:
        """The rows that no other beats on both mean loss and cache size, smallest cache first."""
        found: list[Row] = []
        for row in sorted(self.rows, key=lambda row: (row.cache, row.paired_loss)):
            if not found or row.paired_loss < found[-1].paired_loss:
                found.append(row)
        return found

    @property
    def peers(self) -> list[Row]:
        """The baseline and the rows compared with it: all, or a ladder's largest size."""
        return [row for row in self.rows if self.baseline in (row, row.against)]

    @property
    def candidates(self) -> list[Row]:
        return [row for row in self.peers if not row.at_target or row.at_target.fits]

    def between(self, row: Row, other: Row) -> str | None:
        """The verdict on `row` against `other`, if the two were compared."""
        if (row, other) in self.gaps:
            return verdict(self.gaps[row, other], self.margin)
        if (other, row) not in self.gaps:
            return None
        found = verdict(self.gaps[other, row], self.margin)
        return {"better": "worse", "worse": "better"}.get(found, found)

    @property
    def unbeaten(self) -> list[Row]:
        fit = self.candidates
        return [row for row in fit if all(self.between(row, other) != "worse" for other in fit)]

    @property
    def open_pairs(self) -> list[tuple[Row, Row]]:
        """Unsettled: a row against its baseline, or two candidates that no other has beaten."""
        unbeaten = set(self.unbeaten)
        return [
            (row, other)
            for row, other in self.gaps
            if self.between(row, other) == "inconclusive"
            and (row.against is other or {row, other} <= unbeaten)
        ]
