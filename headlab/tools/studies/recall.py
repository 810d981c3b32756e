"""What runs of `data=recall` or `data=swaps` say of a layout.

A seed either learns such a task or does not, so seeds are counted, and a mean gets no interval.
"""

from collections.abc import Collection
from dataclasses import replace
from statistics import median, median_low

from scipy import stats

from headlab.model import Layout
from headlab.tools.target import RECALL_CONTEXT, size_of
from headlab.training.settings import Flat, with_layout

from .runs import Run

# The p-value at which a capacity is clearly lower. With five seeds each, all five of one layout
# must be below all five of the other.
CLEARLY = 0.005


def shortened(settings: Flat, layout: Layout) -> Flat:
    """The model whose recall a study measures. Its windows and state shrink with the context."""
    here = size_of(settings | layout.settings)
    if here.context > RECALL_CONTEXT:
        layout = here.carry(layout, replace(here, context=RECALL_CONTEXT))
    return with_layout(settings | {"model.context": min(here.context, RECALL_CONTEXT)}, layout)


class Recall:
    def __init__(self, runs: Collection[Run]) -> None:
        self.runs = runs  # one for each seed
        self.capacities: list[int] = [run.summary["capacity"] for run in runs]
        self.capacity = median_low(self.capacities)
        # Each seed's accuracy, by difficulty
        self.curves = [{int(n): share for n, share in r.summary["accuracy"].items()} for r in runs]
        self.accuracy = {n: median(curve[n] for curve in self.curves) for n in self.curves[0]}
        self.hardest = max(self.accuracy)
        self.solved = self.capacities.count(self.hardest)

    def __str__(self) -> str:
        return f"{self.solved} of {len(self.runs)}"

    def is_below(self, other: "Recall") -> bool:
        """By a permutation test, which assumes nothing of how the capacities are spread."""
        if self.capacity >= other.capacity or min(len(self.runs), len(other.runs)) < 2:
            return False
        test = stats.permutation_test(
            (self.capacities, other.capacities),
            lambda own, _, axis: own.mean(axis),
            alternative="less",
            random_state=0,
        )
        return bool(test.pvalue <= CLEARLY)
