import math

import numpy as np
import pytest

from headlab.errors import UserError
from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.decision import decide, extra_training
from headlab.tools.studies.measure import copying_against_loss
from headlab.tools.studies.plan import StudyPlan
from headlab.tools.studies.reruns import commands
from headlab.tools.studies.tables import as_json, as_text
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
    return Comparison(runs, None, None, plan)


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
    assert not Comparison(every, None, None, StudyPlan(12)).open_pairs
    result = Comparison(every, None, None, StudyPlan(12, target=TARGET | {"cache_budget": "1GB"}))
    assert not result.open_pairs  # MHA fits, and has beaten both
    result = Comparison(every, None, None, StudyPlan(12, target=TARGET | {"cache_budget": "300MB"}))
    assert [(a.name, b.name) for a, b in result.open_pairs] == [("gqa-kv2", "mqa")]
    assert decide(result).text.startswith("No decision yet. Still open: gqa-kv4 against gqa-kv2.")
    assert as_json(result)["recommendation"] is None
    assert "max_seeds=12" in commands(result, [], [])[0]
    assert "seed=range" in commands(result, [], ["--margin", "0.01"])[0]


def test_a_group_that_stopped_on_lucky_seeds_is_not_taken():
    luck = [-0.06] * 5 + [0.05] * 7
    runs = [
        fake_run(kind, seed, 3 + luck[seed] + gap * (1 + seed / 1000))
        for kind, gap, seeds in (("mha", 0, 12), ("gqa", 0.025, 12), ("mqa", 0.04, 5))
        for seed in range(seeds)
    ]
    result = Comparison(runs, None, None, StudyPlan(12))
    assert decide(result).text.startswith("Take mha") and result.frontier == result.groups
    assert "the best smaller one, gqa-kv2" in decide(result).text


def test_the_extra_training_follows_the_curve(tmp_path):
    for folder in write_group(tmp_path, "mha", [3.0, 3.0]):
        rows = [f"{n},{n},{3 - 0.5 * math.log(n / 100)}" for n in range(10, 101, 10)]
        (folder / "metrics.csv").write_text("\n".join(["step,tokens,val/loss", *rows]))
    result = compared(tmp_path)
    assert extra_training(result, result.baseline, 0.5 * math.log(1.2)) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("gap", "far", "warned"),
    [(-0.1, 0.0, "copies less"), (-0.1, 0.3, None), (0.1, 0.0, None), (0.1, 0.9, "copies more")],
)
def test_copying_that_disagrees_with_the_loss_is_warned_of(gap, far, warned):
    result = decided(None, mha=0, mqa=gap)
    for group, score in zip(result.groups, (0.3, far), strict=True):
        group.copies = {  # the mean over the two distances hides it
            seed: {8: 0.6 - score + seed / 100, 64: score * (1 + seed / 100)} for seed in range(3)
        }
    found = list(copying_against_loss(result))
    assert [warned in line and "longest" in line for line in found] == [True] * bool(warned)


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
    result = Comparison(ladder(lambda n: first + step * n), None, None)
    assert [g.baseline.name for g in result.groups[:4]] == 2 * ["mha width=32"] + 2 * [
        "mha width=64"
    ]
    assert not result.warnings and result.baseline.name == "mha width=256"
    (trend,) = as_json(result)["trends"]
    assert (trend["name"], trend["trend"]) == ("mqa", expected)
    assert trend["slope"] == pytest.approx(step / 2, abs=0.002)
    gaps = [gap["difference"] for gap in trend["gaps"]]
    assert gaps == pytest.approx([first + step * n for n in range(4)], abs=0.005)


def test_a_ladders_baseline_can_be_named_at_one_size():
    result = Comparison(ladder(lambda n: 0.01 * n), "mqa width=32")
    assert result.baseline.name == "mqa width=256" and result.trends[0].largest.layout_name == "mha"


def test_a_flat_gap_seldom_shows_a_trend():
    trends = [Comparison(ladder(lambda n: 0.03, 3, s)).trends[0] for s in range(100)]
    assert sum(trend.direction != "no trend" for trend in trends) <= 10


def runs_of(kind, losses, lr=0.01):
    """A loss of None is a run that failed, and one above 10 has diverged."""
    return [
        fake_run(
            kind, seed, loss, settings={"train.lr": lr}, status="finished" if loss else "failed"
        )
        for seed, loss in enumerate(losses)
    ]


def budgeted(runs):
    result = Comparison(runs, plan=StudyPlan(target=TARGET | {"cache_budget": "1GB"}))
    return result, as_json(result)


@pytest.mark.parametrize("seeds", [1, 3])
def test_nothing_is_recommended_while_a_verdict_is_open(seeds):
    runs = runs_of("mha", [3, 3.1, 2.9][:seeds]) + runs_of("mqa", [2.9, 3.2, 2.85][:seeds])
    result, found = budgeted(runs)
    assert found["decision"].startswith("No decision yet") and found["recommendation"] is None
    assert "seed=" in commands(result, [], [])[0]
    assert decide(Comparison(runs)).choice is None


def test_runs_that_all_diverged_decide_nothing():
    with pytest.raises(UserError, match=r"(?s)no decision.*diverged: its loss rose from 10 to 400"):
        Comparison(runs_of("mha", [400, 401, 402]) + runs_of("mqa", [900, 901, 902]))


@pytest.mark.parametrize(
    ("init", "ended", "diverged"),
    [("gpt2", 3.002, False), ("gpt2", 3.04, False), ("gpt2", 3.06, True), (None, 3.002, True)],
)
def test_a_fine_tune_has_diverged_only_if_its_loss_clearly_rose(init, ended, diverged):
    run = fake_run("mha", 0, ended, settings={"init": init}, initial_loss=3.0)
    assert run.problem.startswith("diverged") if diverged else not run.problem


@pytest.mark.parametrize("bad", [None, 11.0])
@pytest.mark.parametrize(
    ("mha", "mqa", "opening"),
    [
        ([3, 3.1, 3], [2, 2.101, "bad"], "mqa failed with seed 2"),
        ([3, 3.1, 3], [3, 3.1001, "bad"], "mqa failed with seed 2"),
        ([2, 2.101, "bad"], [3, 3.1, 3], "mha failed with seed 2"),
        (["bad"] * 3, [2, 2.1, "bad"], "no run of mha has a result"),
        (["bad"] * 3, [2, 2.1, 2], "no run of mha has a result"),
    ],
)
def test_a_layout_does_not_win_by_losing_its_bad_runs(mha, mqa, opening, bad):
    mha, mqa = ([bad if loss == "bad" else loss for loss in losses] for losses in (mha, mqa))
    result, found = budgeted(runs_of("mha", mha) + runs_of("mqa", mqa))
    assert found["decision"].startswith(f"No decision yet: {opening}")
    assert found["recommendation"] is None and not commands(result, [], [])


def test_a_layout_that_loses_even_without_its_bad_runs_holds_nothing_up():
    _, found = budgeted(runs_of("mha", [3, 3.1, 3]) + runs_of("mqa", [4, 4.101, None]))
    assert found["decision"].startswith("mqa failed with seed 2")
    assert found["recommendation"]["name"] == "mha"


def test_a_rate_is_not_the_best_by_losing_its_bad_runs():
    runs = runs_of("mha", [3, 3.1, 3]) + runs_of("mqa", [3.5, 3.601, 3.5])
    result, found = budgeted(runs + runs_of("mqa", [2, 2.1, 99], lr=0.5))
    assert found["recommendation"]["name"] == "mha" and result.groups[1].lr == 0.01
    assert "mqa failed at train.lr=0.5, so that rate is dropped." in result.warnings
