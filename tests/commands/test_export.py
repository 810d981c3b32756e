import json

import pytest
import torch
from gguf import GGUFReader

from headlab.checkpoint import load, save
from headlab.commands import export
from headlab.data import Tokenizer
from headlab.errors import UserError
from tests.helpers import python, random_model, run_main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save("runs/a/last.ckpt", random_model(), Tokenizer.for_bytes())
    return lambda *arguments: run_main(export, monkeypatch, capsys, *arguments)


def test_the_folder_is_a_model(run, tmp_path):
    result = json.loads(run("--ckpt", "runs/a", "--format", "hf", "--out", "new/é b", "--json"))
    assert (result["out"], result["format"]) == ("new/é b", "hf")
    assert result["bytes"] > (tmp_path / "new/é b/model.safetensors").stat().st_size
    torch.testing.assert_close(load("new/é b")[0].state_dict(), random_model().state_dict())


def test_the_newest_run_goes_to_the_format_that_the_name_implies(run):
    assert "llama-completion -m out/m.gguf" in run("--out", "out/m.gguf")
    fields = GGUFReader("out/m.gguf").fields
    assert fields["llama.attention.head_count_kv"].contents() == 2


@pytest.mark.parametrize("form", ["hf", "gguf"])
@pytest.mark.parametrize("out", ["runs/a", "runs/a/last.ckpt"])
def test_nothing_is_overwritten(run, tmp_path, form, out):
    before = (tmp_path / "runs/a/last.ckpt").read_bytes()
    with pytest.raises(UserError, match="Give --out"):
        run("--ckpt", "runs/a", "--format", form, "--out", out)
    assert [path.read_bytes() for path in (tmp_path / "runs/a").iterdir()] == [before]


def test_help_loads_no_torch():
    result = python("-X", "importtime", "-m", "headlab", "export", "--help")
    assert "--format" in result.stdout
    assert "torch" not in result.stderr
