import json
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from headlab.checkpoint import save
from headlab.commands import evaluate
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.tools import retrieval
from headlab.tools.compress.bits import with_cache_bits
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


def test_several_models_against_another_equal_decoding_token_by_token(run, model, tmp_path):
    tokenizer, small = make_tokenizer("bpe"), with_cache_bits(model, 3, recent=2)
    save(tmp_path / "small.ckpt", small, tokenizer)
    options = "--ckpt", tmp_path / "small.ckpt", "--against", tmp_path, "--max-tokens", 40
    same, other = json.loads(run("--json", *options))["models"]
    assert same["kl"] == pytest.approx(0, abs=1e-6) and same["same_top_token"] == 1
    p, q = [], []
    with torch.no_grad():
        for window in torch.tensor(tokenizer.encode(TEXT)[:40]).split(32):
            cache = small.new_cache(1)
            p += model(window[None])[0].softmax(1)
            q += [small(token.view(1, 1), cache)[0, 0].softmax(0) for token in window]
    p, q = torch.stack(p), torch.stack(q)
    assert other["kl"] == pytest.approx((p * (p / q).log()).sum().item() / 40, rel=0.01)
    assert other["same_top_token"] == (p.argmax(1) == q.argmax(1)).sum().item() / 40
    assert f"{other['kl']:.4f}" in run(*options).splitlines()[3]
    save(tmp_path / "bytes.ckpt", model, Tokenizer.for_bytes())
    with pytest.raises(UserError, match="bits per byte"):
        run("--against", tmp_path / "bytes.ckpt")
    assert run("--ckpt", tmp_path / "bytes.ckpt").count("\nOn ") == 2  # each has its own tokens


def test_a_reader_that_looks_back_only_so_far_finds_the_late_facts(monkeypatch):
    def copier(_, ids):
        """Predicts what followed this line's start before, but sees nothing of the first half."""
        data = bytes(ids[0].tolist())
        keys = (data[:end].rpartition(b"\n")[2][-24:] for end in range(1, len(data) + 1))
        found = [(data.find(key, 410, end), len(key)) for end, key in enumerate(keys)]
        guesses = [data[start + size] if start > 0 else 0 for start, size in found]
        return 20 * F.one_hot(torch.tensor([guesses]), 256).float()

    quizzes = retrieval.make_quizzes(Tokenizer.for_bytes(), b"plain text ", 1024, facts=30)
    assert {len(quiz.ids) for quiz in quizzes} == {1025}
    for ids, answers in quizzes:  # each fact stands once, and is asked for once
        assert all(bytes(ids).count(bytes(ids[at.start - 9 : at.stop])) == 2 for _, at in answers)
    monkeypatch.setattr(retrieval, "cached_features", copier)
    reader = SimpleNamespace(logits=lambda x: x, head_weight=torch.empty(0))
    found = retrieval.summary(retrieval.ask(reader, quizzes))
    assert found["facts"] >= 30 and 0.3 < found["retrieval"] < 0.7
    assert found["retrieval_by_depth"]["0-25%"] == 0 == 1 - found["retrieval_by_depth"]["75-100%"]


@pytest.mark.parametrize("model", [random_model(vocab_size=500, context=256, layers=1)])
def test_retrieval_is_in_the_json_and_the_table(run, monkeypatch):
    result = json.loads(run("--json", "--retrieval", 12))
    assert result["facts"] >= 12 and result["retrieval"] == 0 < result["retrieval_loss"]
    assert "at 75-100%" in run("--retrieval", 12)
    monkeypatch.delattr("headlab.tools.evaluation.mean_loss")  # it is refused before the work
    with pytest.raises(UserError, match="do not fit in 8 tokens"):
        run("--retrieval", "--context", 8)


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
