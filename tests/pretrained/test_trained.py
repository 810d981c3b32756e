"""Models trained by train.py with its default block and tokenizer, run in the other tools."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headlab.checkpoint import load
from headlab.commands import export
from tests.helpers import run_main
from tests.training.support import train

from . import llama_cpp
from .support import AWKWARD, LONG_CORPUS, assert_same_logits, greedy

pytestmark = pytest.mark.slow
PROMPT = "    def add_argument(self, action):\n        if"


@pytest.fixture(scope="module", params=["mha", "gqa", "mqa", "mla"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "corpus.txt").write_text(LONG_CORPUS, "utf-8")
    files = [f"data.path={folder / 'corpus.txt'}", f"out={folder / 'run'}"]
    budget = ["model.layers=2", "model.context=128", "train.steps=80", "train.batch_size=4"]
    plain = ["compile=false", "wandb.mode=disabled", "trainer.accelerator=cpu"]
    train(f"attn={request.param}", *files, *budget, *plain)
    return folder / "run"


def test_transformers(run, tmp_path, monkeypatch, capsys):
    run_main(export, monkeypatch, capsys, "--ckpt", run, "--format", "hf", "--out", tmp_path)
    model, tokenizer = load(run)
    assert tokenizer.kind == "bpe"
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = tokenizer.encode(AWKWARD + LONG_CORPUS)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(AWKWARD + LONG_CORPUS) == ids
    assert_same_logits(model, theirs, torch.tensor([ids[:128], ids[5000:5128]]))
    prompt = tokenizer.encode(PROMPT)
    generated = theirs.generate(torch.tensor([prompt]), max_new_tokens=50, eos_token_id=None)
    assert generated[0, len(prompt) :].tolist() == greedy(model, tokenizer, prompt, 50)


def test_llama_cpp(run, tmp_path, monkeypatch, capsys):
    path = tmp_path / "model.gguf"
    run_main(export, monkeypatch, capsys, "--ckpt", run, "--format", "gguf", "--out", path)
    model, tokenizer = load(run)
    text = AWKWARD + LONG_CORPUS
    assert llama_cpp.tokenize(path, text) == tokenizer.encode(text)
    assert len(set(llama_cpp.assert_same_greedy_text(path, model, tokenizer, PROMPT, 50))) > 2
