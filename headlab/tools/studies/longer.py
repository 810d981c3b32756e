"""Is a gap still there with longer training? Short runs favour whatever learns early."""

from dataclasses import dataclass

from .groups import Group
from .statistics import ALPHA, Difference, difference

SEEDS = 3
CLOSING = 2 / 3  # a gap that keeps less than this share of itself is closing


@dataclass
class LongerRuns:
    ahead: Group  # in the short runs
    behind: Group
    times: int  # their steps, over the short runs'
    before: float  # how far behind it was
    after: Difference  # and how far it is now

    @property
    def outcome(self) -> str:
        if self.after.mean <= self.after.half_width:
            return "is not confirmed"
        return "is closing" if self.after.mean < CLOSING * self.before else "holds"

    def choose(self, leader: Group) -> Group:
        """The leader, if its lead is still there. Else a tie goes to the smaller cache."""
        if leader is self.ahead and self.outcome != "is not confirmed":
            return leader
        if abs(self.after.mean) <= self.after.margin:
            return min(leader, self.ahead, self.behind, key=lambda group: group.cache)
        return self.ahead if self.after.mean > 0 else self.behind

    def __str__(self) -> str:
        return (
            f"With {self.times} times the training, the lead of {self.ahead.label} over "
            f"{self.behind.label} goes from {self.before:.3f} to {self.after:.3f}, so it "
            f"{self.outcome}"
        )


def longer_runs(finalists: tuple[Group, ...], metric: str, margin: float) -> LongerRuns | None:
    """None unless there are two, and both have longer runs, all of them sound."""
    runs = [run for group in finalists for run in group.longer.values()]
    if not finalists or not all(group.longer for group in finalists):
        return None
    if any(run.problem or run.overfits for run in runs):
        return None
    ahead, behind = sorted(finalists, key=lambda group: group.paired_loss)
    own, other = ({n: r.summary[metric] for n, r in g.longer.items()} for g in (behind, ahead))
    times = round(runs[0].summary["tokens"] / finalists[0].summary["tokens"])
    # One-sided, since the short runs have said which way to look.
    after = difference(own, other, 2 * ALPHA, margin)
    return LongerRuns(ahead, behind, times, behind.paired_loss - ahead.paired_loss, after)
