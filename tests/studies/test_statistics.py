"""Whole studies are simulated, from runs to verdicts. A seed moves all of its runs together."""

import numpy as np
import pytest
from scipy import stats

from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.statistics import Difference, difference
from tests.studies.folders import fake_run

KINDS = ("mha", "gqa", "mqa", "mla")
EVEN = (0.01,) * 4


def simulate(rng, noise=EVEN, gaps=(0,) * 4, seeds=(range(3),) * 4, rates=(0.01,), margin=0.0):
    luck = rng.normal(0, 0.03, 100)
    runs = [
        fake_run(kind, seed, 3 + gap + luck[seed] + rng.normal(0, sd), settings={"train.lr": lr})
        for kind, sd, gap, own in zip(KINDS, noise, gaps, seeds, strict=True)
        for seed in own
        for lr in rates
    ]
    return Comparison(runs, None, margin).groups


NO_DIFFERENCE = {
    "three seeds": {},
    "two seeds": {"seeds": [range(2)] * 4},
    "one noisy group": {"noise": (0.002, 0.002, 0.002, 0.05)},
    "partly shared seeds": {"seeds": [range(4), range(1, 5), range(2, 6), range(3)]},
    "no shared seeds": {"seeds": [range(6), range(10, 12), range(20, 23), range(30, 33)]},
    "best of three rates": {"rates": (0.01, 0.02, 0.04)},
}


@pytest.mark.parametrize("studies", [300, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", NO_DIFFERENCE)
def test_with_no_true_difference_at_most_5_percent_of_tables_call_one(case, studies):
    # A margin of 0, so that no false call can hide behind "equivalent".
    rng = np.random.default_rng(0)
    tables = (simulate(rng, **NO_DIFFERENCE[case]) for _ in range(studies))
    calls = sum(any(group.verdict in ("better", "worse") for group in rows) for rows in tables)
    print(f"{case}: {calls / studies:.1%}")
    assert calls <= stats.binom.ppf(0.99, studies, 0.05)


@pytest.mark.parametrize(("seeds", "gap"), [(3, 0.15), (5, 0.05)])
def test_a_planted_difference_is_found_with_its_sign(seeds, gap):
    rng = np.random.default_rng(1)
    tables = [simulate(rng, gaps=(0, 0, gap, -gap), seeds=[range(seeds)] * 4) for _ in range(200)]
    found = [
        np.mean([rows[i].verdict == v for rows in tables]) for i, v in [(2, "worse"), (3, "better")]
    ]
    print(f"{seeds} seeds, gap {gap}: {found}")
    assert min(found) > 0.9
    assert np.mean([rows[1].verdict != "inconclusive" for rows in tables]) < 0.05


def test_a_gap_just_outside_the_margin_is_seldom_called_equivalent():
    rng = np.random.default_rng(2)
    tables = [simulate(rng, (0.002,) * 4, (0, 0.0201, 0, 0), margin=0.02) for _ in range(200)]
    assert np.mean([rows[1].verdict == "equivalent" for rows in tables]) < 0.05
    assert np.mean([rows[2].verdict == "equivalent" for rows in tables]) > 0.7


def test_the_paired_interval_is_scipys_at_the_shared_level():
    a, b = np.random.default_rng(3).normal(3, 0.1, (2, 5))
    gap = difference(dict(enumerate(a)), dict(reversed(list(enumerate(b)))), 0.05 / 4, 0)
    interval = gap.mean - gap.half_width, gap.mean + gap.half_width
    assert interval == pytest.approx(stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / 4))


def test_without_shared_seeds_the_interval_holds_welchs():
    a, b = [3.0, 3.1, 3.3], [3.2, 3.25, 3.4, 3.5]
    gap = difference(dict(enumerate(a)), dict(enumerate(b, 10)), 0.05, 0)
    welch = stats.ttest_ind(a, b, equal_var=False)
    assert not gap.pairs
    assert gap.mean / gap.half_width * stats.t.ppf(0.975, 2) == pytest.approx(welch.statistic)
    assert gap.mean - gap.half_width < welch.confidence_interval().low


def test_the_level_is_shared_among_all_groups_and_all_pairs_of_rates():
    rows = simulate(np.random.default_rng(4), rates=(0.01, 0.02))
    assert [group.gap.alpha for group in rows[1:]] == pytest.approx([0.05 / (3 * 2 * 2)] * 3)


@pytest.mark.parametrize(
    ("mean", "half_width", "expected"),
    [
        (0.05, 0.04, "worse"),
        (-0.05, 0.04, "better"),
        (0.01, 0.005, "equivalent"),  # clear of 0, and too small to matter
        (0.018, 0.005, "worse"),
        (0.0, 0.021, "inconclusive"),
        (0.0, 0.0, "equivalent"),
        (5.0, np.inf, "inconclusive"),
    ],
)
def test_verdicts(mean, half_width, expected):
    assert Difference(mean, half_width, {}, 0.0, 3, 0.05, 0.02).verdict == expected


@pytest.mark.parametrize("baseline", [{0: 3.0}, {0: 3.0, 1: 3.0, 2: 3.0}, {1: 3.0, 2: 3.0}])
def test_one_seed_gets_no_verdict_however_large_the_gap(baseline):
    gap = difference({0: 9.0}, baseline, 0.05, 0.02)
    assert (gap.mean, gap.verdict, gap.seeds_needed) == (6, "inconclusive", 3)


@pytest.mark.parametrize("mean", [0.0, 0.008, 0.03])
def test_the_seeds_asked_for_usually_settle_it_and_half_as_many_do_not(mean):
    spread, rng = 0.02, np.random.default_rng(5)
    seen = difference(
        {0: mean - spread, 1: mean, 2: mean + spread}, dict.fromkeys(range(3), 0), 0.05 / 3, 0.02
    )

    def settled(n):
        draws = rng.normal(mean, spread, (300, n)).tolist()
        gaps = [
            difference(dict(enumerate(d)), dict.fromkeys(range(n), 0), 0.05 / 3, 0.02)
            for d in draws
        ]
        return np.mean([gap.verdict != "inconclusive" for gap in gaps])

    needed = seen.seeds_needed
    assert settled(needed) > 0.75
    assert settled(needed // 2) < 0.6


def test_no_number_of_seeds_settles_no_gap_at_no_margin():
    assert difference({0: -1, 1: 1}, {0: 0, 1: 0}, 0.05, 0.0).seeds_needed is None
