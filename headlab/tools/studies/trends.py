"""Gaps against the size of the model. docs/studies.md gives the method."""

from dataclasses import dataclass

import numpy as np

from .groups import Group
from .plan import StudyPlan
from .statistics import ALPHA, Estimate, estimate

FEWEST_SIZES = 3


@dataclass
class Trend:
    """How one layout's gap from the baseline's changes with the size of the model."""

    largest: Group  # of that layout
    gaps: dict[int, Estimate]  # by parameters
    slope: Estimate  # for each doubling of them
    direction: str  # grows, shrinks, reverses or no trend


def find_trends(groups: list[Group], baseline: Group, plan: StudyPlan) -> list[Trend]:
    by_shape = {(group.layout_name, group.size): group for group in groups}
    if len(by_shape) < len(groups):
        return []  # more differs than the layout and the size
    bases = [group for group in groups if group.layout_name == baseline.layout_name]
    others = [group for group in groups if group.size == baseline.size and group is not baseline]
    trends = []
    for group in others:
        sizes = {b: own for b in bases if (own := by_shape.get((group.layout_name, b.size)))}
        seeds = set(baseline.runs).intersection(*(g.runs for g in (*sizes, *sizes.values())))
        gaps = {
            base.summary["params"]: [own.losses[seed] - base.losses[seed] for seed in seeds]
            for base, own in sizes.items()
        }
        if seeds and len(gaps) >= FEWEST_SIZES:
            alpha = ALPHA * plan.share(len(seeds)) / (len({name for name, _ in by_shape}) - 1)
            trends.append(fit_trend(group, dict(sorted(gaps.items())), alpha))
    return trends


def fit_trend(largest: Group, gaps: dict[int, list[float]], alpha: float) -> Trend:
    """`gaps` is by the baseline's parameters, and then by seed."""
    # A line for each seed: seeds are independent, while one seed's sizes share their batches.
    slopes, _ = np.polyfit(np.log2(list(gaps)), list(gaps.values()), 1)
    slope = estimate(slopes, alpha)
    first, *_, last = (estimate(values, alpha) for values in gaps.values())
    if not slope.excludes_zero:
        direction = "no trend"
    elif first.excludes_zero and last.excludes_zero and first.mean * last.mean < 0:
        direction = "reverses"
    else:
        direction = "grows" if slope.mean * (first.mean + last.mean) > 0 else "shrinks"
    return Trend(largest, {n: estimate(values) for n, values in gaps.items()}, slope, direction)
