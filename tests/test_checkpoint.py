import json
import os
import random
from pathlib import Path

import pytest
import torch

from headlab import checkpoint
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import Generation, Sampling
from headlab.stored import FORMAT_VERSION
from tests.helpers import ALL_KINDS, ROOT, python, random_ids, random_model

OLD_LAYOUTS = json.loads((ROOT / "tests/fixtures/layouts2/recorded.json").read_text())


@pytest.fixture
def file(tmp_path):
    checkpoint.save(tmp_path / "last.ckpt", random_model(), Tokenizer.for_bytes())
    return tmp_path / "last.ckpt"


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_moved_checkpoint_gives_the_same_logits(tmp_path, kind):
    model, ids = random_model(kind, dropout=0.5), random_ids(1, 9)
    checkpoint.save(tmp_path / "a/last.ckpt", model, Tokenizer.for_bytes())
    loaded, tokenizer = checkpoint.load((tmp_path / "a").rename(tmp_path / "b"))
    assert torch.equal(loaded(ids), model(ids))
    assert tokenizer.decode(tokenizer.encode("é")) == "é"


def test_format_1_gives_its_recorded_tokens():
    folder = ROOT / "tests/fixtures/format1"
    recorded = json.loads((folder / "recorded.json").read_text())
    model, tokenizer = checkpoint.load(folder)
    assert tokenizer.encode(recorded["prompt"]) == recorded["prompt_ids"]
    steps = Generation(model, [recorded["prompt_ids"]], 24, Sampling(temperature=0))
    assert [step[0] for step in steps] == recorded["token_ids"]


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(file, share):
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(UserError, match=r"truncated|not a headlab checkpoint"):
        checkpoint.load(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade headlab"),
        ({"format_version": None}, "no format version"),
        ({"weights": {}}, "damaged"),
    ],
)
def test_other_formats_are_refused(file, change, message):
    torch.save(torch.load(file, weights_only=True) | change, file)
    with pytest.raises(UserError, match=message):
        checkpoint.load(file)


def test_a_pickled_object_is_refused_without_running(file, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save(torch.load(file, weights_only=True) | {"extra": Toucher()}, file)
    with pytest.raises(UserError, match="Python objects"):
        checkpoint.load(file)
    assert not (tmp_path / "touched").exists()


def test_a_save_that_runs_out_of_room_leaves_the_older_file(file):
    resource = pytest.importorskip("resource")
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            checkpoint.save(file, random_model(seed=1), Tokenizer.for_bytes())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_a_sweeps_folder_lists_its_runs(file):
    run = file.parent / "gqa"
    run.mkdir()
    file.rename(run / "last.ckpt")
    with pytest.raises(UserError, match=r"Choose one of its runs: .*gqa"):
        checkpoint.load(file.parent)


def test_every_layout_is_saved_in_todays_format(tmp_path):
    checkpoint.save(tmp_path / "last.ckpt", random_model("delta"), Tokenizer.for_bytes())
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["format_version"] == 3


@pytest.mark.parametrize("name", ["format2", "quantised", "format3"])
def test_a_stored_model_gives_its_recorded_tokens(name):
    folder = ROOT / "tests/fixtures" / name
    steps = Generation(checkpoint.load(folder)[0], [[1, 2, 3]], 24, Sampling(temperature=0))
    assert [step[0] for step in steps] == json.loads((folder / "recorded.json").read_text())


@pytest.mark.parametrize("name", OLD_LAYOUTS)
def test_format_2s_layouts_give_their_recorded_logits(name):
    model, _ = checkpoint.load(ROOT / f"tests/fixtures/layouts2/{name}.ckpt")
    assert model.config.layout.short_name == name
    logits = model(torch.arange(1, 13)[None])[0, -1, :8]
    assert logits.tolist() == pytest.approx(OLD_LAYOUTS[name], abs=1e-4)


def test_a_kind_that_is_not_loaded_names_the_variable():
    result = python("sample.py", "--ckpt", ROOT / "tests/fixtures/format2", ok=False)
    assert "HEADLAB_PLUGINS" in result.stderr


def test_nan_weights_are_refused(tmp_path):
    model = random_model()
    model.blocks[1].mlp.up.weight.data[3, 4] = torch.nan
    checkpoint.save(tmp_path / "last.ckpt", model, Tokenizer.for_bytes())
    with pytest.raises(UserError, match=r"NaN or infinite \(blocks.1.mlp.up.weight\)"):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("damage", ["bit", "header bit", "block", "cut"])
def test_a_damaged_checkpoint_is_refused_or_loads_unchanged(file, damage):
    original, expected, rng = file.read_bytes(), checkpoint.load(file), random.Random(0)
    directory, refused = original.index(b"PK\x01\x02"), 0
    for _ in range(int(os.environ.get("HEADLAB_TRIALS", 120))):
        data = bytearray(original)
        at = rng.randrange(directory if damage == "header bit" else 0, len(data))
        if damage == "block":
            data[at : at + 4096] = bytes(len(data[at : at + 4096]))
        elif damage == "cut":
            del data[at : at + rng.randrange(1, 5000)]
        else:
            data[at] ^= 1 << rng.randrange(8)
        file.write_bytes(data)
        try:
            model, tokenizer = checkpoint.load(file)
        except UserError as error:
            assert "damaged" in str(error) and str(file) in str(error)
            refused += 1
        else:
            assert (model.config, tokenizer) == (expected[0].config, expected[1])
            torch.testing.assert_close(model.state_dict(), expected[0].state_dict(), atol=0, rtol=0)
    assert refused > 20
