"""Gaps against the size of the model. docs/studies.md gives the method and its limits."""

import math
from collections.abc import Sequence
from statistics import fmean, linear_regression

from .groups import head_name
from .rows import Comparison, Row, Trend
from .statistics import ALPHA, estimate

FEWEST_SIZES = 3
LARGER = 2  # times the largest model's parameters: the size whose gap is predicted
Gaps = dict[int, dict[int, float]]  # by parameters, then by seed


def find_trends(result: Comparison) -> list[Trend]:
    groups = [row.group for row in result.rows]
    layouts: dict[str, dict[object, Row]] = {}
    for row in result.rows:
        sizes = layouts.setdefault(head_name(row.group, groups), {})
        if sizes.setdefault(row.group.size, row) is not row:
            return []  # more differs than the layout and the size
    base = layouts.pop(base_name := head_name(result.baseline.group, groups))
    found = []
    for name, sizes in layouts.items():
        pairs = [(row.group, base[size].group) for size, row in sizes.items() if size in base]
        seeds = set.intersection(*(set(g.runs) for pair in pairs for g in pair)) if pairs else ()
        gaps = {
            other.first.summary["params"]: {
                seed: own.values(result.metric)[seed] - other.values(result.metric)[seed]
                for seed in seeds
            }
            for own, other in pairs
        }
        if seeds and len(gaps) >= FEWEST_SIZES:
            alpha = ALPHA * result.plan.share(len(seeds)) / len(layouts)
            found.append(trend(name, base_name, dict(sorted(gaps.items())), alpha))
    return found


def trend(name: str, baseline: str, gaps: Gaps, alpha: float) -> Trend:
    *smaller, largest = gaps
    slope = estimate([slope for slope, _ in lines(gaps)], alpha)
    first, last = (fmean(heights(lines(gaps), params)) for params in (smaller[0], largest))
    low, high = slope.interval or (0, 0)
    direction = "grows" if abs(last) > abs(first) else "shrinks"
    ends = [estimate(gaps[params].values(), alpha).interval for params in (smaller[0], largest)]
    if first * last < 0 and all(end and end[0] * end[1] > 0 for end in ends):
        direction = "reverses"
    held_out = predict({params: gaps[params] for params in smaller}, largest)
    return Trend(
        name,
        baseline,
        {params: estimate(by_seed.values()) for params, by_seed in gaps.items()},
        slope,
        direction if low * high > 0 else "no trend",
        LARGER * largest,
        predict(gaps, LARGER * largest),
        held_out if len(smaller) >= FEWEST_SIZES else None,
    )


def lines(gaps: Gaps) -> list[tuple[float, float]]:
    """(slope, intercept) against log2 of the parameters, for each seed.

    Seeds are independent of each other, while one seed's sizes share batches and first weights.
    """
    x, seeds = [math.log2(params) for params in gaps], next(iter(gaps.values()))
    return [linear_regression(x, [by_seed[seed] for by_seed in gaps.values()]) for seed in seeds]


def heights(fitted: Sequence[tuple[float, float]], params: int) -> list[float]:
    return [intercept + slope * math.log2(params) for slope, intercept in fitted]


def predict(gaps: Gaps, params: int) -> tuple[float, float] | None:
    """Student's interval over the seeds' lines, widened by the most that their mean misses."""
    fitted = lines(gaps)
    miss = max(abs(fmean(heights(fitted, n)) - fmean(seen.values())) for n, seen in gaps.items())
    interval = estimate(heights(fitted, params)).interval
    return interval and (interval[0] - miss, interval[1] + miss)
