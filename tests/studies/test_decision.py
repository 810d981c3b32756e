import math

import numpy as np
import pytest

from headlab.tools.studies.comparison import compare
from headlab.tools.studies.decision import decide, extra_training
from headlab.tools.studies.measure import recall_against_loss
from headlab.tools.studies.reruns import commands
from headlab.tools.studies.tables import as_json, as_text
from headlab.tools.study_plan import StudyPlan
from tests.studies.folders import compared, fake_run, write_group

LUCK = [0.0, 0.1, -0.1]
TARGET = {"layers": 24, "width": 1024, "heads": 16, "context": 8192}
MIB = 2**20  # at that target MHA needs 768, GQA 192 and MQA, as two KV heads, 96


def decided(budget, **gaps):
    rng = np.random.default_rng(0)
    runs = [
        fake_run(kind, seed, 3 + gap + luck + rng.normal(0, 0.001))
        for kind, gap in gaps.items()
        for seed, luck in enumerate(LUCK)
    ]
    plan = StudyPlan(target=budget and TARGET | {"cache_budget": budget})
    return compare(runs, None, None, plan)


@pytest.mark.parametrize(
    ("budget", "gaps", "expected"),
    [
        ("1GB", (0, 0.1, 0.2), ("mha", "mha", 768 * MIB)),
        ("192MiB", (0, 0.1, 0.2), ("gqa-kv2", "gqa-kv4", 192 * MIB)),
        ("200MB", (0, 0.1, 0.2), ("mqa", "gqa-kv2", 96 * MIB)),
        ("1GB", (0, 0.005, 0.2), ("gqa-kv2", "gqa-kv4", 192 * MIB)),  # a tie
        ("1GB", (0, 0.005, 0.01), ("mqa", "gqa-kv2", 96 * MIB)),
        ("1MB", (0, 0.1, 0.2), (None, None, None)),
    ],
)
def test_the_best_that_fits_is_taken_and_a_tie_goes_to_the_smaller(budget, gaps, expected):
    result = decided(budget, **dict(zip(("mha", "gqa", "mqa"), gaps, strict=True)))
    found = as_json(result)["recommendation"]
    assert (found["name"], found["layout"], found["cache_bytes"]) == expected
    assert " ".join(as_text(result, []).split()).startswith(found["reason"])


def test_without_a_budget_there_is_a_decision_and_no_recommendation():
    found = as_json(decided(None, mha=0, gqa=0.005, mqa=0.1))
    assert found["recommendation"] is None
    assert found["decision"].startswith("Take gqa-kv2") and "1M parameters" in found["decision"]


def test_candidates_get_seeds_until_they_are_told_apart():
    def runs(kind, losses):
        return [fake_run(kind, seed, loss) for seed, loss in enumerate(losses)]

    every = runs("mha", [1, 1, 1]) + runs("gqa", [3, 3.03, 3]) + runs("mqa", [3.03, 3, 3.01])
    assert not compare(every, None, None, StudyPlan(12)).open_pairs
    result = compare(every, None, None, StudyPlan(12, target=TARGET | {"cache_budget": "1GB"}))
    assert not result.open_pairs  # MHA fits, and has beaten both
    result = compare(every, None, None, StudyPlan(12, target=TARGET | {"cache_budget": "300MB"}))
    assert [(a.name, b.name) for a, b in result.open_pairs] == [("gqa-kv2", "mqa")]
    assert "with gqa-kv4 (trained here as gqa-kv2) is still open" in decide(result).text
    assert "max_seeds=12" in commands(result, [], [])[0]
    assert "seed=range" in commands(result, [], ["--margin", "0.01"])[0]


def test_a_group_that_stopped_on_lucky_seeds_is_not_taken():
    luck = [-0.06] * 5 + [0.05] * 7
    runs = [
        fake_run(kind, seed, 3 + luck[seed] + gap * (1 + seed / 1000))
        for kind, gap, seeds in (("mha", 0, 12), ("gqa", 0.025, 12), ("mqa", 0.04, 5))
        for seed in range(seeds)
    ]
    result = compare(runs, None, None, StudyPlan(12))
    assert decide(result).text.startswith("Take mha") and len(result.frontier) == 3
    assert "the best smaller one, gqa-kv2" in decide(result).text


def test_the_extra_training_follows_the_curve(tmp_path):
    for folder in write_group(tmp_path, "mha", [3.0, 3.0]):
        rows = [f"{n},{n},{3 - 0.5 * math.log(n / 100)}" for n in range(10, 101, 10)]
        (folder / "metrics.csv").write_text("\n".join(["step,tokens,val/loss", *rows]))
    result = compared(tmp_path)
    assert extra_training(result, result.baseline, 0.5 * math.log(1.2)) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("gap", "far", "warned"),
    [(-0.1, 0.0, "recalls less"), (-0.1, 0.3, None), (0.1, 0.0, None), (0.1, 0.9, "recalls more")],
)
def test_recall_that_disagrees_with_the_loss_is_warned_of(gap, far, warned):
    result = decided(None, mha=0, mqa=gap)
    for row, score in zip(result.rows, (0.3, far), strict=True):
        row.recall_by_distance = {
            8: {seed: 0.6 - score + seed / 100 for seed in range(3)},  # the mean hides it
            64: {seed: score * (1 + seed / 100) for seed in range(3)},
        }
    found = list(recall_against_loss(result))
    assert [warned in line and "64 tokens back" in line for line in found] == [True] * bool(warned)


def ladder(gap_at, seeds=5, seed=0):
    rng = np.random.default_rng(seed)
    return [
        fake_run(
            kind,
            seed,
            4 - n / 4 + gap + rng.normal(0, 0.003),
            settings={"study": "ladder", "model.width": 32 * 2**n, "train.steps": 100 * 4**n},
            params=10_000 * 4**n,
            tokens=1000 * 4**n,
        )
        for n in range(4)
        for kind, gap in (("mha", 0), ("mqa", gap_at(n)))
        for seed in range(seeds)
    ]


@pytest.mark.parametrize(
    ("first", "step", "expected"),
    [
        (0.02, 0.02, "grows"),
        (-0.02, -0.02, "grows"),
        (0.08, -0.02, "shrinks"),
        (0.06, -0.04, "reverses"),
        (0.03, 0, "no trend"),
    ],
)
def test_a_ladder_compares_within_sizes_and_finds_the_trend(first, step, expected):
    result = compare(ladder(lambda n: first + step * n), None, None)
    assert [row.against and row.against.name for row in result.rows[:4]] == [
        *(None, "mha width=32"),
        *(None, "mha width=64"),
    ]
    assert not result.warnings and result.baseline.name == "mha width=256"
    (trend,) = as_json(result)["trends"]
    assert (trend["name"], trend["trend"]) == ("mqa", expected)
    assert trend["slope"] == pytest.approx(step / 2, abs=0.002)
    assert trend["larger_interval"][0] < first + 3.5 * step < trend["larger_interval"][1]


def test_the_held_out_size_shows_a_bend():
    straight, bent = ladder(lambda n: 0.01 * n), ladder(lambda n: 0.1 * (n == 3))
    assert "that held" in as_text(compare(straight, None, None), [])
    assert "did not hold" in as_text(compare(bent, "mqa width=32", None), [])


def test_a_flat_gap_seldom_shows_a_trend_and_its_interval_covers():
    trends = [compare(ladder(lambda n: 0.03, 3, s), None, None).trends[0] for s in range(100)]
    assert sum(trend.direction != "no trend" for trend in trends) <= 10
    assert sum(low < 0.03 < high for low, high in (t.predicted for t in trends)) >= 90
