import json
import math
import shlex
import shutil
from dataclasses import replace

import pytest

from headlab import checkpoint
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT, LayerSpec, cache_bytes
from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.reruns import commands
from headlab.tools.studies.tables import as_json
from tests.helpers import ROOT, random_model
from tests.studies.folders import compared, fake_run, write_group, write_run

BASE = [3.00, 3.10, 2.90]
WORSE = [3.101, 3.199, 3.000]
NOISY = [3.02, 3.09, 2.92]


def warned(result, words):
    return [line for line in result.warnings if words in line]


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ([(kind, {}) for kind in ("mla", "mqa", "mha", "gqa")], ["mha", "gqa-kv2", "mqa", "mla"]),
        ([("mha", {"heads": n}) for n in (16, 2, 1)], ["mha-h1", "mha-h2", "mha-h16"]),
        ([("mha", {"head_dim": n}) for n in (32, 8)], ["mha-d8", "mha-d32"]),
        ([("gqa", {"kv_heads": n}) for n in (1, 4, 8)], ["mha", "gqa-kv4", "mqa"]),
        ([("mla", {"attn.latent_dim": n}) for n in (128, 24)], ["mla-c24-r8", "mla-c128-r8"]),
        ([("gqa", {"model.layers": n}) for n in (10, 2)], ["layers=2", "layers=10"]),
        ([("gqa", {"model.width": n}) for n in (128, 64)], ["width=64", "width=128"]),
        ([("gqa", {"train.lr": n}) for n in (0.1, 0.003)], ["lr=0.003", "lr=0.1"]),
        ([("mha", {}), ("mqa", {"train.steps": 200})], ["mha steps=100", "mqa steps=200"]),
        (
            [("gqa", {"model.layers": 4}), ("gqa", {"model.name": "small", "model.layers": 6})],
            ["model=small", "model=tiny"],
        ),
        (
            [("mla", {"layout": name}) for name in ("3xdelta+mla", "mha-nope", "mha-conv4-sink")],
            ["mha-conv4-sink", "mha-nope", "3xdelta+mla"],
        ),
        (
            [
                ("gqa", {"model.name": name, "model.layers": n})
                for name, n in (("tiny", 2), ("tiny", 4), ("small", 4))
            ],
            ["model=small layers=4", "model=tiny layers=2", "model=tiny layers=4"],
        ),
        ([("mqa", {"attn.window": n}) for n in (8, None)], ["mqa", "mqa-window8"]),
        ([("gqa", {"init": f"/{n}/run"}) for n in "ab"], ["init=/a/run", "init=/b/run"]),
    ],
)
def test_names_show_what_differs_in_natural_order(given, names):
    result = Comparison([fake_run(kind, 0, 3.0, settings=own) for kind, own in given], None, 0.02)
    assert [group.name for group in result.groups] == names
    assert result.baseline is result.groups[0]


def test_output_logging_and_device_keys_do_not_split_a_group(tmp_path):
    write_run(tmp_path, "mha", 0, 3.0, settings={"data.path": "/here/a.txt"})
    other = {"trainer.devices": 2, "wandb.group": "x", "train.eval_every": 5, "compile": True}
    write_run(tmp_path, "mha", 1, 3.2, settings=other | {"data.path": "/moved/a.txt"})
    result = compared(tmp_path)
    assert [(len(group.runs), group.loss.mean) for group in result.groups] == [(2, 3.1)]
    assert warned(result, "training speeds do not compare")


def test_an_edited_corpus_is_another_group(tmp_path):
    write_run(tmp_path, "mha", 0, 3.0)
    write_run(tmp_path, "mha", 1, 3.2, data_hash="edited")
    assert [group.name for group in compared(tmp_path).groups] == [
        "data_hash=data",
        "data_hash=edited",
    ]


def test_pairing_finds_a_gap_that_the_seeds_spread_would_hide(tmp_path):
    write_group(tmp_path, "mha", BASE)
    write_group(tmp_path, "mqa", WORSE)
    base, mqa = compared(tmp_path).groups
    assert mqa.loss.mean < base.loss.mean + base.loss.half_width
    assert (base.verdict, mqa.verdict) == ("baseline", "worse")
    assert [group.verdict for group in compared(tmp_path, baseline="MQA").groups] == [
        "better",
        "baseline",
    ]
    assert compared(tmp_path, margin=0.2).groups[1].verdict == "equivalent"


def test_a_baseline_that_fits_no_group_or_several_is_refused(tmp_path):
    for heads in (2, 8):
        write_run(tmp_path, "mha", 0, 3.0, settings={"heads": heads})
    assert compared(tmp_path, baseline="heads=8").baseline.name == "mha-h8"
    for wanted, cause in (("mha", "several"), ("gqa", "no group")):
        with pytest.raises(UserError, match=f"{cause}.*'mha-h2', 'mha-h8'"):
            compared(tmp_path, baseline=wanted)


def test_a_seed_counts_once(tmp_path):
    for copy in "abc":
        write_run(tmp_path / copy, "mha", 0, 3.0)
        write_run(tmp_path / copy, "mqa", 0, 3.5)
    (tmp_path / "link").symlink_to(tmp_path)
    result = compared(tmp_path, tmp_path / "a", tmp_path / "link")
    assert [(len(r.runs), r.verdict) for r in result.groups[1:]] == [(1, "inconclusive")]
    assert ["same settings and seed" in why for why in result.left_out.values()] == [True] * 4


def test_partly_different_seeds_are_compared_on_those_they_share(tmp_path):
    write_group(tmp_path, "mha", BASE)
    write_group(tmp_path, "mqa", [*WORSE, 1.0])
    result = compared(tmp_path)
    assert result.groups[1].gap.mean == pytest.approx(0.1)
    assert warned(result, "only the seeds they share (0, 1, 2)")


def test_failed_unfinished_and_damaged_runs_are_listed_and_not_counted(tmp_path):
    write_group(tmp_path, "mha", BASE)
    write_run(tmp_path, "mha", 3, None, status="failed", error="the loss is NaN at step 3")
    write_run(tmp_path, "mha", 4, 9.0, status="paused")
    write_run(tmp_path, "mha", 5, math.nan)
    (write_run(tmp_path, "mha", 6, 9.0) / "summary.json").write_text('{"val_')
    (write_run(tmp_path, "mha", 7, 9.0) / "summary.json").unlink()
    result = compared(tmp_path)
    assert result.baseline.loss.mean == pytest.approx(3.0)
    assert [run.problem.split(" (")[0] for run in result.left_out] == [
        "failed: the loss is NaN at step 3",
        "paused",
        "failed: its val_loss is nan",
        "summary.json is damaged",
        "summary.json cannot be read",
    ]
    assert warned(result, "failed with seed 3")


def test_different_validation_text_is_refused(tmp_path):
    write_run(tmp_path, "mha", 0, 3.0)
    write_run(tmp_path, "mqa", 0, 3.0, val_hash="other")
    with pytest.raises(UserError, match=r"(?s)different text.*mha-seed0.*mqa-seed0"):
        compared(tmp_path)


@pytest.mark.parametrize("settings", [{"tokenizer.kind": "bpe"}, {"init": "gpt2"}])
def test_tokenizers_are_compared_in_bits_a_byte(tmp_path, settings):
    write_group(tmp_path, "mha", BASE)
    for seed, loss in enumerate(BASE):  # twice the loss a token, on tokens three times as long
        bits = 2 * loss / 3 / math.log(2)
        write_run(tmp_path, "mqa", seed, 2 * loss, val_bpb=bits, data_hash="b", settings=settings)
    result = compared(tmp_path)
    assert (result.metric, result.groups[1].verdict) == ("val_bpb", "better")
    assert result.margin == pytest.approx(0.02 / math.log(2))


def test_unequal_budgets_and_sizes_are_flagged(tmp_path):
    write_run(tmp_path, "mha", 0, 3.0)
    write_run(tmp_path, "gqa", 0, 3.0, params=1_004_000)
    assert not compared(tmp_path).warnings
    write_run(tmp_path, "mqa", 0, 3.0, params=900_000, tokens=99_000)
    result = compared(tmp_path)
    assert warned(result, "to 99,000 (mqa) tokens") and warned(result, "match=params")


def test_runs_that_start_from_a_model_are_not_told_to_match_parameters(tmp_path):
    write_run(tmp_path, "mha", 0, 3.0, settings={"init": "whole"})
    write_run(tmp_path, "mqa", 0, 3.0, settings={"init": "cut"}, params=900_000)
    result = compared(tmp_path)
    assert warned(result, "Unequal parameter counts") and not warned(result, "match=params")


def test_each_kind_is_compared_at_its_best_rate(tmp_path):
    for kind, costs in {"mha": (0.3, 0.0, 0.3), "mqa": (0.9, 0.6, 0.1)}.items():
        for lr, cost in zip((0.01, 0.02, 0.04), costs, strict=True):
            write_group(tmp_path, kind, [loss + cost for loss in BASE], settings={"train.lr": lr})
    result = compared(tmp_path)
    assert [group.name for group in result.groups] == ["mha lr=0.02", "mqa lr=0.04"]
    assert result.groups[1].gap.mean == pytest.approx(0.1)
    (edge,) = warned(result, "edge")
    assert edge.startswith("mqa") and "higher" in edge
    write_run(tmp_path, "mqa", 0, None, status="failed", settings={"train.lr": 0.08})
    assert not warned(compared(tmp_path), "edge")


def test_a_rate_that_ran_only_on_a_lucky_seed_is_not_the_best(tmp_path):
    write_group(tmp_path, "mha", BASE)
    write_run(tmp_path, "mha", 2, BASE[2] + 0.05, settings={"train.lr": 0.1})
    write_group(tmp_path, "mqa", WORSE)
    assert compared(tmp_path).baseline.lr == 0.01


def test_the_frontier_leaves_out_what_is_beaten_on_both_counts(tmp_path):
    for kind, loss in {"mha": 3.05, "gqa": 3.1, "mla": 3.0, "mqa": 3.2}.items():
        write_run(tmp_path, kind, 0, loss)
    groups = as_json(compared(tmp_path))["groups"]
    assert [group["name"] for group in groups if group["on_frontier"]] == ["mqa", "mla"]


def arguments(*folders):
    lines = [shlex.split(line) for line in commands(compared(*folders), folders, [])]
    return [words[2:] for words in lines[:-1]], lines[-1][4:]


def test_a_sweep_gets_its_own_command_with_more_seeds(tmp_path):
    sweep, typed = tmp_path / "my sweep", ["study=kv", "seed=5,6,7", "out=old", "heads=8"]
    write_group(sweep, "mha", dict(enumerate(BASE, 5)), command=typed, settings={"study": "kv"})
    write_group(sweep, "gqa", dict(enumerate(NOISY, 5)), command=typed, settings={"study": "kv"})
    ((*kept, seeds, out),), again = arguments(sweep)
    assert (kept, out, again) == (["study=kv", "heads=8"], f"out={sweep}", [str(sweep)])
    listed = seeds.removeprefix("seed=")
    numbers = list(map(int, listed.strip("range()").split(",")))
    needed = compared(sweep).groups[1].gap.seeds_needed
    assert list(range(*numbers) if "range" in listed else numbers) == list(range(5, 5 + needed))


def test_a_studys_longer_runs_alone_get_no_command_that_would_train_short_ones(tmp_path):
    for folder in "longer", "other":
        write_group(tmp_path / folder, "mha", BASE)
        write_group(tmp_path / folder, "gqa", NOISY)
        assert bool(commands(compared(tmp_path / folder), [], [])) == (folder == "other")


def test_the_commands_are_for_exactly_the_open_groups(tmp_path):
    def sweep(typed, groups):
        for kind, losses in groups.items():
            swept = {"attn": kind, "seed": "0"}
            write_group(tmp_path, kind, losses, command=["-m", typed, "seed=0,1,2"], swept=swept)

    sweep("attn=mha,mqa", {"mha": BASE, "mqa": WORSE})
    sweep("attn=gqa,mla", {"gqa": NOISY, "mla": NOISY})
    assert [words[:2] for words in arguments(tmp_path)[0]] == [
        ["-m", "attn=mha"],
        ["-m", "attn=gqa"],
        ["-m", "attn=mla"],
    ]


def test_a_command_keeps_every_swept_key_in_its_folders_names(tmp_path):
    typed = ["-m", "attn=mha,mqa", "model.layers=2,4"]
    for kind, layers, losses in ("mha", 2, BASE), ("mha", 4, WORSE), ("mqa", 4, NOISY):
        swept, settings = {"attn": kind, "model.layers": str(layers)}, {"model.layers": layers}
        write_group(tmp_path, kind, losses, command=typed, swept=swept, settings=settings)
    assert [words[1:3] for words in arguments(tmp_path)[0]] == [
        ["attn=mha", "model.layers=choice(2)"],
        ["attn=mqa", "model.layers=choice(4)"],
    ]


def test_speeds_are_not_taken_from_runs_that_competed(tmp_path):
    write_group(tmp_path, "mha", BASE, workers=2)
    write_group(tmp_path, "mqa", WORSE[:2], workers=2, tokens_per_second=1.0)
    write_run(tmp_path, "mqa", 2, WORSE[2], workers=1)
    assert [group.train_speed for group in compared(tmp_path).groups] == [None, 9000.0]


def test_single_runs_get_a_sweep_of_only_the_missing_seeds(tmp_path):
    a = write_run(tmp_path, "mha", 0, 3.0, command=["attn=mha"])
    b = write_run(tmp_path, "mqa", 1, 3.0, command=["attn=mqa", "seed=1", "train.stop_after=5"])
    train, again = arguments(a, b)
    assert train == [
        ["-m", "attn=mha", "seed=1,2", f"out={a}-seeds"],
        ["-m", "attn=mqa", "seed=0,2", f"out={b}-seeds"],
    ]
    assert again == [str(a), str(b), f"{a}-seeds", f"{b}-seeds"]


def test_two_spellings_of_a_layout_are_one_group(tmp_path):
    write_run(tmp_path, "gqa", 0, 3.0, settings={"kv_heads": 1}, head_config="gqa-h8-kv1")
    write_run(tmp_path, "mqa", 1, 3.0, settings={"attn.window": None, "attn.gate": False})
    write_run(tmp_path, "mqa", 2, 3.0, settings={"layout": "2xmqa"})
    assert [(group.name, len(group.runs)) for group in compared(tmp_path).groups] == [("mqa", 3)]


def test_a_plugin_that_is_not_loaded_still_compares(tmp_path):
    write_group(tmp_path, "mha", BASE)
    write_group(tmp_path, "unheard_of", WORSE, head_config="unheard_of-h8")
    _, own = compared(tmp_path).groups
    assert (own.name, own.verdict) == ("unheard_of-h8", "worse")


def test_cache_figures_mean_what_they_mean_in_the_summary(tmp_path):
    sizes = {"kv_bytes_per_token": 256, "kv_cache_bytes": 256 * 8}
    write_run(tmp_path, "mqa", 0, 3.0, settings={"attn.window": 8}, **sizes)
    (group,) = as_json(compared(tmp_path))["groups"]
    assert {key: group[key] for key in sizes} == sizes


def test_a_run_of_the_first_release_gets_its_cache_and_is_held_to_guessing(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "old")
    summary = json.loads((old / "summary.json").read_text())
    summary |= {"status": "finished", "val_loss": 2.0, "val_bpb": 3.0}
    (old / "summary.json").write_text(json.dumps(summary))
    config = checkpoint.describe(old)[0]
    (group,) = as_json(compared(old))["groups"]
    assert group["kv_cache_bytes"] == cache_bytes(config, config.context)
    summary["val_loss"] = math.log(config.vocab_size) + 0.01  # worse than guessing
    (old / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(UserError, match="diverged"):
        compared(old)


@pytest.mark.parametrize("old", [True, False])
def test_a_converted_model_has_a_short_name_that_is_not_its_originals(tmp_path, old):
    model = random_model("mha")
    ranks = [LayerSpec("lowrank", {"rank": 9 + n}) for n in range(model.config.layers)]
    config = replace(model.config, pattern=tuple(ranks))
    shape = {"model.width": config.width, "heads": config.heads}
    write_run(tmp_path, "mha", 0, 3.0, settings=shape | {"init": "/runs/whole"})
    settings = shape | {"init": "/runs/small/last.ckpt"} | ({} if old else config.layout.settings)
    folder = write_run(tmp_path, "mha", 0, 3.0, settings=settings, initial_loss=None if old else 9)
    checkpoint.save(folder / "last.ckpt", GPT(config), Tokenizer.for_bytes())
    names = [group.name for group in compared(tmp_path).groups]
    assert names == ["mha init=whole", "lowrank init=small"]
