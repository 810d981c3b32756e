"""Gaps against the size of the model. docs/studies.md gives the method."""

from dataclasses import dataclass
from itertools import chain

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
    layouts: dict[str, dict[object, Group]] = {}  # then by size
    for group in groups:
        sizes = layouts.setdefault(group.layout_name, {})
        if group.size in sizes:
            return []  # more differs than the layout and the size
        sizes[group.size] = group
    baselines = layouts.pop(baseline.layout_name)
    trends = []
    for sizes in layouts.values():
        pairs = [(sizes[size], baselines[size]) for size in sizes if size in baselines]
        seeds = set(baseline.runs).intersection(*(g.runs for g in chain(*pairs)))
        gaps = {
            base.summary["params"]: [group.losses[seed] - base.losses[seed] for seed in seeds]
            for group, base in pairs
        }
        if seeds and len(gaps) >= FEWEST_SIZES and baseline.size in sizes:
            alpha = ALPHA * plan.share(len(seeds)) / len(layouts)
            trends.append(fit_trend(sizes[baseline.size], dict(sorted(gaps.items())), alpha))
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
