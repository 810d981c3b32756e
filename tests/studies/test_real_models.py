"""What keeps a recommendation from being an artefact: recall, longer runs and the scorecard."""

import math
from dataclasses import replace

import pytest
from scipy import stats

from headlab.errors import UserError
from headlab.model import Layout
from headlab.tools.controls import lack_control, with_controls
from headlab.tools.studies import scorecard
from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.decision import decide
from headlab.tools.studies.plan import StudyPlan
from headlab.tools.studies.recall import CLEARLY, Recall
from headlab.tools.studies.statistics import difference
from headlab.tools.studies.tables import as_json, as_text
from tests.helpers import ROOT
from tests.studies.folders import fake_run, recall_runs
from tests.training.support import planned

TARGET = {"layers": 24, "width": 1024, "heads": 16, "context": 8192, "cache_budget": "1GB"}
WINDOW, HYBRID = {"attn.window": 4}, {"attn.window": 4, "attn.full_every": 4}
NOISE = [0.001, -0.001, 0]


def runs_of(kind, loss, settings=None, noise=NOISE, **changes):
    losses = enumerate(loss + each for each in noise)
    return [fake_run(kind, seed, value, settings=settings, **changes) for seed, value in losses]


def budgeted(runs, **plan):
    return Comparison(runs, plan=StudyPlan(target=TARGET, **plan))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("mha mqa", "mha mqa"),
        ("mha mla 3xdelta+mqa", "mha-conv4 mla-conv4 3xdelta+mqa-conv4"),
        ("mha mqa-conv2", "mha-conv2 mqa-conv2"),
        ("mha delta-conv_width3", "mha-conv3 delta-conv_width3"),
        ("mha delta-conv_width1", "mha delta-conv_width1"),
        ("mha mha-conv4 mqa", "mha mha-conv4 mqa"),
    ],
)
def test_when_one_layout_has_a_convolution_all_have_unless_it_is_the_choice(given, expected):
    given, expected = ([Layout.parse(n, 64) for n in names.split()] for names in (given, expected))
    assert with_controls(given) == expected


def test_a_kind_that_cannot_take_the_convolution_is_found():
    plain, own, delta = (Layout.parse(name, 64) for name in ("mha", "recurrent", "delta"))
    assert lack_control(with_controls([plain, own, delta])) == [own]
    assert not lack_control([plain, own])


@pytest.mark.parametrize("capacities", [([0, 4, 4, 8, 4], [32] * 5), ([0] * 5, [0] * 5), None])
def test_a_pure_window_is_not_recommended_though_its_loss_is_lower(capacities):
    runs = runs_of("gqa", 2.8, WINDOW) + runs_of("gqa", 3.0, HYBRID, noise=[0] * 3)
    if capacities:
        runs += recall_runs("gqa", capacities[0], WINDOW) + recall_runs(
            "gqa", capacities[1], HYBRID
        )
    found = as_json(budgeted(runs))
    assert found["recommendation"]["name"] == "gqa-kv2-window4-full_every4"
    assert "gqa-kv4-window1024 has a lower loss, but" in found["decision"]
    assert "clearly lower loss" not in found["decision"]
    medians = [sorted(each)[2] for each in capacities] if capacities else [None, None]
    assert [group["capacity"] for group in found["groups"]] == medians


@pytest.mark.parametrize(
    ("capacities", "taken"), [([8, 8, 16, 8, 0], "mha"), ([32, 0, 32, 32, 0], "mqa")]
)
def test_a_layout_that_recalls_clearly_less_is_passed_over(capacities, taken):
    runs = runs_of("mha", 3.0, noise=[0] * 3) + runs_of("mqa", 2.9)
    decision = decide(
        budgeted(runs + recall_runs("mha", [32] * 5) + recall_runs("mqa", capacities))
    )
    assert decision.choice.name == taken
    assert ("8 pairs, where mha recalls 32" in decision.text) == (taken == "mha")
    assert ("32 pairs in 3 of 5 seeds, and mha in 5 of 5" in decision.text) == (taken == "mqa")


def test_recall_that_joins_no_group_is_listed_as_left_out():
    other_size = recall_runs("mqa", [32], {"model.layers": 2})
    result = Comparison(
        runs_of("mha", 3) + runs_of("mqa", 3) + recall_runs("mha", [32]) + other_size
    )
    assert list(result.left_out) == other_size


def test_recall_with_keys_of_two_lengths_is_not_ranked():
    harder = recall_runs("mqa", [4] * 5, {"data.key_tokens": 2})
    with pytest.raises(UserError, match=r"differ in data\.key_tokens"):
        Comparison(runs_of("mha", 3) + runs_of("mqa", 2) + recall_runs("mha", [32] * 5) + harder)


def test_recall_beside_another_task_is_left_out_for_that_reason():
    swaps = recall_runs("mha", [32], {"data.task": "swaps"})
    (reason,) = Comparison(swaps + recall_runs("mha", [32])).left_out.values()
    assert "no group on text" in reason


def test_longer_runs_that_check_nothing_are_not_explained():
    result = budgeted(runs_of("mqa", 2.9) + runs_of("mha", 3.0, noise=[0] * 3))
    for group, explained in zip(result.groups, (False, True), strict=True):  # both need them
        group.longer = dict(enumerate(runs_of(group.name, 2.0, tokens=204_800)))
        assert ("Longer training" in as_text(result, [])) == explained


def test_a_choice_whose_label_holds_its_name_is_not_named_again():
    runs = runs_of("gqa", 3.0, noise=[0] * 3) + runs_of("gqa", 2.9, {"train.steps": 200})
    assert decide(budgeted(runs)).text.startswith("Take gqa-kv4 (steps=200): its cache")


def test_a_baseline_can_be_given_by_its_name_at_the_target():
    runs = runs_of("mha", 3.0) + runs_of("gqa", 2.9)
    assert Comparison(runs, "gqa-kv4", plan=StudyPlan(target=TARGET)).baseline.name == "gqa-kv2"


@pytest.mark.parametrize("seeds", [3, 5, 7])
def test_for_two_peaks_clearly_less_is_fishers_exact_test(seeds):
    def recall(solved):
        return Recall(recall_runs("mha", [32] * solved + [0] * (seeds - solved)))

    for own in range(seeds + 1):
        for other in seeds - 1, seeds:
            table = [[own, seeds - own], [other, seeds - other]]
            chance = stats.fisher_exact(table, alternative="less").pvalue
            assert recall(own).is_below(recall(other)) == (chance <= CLEARLY)


def test_recall_that_did_not_finish_holds_the_decision_up():
    runs = runs_of("mha", 3.0, noise=[0] * 3) + runs_of("mqa", 2.9)
    found = as_json(budgeted(runs + recall_runs("mqa", [32], status="paused")))
    assert found["recommendation"] is None and "did not finish" in found["decision"]


def test_runs_of_a_task_are_counted_and_get_no_interval():
    result = Comparison(recall_runs("mha", [32, 32, 16, 32, 32]) + recall_runs("mqa", [4] * 5))
    found, text = as_json(result), as_text(result, [])
    assert found["decision"] == "Seeds that solved recall: mha in 4 of 5, mqa in 0 of 5."
    figures = [(g["capacity"], g["accuracy"][16], g["verdict"]) for g in found["groups"]]
    assert figures == [(32, 0.99, "baseline"), (4, 0.04, "worse")]
    assert "±" not in text and not any(g["loss_low"] or g["difference"] for g in found["groups"])


@pytest.mark.parametrize(
    ("ahead", "lead", "taken", "said"),
    [
        ("mqa", 0.09, "mqa", "so it holds"),
        ("mqa", 0.03, "mqa", "so it is closing"),
        ("mqa", 0.0, "mqa", "so it is not confirmed"),
        ("mqa", -0.05, "mha", "so it is not confirmed"),
        ("mha", 0.09, "mha", "so it holds"),
        ("mha", 0.0, "mqa", "so it is not confirmed"),  # a tie, so the smaller cache
        ("mqa", None, "mqa", "none counts as a gain"),
    ],
)
def test_a_lead_is_a_gain_only_if_longer_training_keeps_it(ahead, lead, taken, said):
    behind = "mha" if ahead == "mqa" else "mqa"
    result = budgeted(runs_of(ahead, 2.9) + runs_of(behind, 3.0, noise=[0] * 3))
    for group in result.groups if lead is not None else ():
        loss, noise = (2 - lead, NOISE) if group.name == ahead else (2, [0] * 3)
        group.longer = dict(enumerate(runs_of(group.name, loss, noise=noise, tokens=204_800)))
    decision = decide(result)
    assert (decision.choice.name, said in decision.text) == (taken, True)
    assert (" gains " in decision.text) == ((ahead, lead) == ("mqa", 0.09))
    assert "at a context of 32" in decision.text


def test_a_near_tie_ends_in_a_recommendation_once_the_seeds_are_spent():
    noise = [0.02, -0.02, 0.01, -0.01] * 2
    runs = runs_of("mha", 3.0, noise=[0] * 8) + runs_of("mqa", 3.012, noise=noise)
    assert budgeted(runs, max_seeds=12).open_pairs
    assert not decide(budgeted(runs, max_seeds=12)).choice
    decision = decide(budgeted(runs, max_seeds=8))  # MQA may lose more than the margin
    assert decision.choice.name == "mha" and "too close to rank" in decision.text


@pytest.mark.parametrize(
    ("claim", "mean", "result"),
    [
        ([0, math.inf], 0.05, "agrees"),
        ([0, math.inf], 0.001, "unsettled"),
        ([0, math.inf], -0.05, "disagrees"),
        ([-0.03, 0.03], 0.0, "agrees"),
        ([-0.03, 0.03], 0.029, "unsettled"),
        ([-0.03, 0.03], -0.05, "disagrees"),
    ],
)
def test_a_finding_goes_by_the_whole_interval(claim, mean, result):
    own, other = {n: mean + each for n, each in enumerate(NOISE)}, dict.fromkeys(range(3), 0)
    finding = replace(scorecard.findings()[0], gap=claim)
    assert finding.by_loss(difference(own, other, 0.05, 0.02))[1] == result


def test_the_scorecard_trains_what_its_findings_compare_on_the_budget_studys_recipe():
    runs = planned("study=scorecard", "max_seeds=1")
    wanted = {layout for finding in scorecard.findings() for layout in finding.layouts(64, 8)}
    assert {Layout.from_settings(run.flat) for run in runs} == wanted
    (usual,) = planned("study=budget", "max_seeds=1", "layout=mha", "model.width=64")
    assert (usual.train, usual.model, usual.match) == (runs[0].train, runs[0].model, runs[0].match)


def test_a_scorecard_adds_seeds_for_its_unsettled_findings_alone():
    def group(name, loss):
        settings = Layout.parse(name, 128).settings | {"study": "scorecard"}
        return runs_of("gqa", loss, settings, [(loss - 3) * each for each in (0.01, -0.01, 0)])

    runs = group("gqa-kv4-conv4", 3) + group("mqa-conv4", 3.1) + group("gqa-kv4", 2.9)
    result = Comparison(runs + group("gqa-kv4-window16-full_every4-conv4", 3.03))
    found = [(row["result"], row["measured"] == "not run") for row in as_json(result)["findings"]]
    assert [found[n] for n in (0, 2, 3, 6)] == [
        ("agrees", False),
        ("unsettled", True),
        ("disagrees", False),
        ("unsettled", False),
    ]
    assert ["window" in group.name for group, _ in result.open_pairs] == [True]


@pytest.mark.parametrize("last", ["agrees", "unsettled", "disagrees"])
def test_a_choice_that_rests_on_a_doubtful_kind_of_gap_says_so(monkeypatch, last):
    entries = [replace(finding, last_result=last) for finding in scorecard.findings()]
    monkeypatch.setattr(scorecard, "findings", lambda: entries)
    text = decide(budgeted(runs_of("gqa", 3.0, noise=[0] * 3) + runs_of("gqa", 2.9, HYBRID))).text
    assert text.count("published finding") == (last != "agrees") == ("window hybrid" in text)


def test_the_results_that_decisions_cite_are_those_in_the_docs():
    section = (ROOT / "docs/results.md").read_text("utf-8").partition("## The scorecard")[2]
    rows = [
        line.split("|")[-2].strip() for line in section.split("##")[0].splitlines() if "|" in line
    ]
    assert rows[2:] == [finding.last_result for finding in scorecard.findings()]
