"""Real studies, of models that train in a fraction of a second."""

import re
import shlex

import pytest

from headlab.model import count_parameters
from headlab.tools.studies import charts, report, study
from headlab.tools.studies.decision import decide
from tests.studies.folders import compared, write_run
from tests.training.support import SMALL, planned, refusal, train, write_text

TARGET = "target.layers=2 target.width=64 target.heads=8 target.context=99 target.cache_budget=1GB"


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Their settings. The closing comparison loads no checkpoint and draws nothing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "measure", lambda result: None)
    monkeypatch.setattr(charts, "CHARTS", {})
    return [*SMALL, "train.steps=3", f"data.path={write_text(tmp_path / 'words.txt')}"]


def outcome(folder):
    return [(g.name, g.verdict, g.values("val_loss")) for g in compared(folder).groups]


def test_a_study_adds_seeds_for_the_open_groups_alone(small, tmp_path, capsys):
    # An option that changes nothing is equivalent at once, and a margin of 0 leaves MQA open.
    words = "study=kv", *small, "layout=mha,mha-window99,mqa", "max_seeds=4", "margin=1e-5", "out=s"
    train(*words)
    found = outcome(tmp_path / "s")
    assert [(verdict, len(losses)) for _, verdict, losses in found] == [
        ("baseline", 4),
        ("equivalent", 3),
        ("inconclusive", 4),
    ]
    printed = capsys.readouterr().out
    assert "up to 12 runs" in printed and "2 of 2 done" in printed
    assert "No decision yet" in printed and "max_seeds=" in printed
    assert not compared(tmp_path / "s").warnings
    train(*words)
    assert " done" not in capsys.readouterr().out and outcome(tmp_path / "s") == found


def test_a_group_that_had_stopped_gets_more_seeds_when_a_rival_appears(
    small, tmp_path, monkeypatch
):
    # MQA is equivalent at three seeds. GQA is better only at five, and must then be told from MQA.
    losses = {"mha": [3] * 5, "mqa": [3] * 5, "gqa": [2.9, 2.92, 2.88, 2.9, 2.9]}

    def write(sweep, jobs):
        for job in jobs:
            kind, seed = job.config.layout.kind, job.settings.seed
            write_run(sweep.folder, kind, seed, losses[kind][seed], name=job.folder.path.name)
            yield job

    monkeypatch.setattr(study.Sweep, "run", write)
    train("study=kv", *small, "attn=mha,gqa,mqa", "max_seeds=5", "longer=1", "out=s")
    result = compared(tmp_path / "s")
    assert [len(group.runs) for group in result.groups] == [5, 5, 5]
    assert decide(result).choice.name == "gqa-kv2"


def test_a_list_of_seeds_is_one_analysis_and_a_pause_says_how_to_go_on(small, tmp_path, capsys):
    train("study=kv", *small, "layout=mha,1xdelta+mla", "seed=5,7", "train.stop_after=1", "out=s")
    command = capsys.readouterr().out.rpartition("To go on:")[2]
    train(*shlex.split(command)[2:])
    _, hybrid = compared(tmp_path / "s").groups
    assert (hybrid.name, list(hybrid.gap.pairs), hybrid.gap.alpha) == (
        "delta+mla-conv4",
        [5, 7],
        0.05,
    )


def test_a_budgets_study_has_controls_recall_and_longer_runs_and_repeats_none(
    small, tmp_path, capsys
):
    target = "layers=2", "width=64", "heads=8", "context=4096", "cache_budget=1GB"
    words = "study=budget", *small, "layout=mha,delta+mqa", "baseline=delta+mqa", "margin=9"
    words += "max_seeds=2", "first_seed=7", "recall_seeds=1", *(f"target.{t}" for t in target)
    train(*words, "out=s")
    result = compared(tmp_path / "s")
    assert [group.name for group in result.groups] == ["mha-conv4", result.baseline.name]
    for group in result.groups:
        assert list(group.runs) == list(group.longer) == [7, 8] and len(group.recall.runs) == 1
        assert [run.config["train.steps"] for run in group.longer.values()] == [12, 12]
        tied = [run.config["model.tie_embeddings"] for run in (group.first, *group.recall.runs)]
        assert tied == [False, True]  # recall keeps its own recipe
    assert decide(result).longer.times == 4 and not result.warnings
    printed = capsys.readouterr().out
    assert "convolution in every layout" in " ".join(printed.split())
    assert "Longer: 4 of 4 done, at most about 00:00 left" in printed
    train(*words, "out=s")
    assert " done" not in capsys.readouterr().out


def test_recall_takes_no_corpus_or_recipe_from_the_users_own_config(small, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [config, _self_]\ndata: {path: words.txt}\ntrain: {lr: 0.123}\n"
    )
    words = "-m", *small[:-1], "max_seeds=1", "recall_seeds=1"
    train("--config-path", tmp_path, "--config-name", "mine", *words, "out=s")
    (group,) = compared(tmp_path / "s").groups
    assert [run.lr != group.lr == 0.123 for run in group.recall.runs] == [True]


def test_each_layout_learns_recall_as_it_is_named(small, tmp_path):
    layouts = "layout=mqa-window4-full_every2-conv4,mqa-window4-full_every2"
    train("study=budget", *small, layouts, "seed=0", "recall_seeds=1", "out=s")
    for group in compared(tmp_path / "s").groups:
        assert [run.summary["head_config"] for run in group.recall.runs] == [group.layout.name]


def test_a_long_contexts_recall_is_measured_on_the_layouts_scaled_to_128(small, tmp_path):
    layouts = "layout=mla,mqa-window64-full_every2,mqa-window16,mqa-window8,delta-key_dim32+mqa"
    words = "model.context=512", "train.batch_size=2", "seed=0", "recall_seeds=1", "longer=1"
    train("study=budget", *small, layouts, *words, "out=s")
    result = compared(tmp_path / "s")
    recalled = [run for group in result.groups for run in group.recall.runs]
    assert {group.context for group in result.groups} == {512} and not result.left_out
    assert {run.config["model.context"] for run in recalled} == {128}
    names = " ".join(run.summary["head_config"] for run in recalled)
    assert sorted(re.findall(r"window\d+|key_dim\d+", names)) == [
        "key_dim8",
        "window16",
        "window8",  # the least that a window is scaled to, so these two share their run
        "window8",
    ]
    assert len(recalled) == 5 and len(result.recall_runs) == 4


def test_a_sweep_that_began_without_controls_keeps_its_layouts_and_is_warned(small, tmp_path):
    train("-m", *small, "layout=mha,delta", "seed=0", "out=s")
    train("-m", *small, "layout=mha,delta", "max_seeds=2", "margin=0", "out=s")
    result = compared(tmp_path / "s")
    assert [(group.name, len(group.runs)) for group in result.groups] == [("mha", 2), ("delta", 2)]
    assert any("convolution that mha lack" in line for line in result.warnings)


def test_a_bad_rate_is_dropped_and_the_study_goes_on(small, tmp_path):
    rates = "train.lr=0.01,50,1e30"  # at one the loss explodes, and at one it is not finite
    train("study=kv", *small, "attn=mha,mqa", "max_seeds=4", "margin=0", rates, "out=s")
    result = compared(tmp_path / "s")
    assert [(group.lr, len(group.runs)) for group in result.groups] == [(0.01, 4)] * 2
    assert sorted(run.seed for run in result.left_out) == [0] * 4 + [1] * 4 + [2] * 4


def test_a_study_whose_runs_diverge_ends_with_no_decision(small, capsys):
    said = refusal(train, "study=kv", *small, "attn=mha,mqa", "seed=0", "train.lr=50")
    assert "diverged" in said and "lower train.lr" in said
    assert "Take" not in capsys.readouterr().out


def test_a_study_repeated_on_changed_text_says_so(small, tmp_path):
    words = "study=kv", *small, "tokenizer=char", "attn=mha", "seed=0", "out=s"
    train(*words)
    with (tmp_path / "words.txt").open("a") as file:
        file.write(" Zoë")
    assert "data has changed" in refusal(train, *words)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("study=kv seed=0 margin=-1", "0 or more"),
        ("study=kv seed=0 target.layers=2", "target.width"),
        (f"study=kv seed=0 {TARGET} target.layout=typo", "no attention 'typo'"),
        (f"study=kv seed=0 {TARGET} target.head_dim=3", "must be even"),
        ("study=kv seed=0 baseline=delta", "one of the layout= list"),
        ("study=kv seed=0 longer=0", "from 1 to"),
        ("study=ladder seed=0 train.steps=9999", "more text"),
    ],
)
def test_a_study_that_cannot_work_is_refused_before_it_trains(small, tmp_path, words, cause):
    assert cause in refusal(train, *small, *words.split())
    assert not list(tmp_path.rglob("config.yaml"))


def test_a_ladders_tokens_follow_its_parameters():
    runs = planned("study=ladder", "seed=0", "attn=mla")
    sizes = [count_parameters(run.model_config(run.tokenizer.vocab_size)) for run in runs]
    ratios = [run.train.steps / size for run, size in zip(runs, sizes, strict=True)]
    assert max(ratios) / min(ratios) < 1.02 and len({run.train.steps for run in runs}) == 4


def test_the_gpu_ladder_has_text_enough():
    runs = planned("study=ladder_gpu", "seed=0", "layout=mha")
    tokens = max(run.train.steps * run.train.batch_size * run.model.context for run in runs)
    assert 0.5 < tokens / runs[0].data.max_tokens < 1


def test_runs_that_overfit_get_no_decision(small, tmp_path):
    text = write_text(tmp_path / "short.txt", words=60)
    words = f"data.path={text}", "train.eval_every=10", "train.steps=100", "train.lr=0.05"
    train("-m", *small, *words, "model.width=16,64", "out=over")
    result = compared(tmp_path / "over")
    assert "overfits" in result.warnings[0] and "overfit" in decide(result).text
    assert decide(result).choice is None


def test_a_lengthened_run_is_flagged(small, tmp_path):
    train(*small, "attn=mha", "train.steps=12", "out=mixed/a")
    train("resume=mixed/a", "train.steps=15")
    train(*small, "attn=mqa", "train.steps=15", "train.stop_after=7", "out=mixed/b")
    train("resume=mixed/b")
    (warning,) = (line for line in compared(tmp_path / "mixed").warnings if "resumed" in line)
    assert warning.startswith("mha ")
