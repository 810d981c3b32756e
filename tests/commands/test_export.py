import json
import shutil

import pytest
import torch
from gguf import GGUFReader

from headlab.checkpoint import load, save
from headlab.commands import export
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.native import source
from headlab.tools.export.huggingface import STAGING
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


def test_a_linear_latent_goes_to_transformers_with_the_import_that_it_needs(run):
    save("low/last.ckpt", random_model("lowrank"), Tokenizer.for_bytes())
    with pytest.raises(UserError, match=r"lowrank layers cannot be exported.*--format hf"):
        run("--ckpt", "low", "--out", "m.gguf")
    example = run("--ckpt", "low", "--out", "hf").splitlines()[-1].strip()
    assert example.startswith("import headlab.hf; transformers.pipeline(")
    exec(f"import transformers; {example}", {})  # it writes past the context of 32


def test_after_an_edit_to_the_model_no_other_class_stands_in(run, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "FOLDER", shutil.copytree(source.FOLDER, tmp_path / "model"))
    edited = source.FOLDER / "layers.py"
    edited.write_text(edited.read_text().replace("F.silu", "F.relu"))
    with pytest.raises(UserError, match="has been edited"):
        run("--out", "m.gguf")
    assert "import headlab.hf" in run("--out", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "headlab"


def test_bits_for_a_model_with_no_keys_do_not_cost_it_its_class(run, tmp_path):
    save("delta/last.ckpt", random_model("delta"), Tokenizer.for_bytes())
    run("--ckpt", "delta", "--cache-bits", 4, "--out", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["model_type"] == "qwen3_5_text"


def test_help_loads_no_torch():
    result = python("-X", "importtime", "-m", "headlab", "export", "--help")
    assert "--format" in result.stdout
    assert "torch" not in result.stderr


def test_half_precision_halves_the_weights(run):
    full, half = (
        json.loads(run("--out", dtype, "--dtype", dtype, "--json")) for dtype in ("fp32", "bf16")
    )
    weights = sum(parameter.numel() for parameter in random_model().parameters())
    assert full["bytes"] - half["bytes"] == pytest.approx(2 * weights, rel=0.01)


# One export per step that changes the disk, killed just before that step. Prints their number.
KILLS = """
import itertools, os, signal, sys
from headlab import checkpoint
from headlab.commands import export
import gguf, headlab.tools.export.gguf, headlab.tools.export.huggingface
for fatal in itertools.count():
    sys.argv[1:] = ["--ckpt", "runs/a", "--out", f"killed/{fatal}/{os.environ['OUT']}"]
    if (child := os.fork()) == 0:
        steps = itertools.count()
        def kill(event, arguments):
            changes = event in ("open", "os.mkdir", "os.rename", "os.rmdir")
            if changes and str(arguments[0]).startswith("killed") and next(steps) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        export.main()
        os._exit(0)
    if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
        break
print(fatal)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf", "m.gguf"])
def test_a_killed_export_runs_when_repeated(run, tmp_path, name):
    def files(folder):
        return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}

    kills = int(python("-c", KILLS, cwd=tmp_path, env={"OUT": name}).stdout.split()[-1])
    assert kills >= 3
    for step in range(kills):
        run("--ckpt", "runs/a", "--out", f"killed/{step}/{name}")
        assert files(tmp_path / f"killed/{step}") == files(tmp_path / f"killed/{kills}")


def test_an_unfinished_export_among_other_files_is_left_alone(run, tmp_path):
    (tmp_path / "out" / STAGING).mkdir(parents=True)
    (tmp_path / "out/notes.txt").touch()
    with pytest.raises(UserError, match="already exists"):
        run("--out", "out")
