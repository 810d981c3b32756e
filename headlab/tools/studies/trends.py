"""Gaps against the size of the model. docs/studies.md gives the method."""

import math
from statistics import linear_regression

from .groups import Group
from .results import Comparison, Trend
from .statistics import ALPHA, estimate

FEWEST_SIZES = 3


def find_trends(result: Comparison) -> list[Trend]:
    layouts: dict[str, dict[object, Group]] = {}  # then by size
    for group in result.groups:
        sizes = layouts.setdefault(group.layout_name, {})
        if group.size in sizes:
            return []  # more differs than the layout and the size
        sizes[group.size] = group
    baselines = layouts.pop(result.baseline.layout_name)
    trends = []
    for sizes in layouts.values():
        gaps = {}  # by the baseline's parameters, then by seed
        for size in sizes.keys() & baselines.keys():
            own, base = sizes[size].values(result.metric), baselines[size].values(result.metric)
            params = baselines[size].first.summary["params"]
            gaps[params] = {seed: own[seed] - base[seed] for seed in own if seed in base}
        if len(gaps) < FEWEST_SIZES or result.baseline.size not in sizes:
            continue
        if seeds := set.intersection(*map(set, gaps.values())):
            alpha = ALPHA * result.plan.share(len(seeds)) / len(layouts)
            shared = {params: [gaps[params][seed] for seed in seeds] for params in sorted(gaps)}
            trends.append(fit_trend(sizes[result.baseline.size], shared, alpha))
    return trends


def fit_trend(largest: Group, gaps: dict[int, list[float]], alpha: float) -> Trend:
    # A line for each seed: seeds are independent, while one seed's sizes share their batches.
    x = [math.log2(params) for params in gaps]
    by_seed = zip(*gaps.values(), strict=True)
    slope = estimate([linear_regression(x, y).slope for y in by_seed], alpha)
    first, *_, last = (estimate(values, alpha) for values in gaps.values())
    if not slope.excludes_zero:
        direction = "no trend"
    elif first.excludes_zero and last.excludes_zero and first.mean * last.mean < 0:
        direction = "reverses"
    else:
        direction = "grows" if slope.mean * (first.mean + last.mean) > 0 else "shrinks"
    measured = {params: estimate(values) for params, values in gaps.items()}
    return Trend(largest.layout_name, largest, measured, slope, direction)
