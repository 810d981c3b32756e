import json
import re
from dataclasses import asdict

import pytest
import yaml

from headlab.commands.plan import main
from headlab.model import GPT, Layout, ModelConfig
from headlab.run_folder import flatten
from headlab.tools.studies.comparison import layout_at_target
from headlab.tools.studies.plan import StudyPlan
from tests.training.support import planned

ASKED = "--layers 24 --width 1024 --heads 16 --context 8192 --cache-budget 200MB"


@pytest.fixture
def plan(capsys):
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
    "asked",
    [
        ASKED,
        f"{ASKED} --cache-bits 16,4 --batch 3",
        "--layers 3 --heads 12 --head-dim 80 --context 5000 --cache-budget 1GB --dtype fp32",
        "--layers 32 --heads 28 --width 3584 --context 100000 --cache-budget 2GB --window 999",
    ],
)
def test_the_printed_study_holds_layouts_that_fit_and_remembers_the_target(plan, asked):
    found = plan(asked)
    words = dict(word.split("=") for word in found["command"])
    given = {
        k.removeprefix("target."): yaml.safe_load(v) for k, v in words.items() if "target." in k
    }
    target = StudyPlan(target=given).read_target()
    runs = planned(*found["command"], "seed=0")
    mha, *others = (layout_at_target(flatten(asdict(run)), target) for run in runs)
    assert mha.short_name.startswith("mha") and len(others) >= 2
    assert all(target.cache_bytes(other) <= target.cache_budget for other in others)
    if asked == ASKED:
        assert [other.short_name for other in others] == found["candidates"]
        assert others[0].short_name == "gqa-kv2"
        assert target.cache_bytes(others[0]) == 24 * 2 * 2 * 64 * 8192 * 2


@pytest.mark.parametrize(("window", "trained"), [(2048, ["window8"]), (256, [])])
def test_a_window_is_never_scaled_down_to_nothing(plan, window, trained):
    found = plan(f"{ASKED} --context 131072 --cache-budget 1GB --window {window}")
    assert re.findall(r"window\d+", found["command"][1]) == trained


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
