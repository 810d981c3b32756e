import json
import sys

import pytest
import torch

from headlab import checkpoint
from headlab.commands import heads
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.heads import remove_heads
from headlab.model import GPT
from tests.heads.treebank import FAR, NEAR, conllu
from tests.helpers import KINDS, python, random_model, small_config


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("No brackets here, just some plain words. " * 9)
    (tmp_path / "short.txt").write_text("Short.")
    (tmp_path / "a.conllu").write_text(conllu(NEAR, FAR))

    def command(model, *arguments, tokenizer=None):
        checkpoint.save("model/last.ckpt", model, tokenizer or Tokenizer.for_bytes())
        monkeypatch.setattr(sys, "argv", ["heads", "--ckpt", "model", *arguments])
        heads.main()
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return command


@pytest.mark.parametrize("kind", KINDS)
def test_uniform_attention_scores_chance_and_has_no_roles(run, kind, tmp_path):
    model = random_model(kind)
    for attention in model.attentions:
        attention.qkv.weight.data.zero_()
    result = run(model, "--json", "--max-tokens", "1024")
    assert result == json.loads((tmp_path / "runs/heads/heads.json").read_text())
    assert len(result["heads"]) == 16
    kv_heads = {"mha": 8, "gqa": 2}.get(kind, 1)
    assert [head["kv_head"] for head in result["heads"][:8]] == [
        h * kv_heads // 8 for h in range(8)
    ]
    for head in result["heads"]:
        assert head["role"] == "no clear role"
        for score in ("previous_token", "duplicate_token", "induction", "brackets", "entropy"):
            assert head[score] == pytest.approx(result["chance"][score], rel=1e-4)


def test_a_planted_head_is_found_and_named(run):
    model = GPT(small_config("mha", block="gpt2", context=8))
    with torch.no_grad():  # head 0.5 asks for the position before its own
        model.embed_positions.weight.copy_(10 * torch.eye(8, 32))
        q, k, _ = model.attentions[0].qkv.weight.view(3, 8, 8, 32)[:, 5]
        q.copy_(2 * torch.eye(9, 32)[1:])
        k.copy_(2 * torch.eye(8, 32))
    printed = run(model, "--text", "text.txt")
    assert "previous-token: 0.5\n" in printed
    assert "positional (1 back): 0.5\n" in printed
    assert "no clear role: 15 of 16 heads" in printed


def test_a_treebank_adds_the_table_and_missing_brackets_are_not_scored(run):
    model = remove_heads(random_model(), [(0, head) for head in range(8)])
    lines = run(model, "--text", "text.txt", "--conllu", "a.conllu").splitlines()
    assert "not scored" in next(line for line in lines if line.startswith("| brackets"))
    row = next(line for line in lines if line.startswith("| obj")).replace("|", "").split()
    assert row[:3] == ["obj", "governor", "1"]
    assert row[3].startswith("1.")
    assert row[5:7] == ["1.00", "(-1)"]


def test_the_built_in_texts_suit_a_small_alphabet(run):
    tokenizer = Tokenizer.from_dict({"format": 1, "kind": "char", "alphabet": " aet"})
    result = run(random_model(vocab_size=5), "--json", tokenizer=tokenizer)
    assert result["chance"]["brackets"] is None
    with pytest.raises(ValueError, match="no token for 'z'"):
        run(random_model(vocab_size=5), "--prompt", "z", tokenizer=tokenizer)
    with pytest.raises(UserError, match="can spell no sentence"):
        run(random_model(vocab_size=5), "--conllu", "a.conllu", tokenizer=tokenizer)


def test_a_second_run_replaces_the_page(run, tmp_path):
    for prompt in ("x", "yz"):
        run(random_model(), "--text", "text.txt", "--prompt", prompt)
        tokens = json.dumps(list(prompt), separators=(",", ":"))
        assert f'"tokens":{tokens}' in (tmp_path / "runs/heads/heads.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "0 tokens"),
        (["--prompt", "x" * 33], "33 tokens.* 1 to 32"),
        (["--text", "short.txt"], "longer --text"),
        (["--conllu", "text.txt"], "line 1"),
        (["--conllu", "nowhere"], "not a file"),
        (["--out", "model"], "already exists"),
    ],
)
def test_mistakes_are_refused_and_nothing_is_written(run, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        run(random_model(), *arguments)
    assert not (tmp_path / "runs").exists()


def test_help_loads_no_torch():
    script = """
import contextlib, sys
from headlab.commands import convert, heads, prune
sys.argv[1:] = ["--help"]
for command in convert, heads, prune:
    with contextlib.suppress(SystemExit):
        command.main()
assert "torch" not in sys.modules
"""
    assert python("-c", script).stdout.count("usage:") == 3
