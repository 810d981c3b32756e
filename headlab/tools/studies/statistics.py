"""Intervals, verdicts, and how many seeds a verdict needs. docs/compare.md gives the reasons."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean

import numpy as np
from scipy import stats

ALPHA = 0.05  # the chance that any interval in a table of differences misses
POWER = 0.8  # the chance that the seeds asked for reach a verdict
SEED_COUNTS = (*range(3, 21), 25, 30, 40, 50, 70, 100, 150, 200, 300, 500, 1000)
DRAWS = 2000  # simulated studies for each of those counts


@dataclass
class Estimate:
    mean: float
    half_width: float  # infinite with one seed, which says nothing of the spread

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.half_width

    def __format__(self, style: str) -> str:
        half = f" ± {self.half_width:{style.lstrip('+')}}" if self.half_width < math.inf else ""
        return f"{self.mean:{style}}{half}"


@dataclass
class Difference(Estimate):
    pairs: dict[int, float]  # the difference at each seed; empty when the groups are not paired
    error: float  # the standard error of the mean
    seeds: int  # that the interval rests on
    alpha: float
    margin: float  # a difference too small to matter

    @cached_property
    def verdict(self) -> str:
        """For a difference in loss, where lower is better."""
        if abs(self.mean) + self.half_width <= self.margin:
            return "equivalent"
        if self.excludes_zero:
            return "better" if self.mean < 0 else "worse"
        return "inconclusive"

    @cached_property
    def seeds_needed(self) -> int | None:
        """In all, for a likely verdict if the mean and spread are as seen. None: too many."""
        if self.verdict != "inconclusive":
            return None
        if self.seeds == 1:  # there is no spread to go by
            return SEED_COUNTS[0]
        rng = np.random.default_rng(0)
        for seeds in SEED_COUNTS:
            error = self.error * math.sqrt(self.seeds / seeds)
            means = abs(rng.normal(self.mean, error, DRAWS))
            errors_seen = error * np.sqrt(rng.chisquare(seeds - 1, DRAWS) / (seeds - 1))
            halves = critical(self.alpha, seeds) * errors_seen
            settled = (means > halves) | (means + halves <= self.margin)
            if seeds > self.seeds and settled.mean() >= POWER:
                return seeds
        return None


def estimate(values: Collection[float], alpha: float = ALPHA) -> Estimate:
    """The mean, with Student's interval."""
    return Estimate(fmean(values), critical(alpha, len(values)) * standard_error(values))


def standard_error(values: Collection[float]) -> float:
    # statistics.stdev works in exact fractions, which is slow in simulations.
    n = len(values)
    return math.dist(values, [fmean(values)] * n) / math.sqrt(n * (n - 1)) if n > 1 else math.inf


@cache
def critical(alpha: float, seeds: int) -> float:
    return float(stats.t.isf(alpha / 2, max(1, seeds - 1)))


def difference(
    own: Mapping[int, float], other: Mapping[int, float], alpha: float, margin: float
) -> Difference:
    """`own` minus `other`, each by seed.

    Each difference has its own variance. Pooling them, as Dunnett's test does, gives narrower
    intervals, and false verdicts as soon as one group is noisier than the others.
    """
    pairs = {seed: own[seed] - other[seed] for seed in own if seed in other}
    seeds = min(len(own), len(other))
    if len(pairs) >= min(2, seeds) and 2 * len(pairs) >= seeds:
        seeds, mean, error = len(pairs), fmean(pairs.values()), standard_error(pairs.values())
    else:
        # Welch's standard error with the smaller group's degrees of freedom, which is safe at any
        # size. His own estimate of them is too generous with two or three seeds.
        pairs, mean = {}, fmean(own.values()) - fmean(other.values())
        error = math.hypot(standard_error(own.values()), standard_error(other.values()))
    return Difference(mean, critical(alpha, seeds) * error, pairs, error, seeds, alpha, margin)
