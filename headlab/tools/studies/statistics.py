"""Intervals, verdicts, and how many seeds a verdict needs. docs/compare.md gives the reasons."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

ALPHA = 0.05  # the chance that any interval in a table of differences misses
POWER = 0.8  # the chance that the seeds asked for reach a verdict
FIRST_SEEDS = 3  # asked for where there is no spread to go by
SEED_COUNTS = (*range(3, 21), 25, 30, 40, 50, 70, 100, 150, 200, 300, 500, 1000)


@dataclass(frozen=True)
class Estimate:
    mean: float
    half_width: float | None  # None: one seed says nothing of the spread

    @property
    def interval(self) -> tuple[float, float] | None:
        half = self.half_width
        return None if half is None else (self.mean - half, self.mean + half)


@dataclass(frozen=True)
class Difference(Estimate):
    pairs: dict[int, float]  # the difference at each seed; empty when the groups are not paired
    spread: float | None  # the standard deviation of one seed's difference
    seeds: int  # that the interval rests on
    alpha: float


def estimate(values: Collection[float], alpha: float = ALPHA) -> Estimate:
    """The mean, with Student's interval."""
    n = len(values)
    half = None if n < 2 else critical(alpha, n) * stdev(values) / math.sqrt(n)
    return Estimate(fmean(values), half)


@cache
def critical(alpha: float, seeds: int) -> float:
    return float(stats.t.isf(alpha / 2, seeds - 1))


def difference(
    group: Mapping[int, float], baseline: Mapping[int, float], comparisons: float
) -> Difference:
    """Group minus baseline, each by seed. The level is shared among `comparisons` (Bonferroni).

    Each difference has its own variance. Pooling them, as Dunnett's test does, gives narrower
    intervals, and false verdicts as soon as one group is noisier than the others.
    """
    alpha = ALPHA / comparisons
    pairs = {seed: group[seed] - baseline[seed] for seed in group if seed in baseline}
    fewer = min(len(group), len(baseline))
    if len(pairs) >= min(2, fewer) and 2 * len(pairs) >= fewer:
        paired = estimate(pairs.values(), alpha)
        spread = stdev(pairs.values()) if len(pairs) > 1 else None
        return Difference(paired.mean, paired.half_width, pairs, spread, len(pairs), alpha)
    mean = fmean(group.values()) - fmean(baseline.values())
    if fewer < 2:
        return Difference(mean, None, {}, None, fewer, alpha)
    # Welch's standard error with the smaller group's degrees of freedom, which is safe at any
    # size. His own estimate of them is too generous with two or three seeds.
    a, b = stdev(group.values()), stdev(baseline.values())
    error = math.sqrt(a**2 / len(group) + b**2 / len(baseline))
    return Difference(mean, critical(alpha, fewer) * error, {}, math.hypot(a, b), fewer, alpha)


def verdict(gap: Estimate, margin: float) -> str:
    """For a difference in loss, where lower is better."""
    if gap.interval is None:
        return "inconclusive"
    low, high = gap.interval
    if -margin <= low and high <= margin:
        return "equivalent"
    return "better" if high < 0 else "worse" if low > 0 else "inconclusive"


def seeds_needed(gap: Difference, margin: float) -> int | None:
    """Seeds in all for a likely verdict, if the gap and its spread are as seen. None: too many."""
    if not gap.spread:
        return FIRST_SEEDS
    counts = np.array(SEED_COUNTS)
    error = gap.spread / np.sqrt(counts)[:, None]

    def within(size: NDArray[np.float64]) -> NDArray[np.float64]:
        """The chance that the mean will lie between -size and size."""
        below, above = special.ndtr((np.stack([-size, size]) - gap.mean) / error)
        return np.asarray(above - below)

    # Inconclusive is a mean too near 0 to be clear of it, and too far to be inside the margin.
    half = error * likely_widths(gap.alpha)
    still_open = (within(half) - within(np.maximum(margin - half, 0))).clip(min=0).mean(1)
    enough = counts[(counts > gap.seeds) & (still_open <= 1 - POWER)]
    return int(enough[0]) if len(enough) else None


@cache
def likely_widths(alpha: float) -> NDArray[np.float64]:
    """For each count of seeds, 20 equally likely half-widths, in true standard errors."""
    freedom = np.array(SEED_COUNTS)[:, None] - 1
    spreads = np.sqrt(stats.chi2.ppf(np.linspace(0.025, 0.975, 20), freedom) / freedom)
    return np.asarray(stats.t.isf(alpha / 2, freedom) * spreads)
