import json
import math

import pytest
import torch
import torch.nn.functional as F

from headlab.checkpoint import save
from headlab.commands import evaluate
from headlab.errors import UserError
from tests.helpers import python, random_model, run_main
from tests.pretrained.support import AWKWARD, make_tokenizer

TEXT = AWKWARD * 3


@pytest.fixture
def model():
    return random_model(vocab_size=500)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    def run(*arguments, text=TEXT):
        save(tmp_path / "last.ckpt", model, make_tokenizer("bpe"))
        (tmp_path / "text.txt").write_text(text, "utf-8")
        files = ["--ckpt", tmp_path, "--text", tmp_path / "text.txt"]
        return run_main(evaluate, monkeypatch, capsys, *files, *arguments)

    return run


@pytest.mark.parametrize(
    ("context", "limit", "copies"),
    [(None, None, 1), (7, 30, 1), (8, 32, 1), (1, 5, 1), (32, 1, 1), (9, 10**6, 1), (30, None, 50)],
)
def test_each_token_is_predicted_once(run, model, context, limit, copies):
    tokenizer, text = make_tokenizer("bpe"), TEXT * copies
    ids = torch.tensor(tokenizer.encode(text))
    targets = ids[1:][:limit]
    with torch.no_grad():
        windows = ids[: len(targets)].split(context or 32)
        loss = F.cross_entropy(torch.cat([model(w[None])[0] for w in windows]), targets).item()
    options = ["--context", context] if context else []
    options += ["--max-tokens", limit] if limit else []
    result = json.loads(run("--json", *options, text=text))
    assert result["tokens"] == len(targets)
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    if limit is None:
        size = len(text.encode()) - len(tokenizer.decode_bytes(ids[:1]))
        assert result["bits_per_byte"] == pytest.approx(loss * len(targets) / math.log(2) / size)


def test_the_table_shows_what_the_json_holds(run):
    result, table = json.loads(run("--json")), run()
    assert f"{result['loss']:.4f}" in table
    assert f"{result['bits_per_byte']:.4f}" in table


def test_mistakes(run, model):
    with pytest.raises(UserError, match="32 or less"):
        run("--context", 33)
    with pytest.raises(UserError, match="too short"):
        run(text="a")
    with pytest.raises(SystemExit):
        run("--max-tokens", 0)
    model.norm.weight.data.fill_(math.nan)
    with pytest.raises(UserError, match="diverged"):
        run("--json")


def test_help_loads_no_torch():
    result = python("-X", "importtime", "-m", "headlab", "evaluate", "--help")
    assert "--max-tokens" in result.stdout
    assert "torch" not in result.stderr
