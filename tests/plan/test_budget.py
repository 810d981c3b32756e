import json
import re

import pytest
import yaml

from headlab.commands.plan import main
from headlab.model import GPT, Layout, ModelConfig
from headlab.tools.controls import with_controls
from headlab.tools.plan import duration
from headlab.tools.plan.budget import SMALL
from headlab.tools.studies.plan import StudyPlan
from headlab.tools.target import size_of
from tests.training.support import planned

ASKED = "--layers 24 --width 1024 --heads 16 --context 8192 --cache-budget 200MB"
GQA8 = "--layers 4 --width 4096 --heads 32 --kv-heads 8 --context 32768"
TINY = "--layers 4 --width 64 --heads 8 --context 128"


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr(duration, "step_seconds", lambda config, study: 0.1)
    monkeypatch.setattr(duration, "cores", lambda: 2)
    monkeypatch.setattr(duration.devices, "cuda_cards", lambda: 0)

    def run(words):
        main([*words.split(), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def test_every_layout_can_be_typed_and_has_the_cache_of_the_model_that_it_trains(plan):
    found = plan("--layers 6 --width 96 --heads 6 --context 64 --cache-budget 40KB --batch 2")
    for row in found["layouts"]:
        config = ModelConfig(300, 64, 6, **vars(Layout.parse(row["name"], 96, heads=6)))
        cache = GPT(config, seed=None).bfloat16().new_cache(2)
        assert row["kv_bytes"] == cache.nbytes, row["name"]
        assert row["fits"] == (row["kv_bytes"] <= 40_000)
    names = [row["name"] for row in found["layouts"]]
    assert {"mha", "gqa-kv3", "gqa-kv2", "mqa", "delta", "mqa-share2"} < set(names)
    assert {"3xdelta+mla", "mla-share2", "mqa-window8-full_every4-share2"} < set(names)
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("asked", "own"),
    [
        (ASKED, "mha-conv4"),
        (f"{ASKED} --cache-bits 16,4 --batch 3", "mha-conv4"),
        (
            "--layers 3 --heads 12 --head-dim 80 --context 5000 --cache-budget 1GB --dtype fp32",
            "mha",
        ),
        (
            "--layers 32 --heads 28 --width 3584 --context 100000 --cache-budget 2GB --window 999",
            "mha-conv4",
        ),
        (f"{GQA8} --cache-budget 128MiB", "gqa-kv8-conv4"),
        (
            f"{ASKED} --layers 6 --cache-budget 50MB --layout gqa-window99-full_every6-gate",
            "gqa-kv4-window99-full_every6-gate-conv4",
        ),
    ],
)
def test_the_printed_study_sets_layouts_that_fit_beside_the_users_own(plan, asked, own):
    found = plan(asked)
    words = dict(word.split("=") for word in found["command"])
    given = {
        k.removeprefix("target."): yaml.safe_load(v) for k, v in words.items() if "target." in k
    }
    target = StudyPlan(target=given).read_target()
    runs = planned(*found["command"], "seed=0")
    small = size_of(runs[0].flat)
    layouts = [target.stood_for(Layout.from_settings(run.flat), small) for run in runs]
    assert [layout.short_name for layout in layouts] == [own, *found["candidates"]]
    assert words["layout"].startswith(words["baseline"] + ",") and 3 <= len(layouts) <= 5
    assert with_controls(layouts) == layouts
    assert all(("gate" in name) == ("gate" in own) for name in found["candidates"])
    caches = [target.cache_bytes(layout) for layout in layouts]
    assert caches == [row["kv_bytes"] for row in found["study"]]
    assert all(row in found["layouts"] for row in found["study"])
    assert max(caches[1:]) <= target.cache_budget
    if asked == ASKED:  # two KV heads at 8,192 tokens, and three inputs of the convolution
        assert caches[1] == 24 * 2 * (2 * 2 * 64 * 8192 + 3 * (16 + 2 * 2) * 64)


def test_a_step_reads_borrowed_keys_a_windows_span_and_a_state(plan):
    found = plan(f"{TINY} --cache-budget 1GB --batch 3")
    rows = {row["name"]: row for row in found["layouts"]}
    read = {name: row["bytes_read_per_token"] for name, row in rows.items()}
    assert read["mha"] == read["mha-share2"] == 4 * 2 * 64 * 128 * 2
    assert read["mha-window16"] == read["mha"] // 8
    assert read["delta"] == 4 * (8 * 8 * 8 * 4 + 3 * 3 * 64 * 2)
    alone = plan(f"{TINY} --layout mqa-share2")
    for key in "bytes_read_per_token", "flops_per_token":
        assert alone[key] == rows["mqa-share2"][key]


def test_a_study_is_sized_to_the_minutes(plan, capsys):
    def sized(minutes):
        words, taken, _ = duration.fit_time(SMALL, [SMALL.parse("mha")] * 5, minutes)
        return *(int(word.partition("=")[2]) for word in words), taken

    (seeds, steps, taken), long = sized(20), sized(120)
    assert (seeds, long[0]) == (8, 12) and steps < long[1] and 110 < long[2] <= 120
    # No faster than the steps of the loss runs and the longer ones, on two cores
    assert (5 * seeds + 6 * 4) * steps * 0.1 / 2 / 60 < taken <= 20
    main(f"{TINY} --layers 1 --cache-budget 10KB --minutes 1".split())
    printed = capsys.readouterr().out
    assert "cannot be done in 1 min" in printed and "max_seeds=5 train.steps=50" in printed


def test_a_plain_layout_that_fits_is_studied_or_named_as_left_out(plan, capsys):
    asked = f"{GQA8} --cache-budget 192MiB"
    main(asked.split())
    assert "It leaves out gqa-kv2, which fits too" in capsys.readouterr().out
    main(f"{asked} --minutes 60".split())
    assert "leaves out" not in capsys.readouterr().out
    assert "gqa-kv2-conv4" in plan(f"{asked} --minutes 60")["candidates"]


def test_real_steps_are_timed(capsys):
    main(
        [
            "--layers",
            "1",
            "--width",
            "16",
            "--heads",
            "2",
            "--context",
            "16",
            "--cache-budget",
            "1KB",
        ]
    )
    assert re.search(r"at most about \d+ minutes", capsys.readouterr().out)


@pytest.mark.parametrize(("window", "trained"), [(2048, {"window8"}), (256, set())])
def test_a_window_is_never_scaled_down_to_nothing(plan, window, trained):
    found = plan(f"{ASKED} --context 131072 --cache-budget 1GB --window {window}")
    assert set(re.findall(r"window\d+", found["command"][1])) == trained


def test_each_count_of_bits_is_listed_with_its_scales(plan):
    rows = plan(f"{ASKED} --cache-bits 16 --cache-bits 8,4")["layouts"]
    sizes = {row["cache_bits"]: row["kv_bytes"] for row in rows if row["name"] == "mha"}
    assert sizes == {bits: 24 * 2048 * 8192 * n // 16 for bits, n in ((16, 32), (8, 17), (4, 9))}


def test_a_budget_that_nothing_fits_gives_no_study(plan, capsys):
    assert plan(ASKED.replace("200MB", "1KB"))["command"] is None
    main(ASKED.replace("200MB", "1KB").split())
    assert "No layout fits" in capsys.readouterr().out


def test_flags_change_a_model(plan, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 64, "vocab_size": 99}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 100}

    def planned_with(flags="", **changes):
        (file := tmp_path / "config.json").write_text(json.dumps(config | changes))
        return plan(f"{file} {flags}")

    assert planned_with("--kv-heads 2") == planned_with(num_key_value_heads=2)
    assert planned_with("--heads 16") == planned_with(num_attention_heads=16)
    deeper, shallow = planned_with("--layers 8 --width 128"), planned_with()
    assert deeper["kv_bytes"] == 4 * shallow["kv_bytes"] and "embeddings" in deeper["notes"][-1]
    assert planned_with("--window 16")["kv_bytes"] == 16 * shallow["kv_bytes_per_token"]
