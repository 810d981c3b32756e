"""Whole studies with interim analyses are simulated, through the code that decides real ones."""

import numpy as np
import pytest
from scipy import stats

from headlab.errors import UserError
from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.decision import decide
from headlab.tools.studies.plan import StudyPlan
from tests.studies.folders import compared, fake_run, recall_runs, write_group

KINDS = ("mha", "gqa", "mqa", "mla")
MEASURED = (0.009, 0.009, 0.016, 0.026)  # from run to run, and no part of it pairs off


def study(noise, gaps=(0,) * 4, margin=0.02, target=None, beside=()):
    """`noise` is (kinds, seeds). Returns the last comparison, and the count of runs."""
    plan, open_kinds = StudyPlan(12, margin, target), KINDS
    losses = dict(zip(KINDS, (3 + np.array(gaps)[:, None] + noise).tolist(), strict=True))
    own_runs = {kind: [] for kind in KINDS}
    for count in plan.analyses:
        for kind in open_kinds:
            seeds = range(len(own_runs[kind]), count)
            own_runs[kind] += [fake_run(kind, seed, losses[kind][seed]) for seed in seeds]
        runs = [run for kind in KINDS for run in own_runs[kind]]
        result = Comparison([*runs, *beside], plan=plan)
        open_kinds = {group.settings["attn.kind"] for pair in result.open_pairs for group in pair}
        if not open_kinds:
            break
    return result, len(runs)


def normal(rng, spreads):
    return rng.normal(size=(4, 12)) * np.array(spreads)[:, None]


def skewed(rng, spreads):
    return (rng.exponential(size=(4, 12)) - 1) * np.array(spreads)[:, None]


NO_DIFFERENCE = {
    "equal groups": (normal, (0.01,) * 4),
    "one very noisy group": (normal, (0.002, 0.002, 0.002, 0.05)),
    "skewed noise": (skewed, (0.01,) * 4),
    "skewed noise, unequal groups": (skewed, MEASURED),
}


@pytest.mark.parametrize("studies", [120, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", NO_DIFFERENCE)
def test_with_no_true_difference_at_most_5_percent_of_studies_call_one(case, studies):
    # A margin of 0, so that no study stops early at "equivalent".
    rng, (draw, spreads) = np.random.default_rng(0), NO_DIFFERENCE[case]
    tables = (study(draw(rng, spreads), margin=0.0)[0].groups for _ in range(studies))
    calls = sum(any(group.verdict in ("better", "worse") for group in rows) for rows in tables)
    print(f"{case}: {calls / studies:.1%}")
    assert calls <= stats.binom.ppf(0.99, studies, 0.05)


def budget_study(rng, noise, gaps=(0,) * 4, margin=0.02):
    """With every look: recall, which each seed learns by the toss of a coin, and longer runs."""
    target = {"layers": 4, "width": 128, "heads": 8, "context": 32, "cache_budget": "1GB"}
    beside = [
        r for kind in KINDS for r in recall_runs(kind, (32 * rng.integers(2, size=5)).tolist())
    ]
    result = study(noise(), gaps, margin, target, beside)[0]
    late = 2 + np.array(gaps)[:, None] + noise()
    for group in decide(result).finalists or ():
        kind = group.settings["attn.kind"]
        losses = enumerate(late[KINDS.index(kind), :3])
        group.longer = {n: fake_run(kind, n, loss, tokens=204_800) for n, loss in losses}
    return result, decide(result)


@pytest.mark.parametrize("studies", [25, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["equal groups", "skewed noise, unequal groups"])
def test_recall_and_longer_runs_keep_false_verdicts_within_5_percent(case, studies):
    rng, (draw, spreads), calls = np.random.default_rng(0), NO_DIFFERENCE[case], 0
    for _ in range(studies):
        result, decision = budget_study(rng, lambda: draw(rng, spreads), margin=0.0)
        by_loss = any(gap.verdict in ("better", "worse") for gap in result.gaps.values())
        calls += by_loss or bool(result.passed_over) or " gains " in decision.text
    print(f"with every look, {case}: {calls / studies:.1%}")
    assert calls <= stats.binom.ppf(0.99, studies, 0.05)


@pytest.mark.parametrize("studies", [25, pytest.param(500, marks=pytest.mark.slow)])
def test_a_budgets_study_seldom_takes_a_layout_that_loses_twice_the_margin(studies):
    rng, gaps = np.random.default_rng(2), (0, 0.005, 0.04, 0.04)
    found = [budget_study(rng, lambda: normal(rng, MEASURED), gaps)[1] for _ in range(studies)]
    taken = [decision.choice.name for decision in found if decision.choice]
    wrong = taken.count("mqa") + taken.count("mla")
    print(f"decided: {len(taken) / studies:.1%}, wrongly: {wrong / studies:.1%}")
    assert wrong <= stats.binom.ppf(0.99, studies, 0.05) and len(taken) >= 0.7 * studies


@pytest.mark.parametrize("studies", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_gaps_of_the_usual_size_are_settled(studies):
    rng = np.random.default_rng(1)
    found = [study(normal(rng, MEASURED), (0, 0.02, 0.045, 0.03)) for _ in range(studies)]
    settled = np.mean(
        [group.verdict == "worse" for result, _ in found for group in result.groups[1:]]
    )
    print(f"settled: {settled:.1%}, in {np.mean([runs for _, runs in found]):.1f} runs")
    assert settled >= 0.85 - 2 * np.sqrt(0.85 * 0.15 / (3 * studies))


@pytest.mark.parametrize("most", [1, 2, 3, 4, 6, 12, 13, 1000])
def test_the_analyses_end_at_max_seeds_and_share_out_half_the_level(most):
    plan = StudyPlan(most)
    assert plan.analyses == sorted(set(plan.analyses)) and plan.analyses[-1] == most
    assert sum(map(plan.share, plan.analyses)) == pytest.approx(0.5)


def test_compare_follows_the_plan_in_the_folder(tmp_path):
    write_group(tmp_path, "mha", [3.0, 3.1, 2.9, 3.0, 3.0], command=["study=kv"])
    write_group(tmp_path, "mqa", [3.04, 3.15, 2.96], command=["study=kv"])
    assert compared(tmp_path).groups[1].verdict == "worse"
    (tmp_path / "study.json").write_text('{"max_seeds": 12, "margin": 0.01, "target": null}')
    result = compared(tmp_path.parent / tmp_path.name)
    assert (result.groups[1].verdict, result.margin, result.warnings) == ("inconclusive", 0.01, [])
    write_group(tmp_path, "mqa", {3: 3.05})
    assert "planned its analyses at 3, 5, 8, 12" in " ".join(compared(tmp_path).warnings)


@pytest.mark.parametrize("text", ["{", "[]", '{"max_seeds": "x"}', '{"other": 1}', '{"target": 3}'])
def test_a_damaged_plan_is_named(tmp_path, text):
    write_group(tmp_path, "mha", [3.0])
    (tmp_path / "study.json").write_text(text)
    with pytest.raises(UserError, match=r"study\.json"):
        compared(tmp_path)
