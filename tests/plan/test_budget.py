import json
import re
from dataclasses import asdict

import pytest

from headlab.commands.plan import main
from headlab.launch.compose import Command, hydra_session, plan_jobs, study_plan
from headlab.model import cache_bytes
from headlab.run_folder import flatten
from headlab.tools.studies.comparison import at_target
from headlab.tools.studies.groups import Group
from headlab.training.settings import from_flat
from headlab.training.shape import fill_heads, layout_settings, model_config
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
    shape = planned("model.layers=6", "model.width=96", "heads=6", "model.context=64")[0]
    base = flatten(asdict(shape)) | {"kv_heads": None}
    for row in found["layouts"]:
        config = model_config(fill_heads(from_flat(base | layout_settings(row["name"]))), 300)
        assert row["kv_bytes"] == 2 * cache_bytes(config, 64), row["name"]
        assert row["fits"] == (row["kv_bytes"] <= 40_000)
    names = [row["name"] for row in found["layouts"]]
    assert {"mha", "gqa-kv3", "gqa-kv2", "mqa", "delta", "mqa-share2"} < set(names)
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
    words = [*found["command"], "seed=0"]
    with hydra_session(Command(words, words)) as command:
        jobs, config = plan_jobs(command)
    target = study_plan(config).read_target()
    mha, *others = (at_target(Group(flatten(asdict(job.settings))), target) for job in jobs)
    assert mha.layout == "mha" and len(others) >= 2 and all(other.fits for other in others)
    if asked == ASKED:
        assert [other.layout for other in others] == found["candidates"]
        assert (others[0].layout, others[0].cache_bytes) == ("gqa-kv2", 24 * 2 * 2 * 64 * 8192 * 2)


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
