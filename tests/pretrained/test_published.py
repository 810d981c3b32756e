"""Real models from Hugging Face, against transformers."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from headlab import native
from headlab.checkpoint import load
from headlab.commands import evaluate
from headlab.completion import Completions
from headlab.data.bpe import BpeTokenizer
from headlab.model import Sampling
from headlab.tools.export.gguf import export_gguf
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import needs_gcc, random_model, run_main
from tests.training.support import run_script

from . import llama_cpp
from .support import CORPUS, assert_same_logits, greedy

pytestmark = pytest.mark.slow
# Without what transformers would read as the special token.
TEXT = CORPUS.replace("<|endoftext|>", "") + "Steps:\n\n1. Wash\n    2. Dry"
PROMPT = "In 1969, the first people to walk on the Moon"


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def pair(request):
    name = request.param
    model, tokenizer = load(name)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # The model's own file: AutoTokenizer would lose SmolLM2's step that splits digits.
    ids = PreTrainedTokenizerFast.from_pretrained(name).encode(TEXT, add_special_tokens=False)
    return SimpleNamespace(name=name, model=model, tokenizer=tokenizer, theirs=theirs, ids=ids)


def test_token_ids(pair):
    assert pair.tokenizer.encode(TEXT) == pair.ids
    assert pair.tokenizer.decode(pair.ids) == TEXT


@torch.no_grad()
def test_logits(pair):
    ids = torch.tensor([pair.ids[:256]])
    torch.testing.assert_close(pair.model(ids), pair.theirs(ids).logits, atol=1e-3, rtol=0)


def test_fifty_greedy_tokens(pair):
    prompt = pair.tokenizer.encode(PROMPT)
    ours = greedy(pair.model, pair.tokenizer, prompt, 50)
    with torch.no_grad():  # one pass gives transformers' choice after each of our tokens
        logits = pair.theirs(torch.tensor([prompt + ours[:-1]])).logits
    assert logits[0, -50:].argmax(-1).tolist() == ours
    assert greedy(pair.model, pair.tokenizer, prompt, 50, make_step=native.make_step) == ours


@needs_gcc
@torch.no_grad()
def test_logits_of_the_c_step(pair):
    ids, cache = torch.tensor([pair.ids[:256]]), pair.model.new_cache(1, 256)
    pair.model(ids[:, :180], cache)
    step = native.make_step(pair.model, cache)
    logits = torch.cat([step(token) for token in ids[:, 180:].split(1, 1)])
    # GPT-2 in fp32 is itself over 1e-3 from float64, so the bar is transformers' own rounding.
    exact = AutoModelForCausalLM.from_pretrained(pair.name, dtype=torch.float64)(ids).logits
    theirs = (pair.theirs(ids).logits - exact)[0, 180:].abs().max()
    assert (logits - exact[0, 180:]).abs().max() < 2 * theirs < 0.01


def test_evaluate(pair, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    arguments = ["--text", tmp_path / "text.txt", "--context", 32, "--max-tokens", 96, "--json"]
    result = json.loads(run_main(evaluate, monkeypatch, capsys, "--ckpt", pair.name, *arguments))
    windows = torch.tensor(pair.ids[:97]).unfold(0, 33, 32).contiguous()
    with torch.no_grad():
        loss = pair.theirs(windows, labels=windows).loss.item()
    assert result["loss"] == pytest.approx(loss, abs=1e-4)


def test_export_gives_back_the_original(pair, tmp_path):
    export_huggingface(pair.model, pair.tokenizer, tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(TEXT) == pair.ids
    back = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_logits(pair.model, back, torch.tensor([pair.ids[:32]]), 1e-3)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders, and this is 500 MB


def test_llama_cpp(pair, tmp_path):
    export_gguf(pair.model, pair.tokenizer, path := tmp_path / "model.gguf")
    try:
        assert llama_cpp.tokenize(path, TEXT) == pair.ids
        llama_cpp.assert_same_greedy_text(path, pair.model, pair.tokenizer, PROMPT, 20)
    finally:
        path.unlink()


def test_a_model_made_here_with_gpt2s_vocabulary(tmp_path):
    tokenizer, model = BpeTokenizer.gpt2(), random_model(vocab_size=50304)
    export_huggingface(model, tokenizer, tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(CORPUS) == tokenizer.encode(CORPUS)
    export_gguf(model, tokenizer, tmp_path / "model.gguf")
    assert llama_cpp.tokenize(tmp_path / "model.gguf", CORPUS) == tokenizer.encode(CORPUS)


def test_a_chat_model_answers_and_stops_here_and_in_both_exports(tmp_path):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of Italy?"
    turns = [{"role": "user", "content": question}]
    model, tokenizer = load(name)
    completions = Completions(model, tokenizer, [question], 40, Sampling(0), chat=True)
    answer = "".join(piece for _, piece in completions)
    ids = tokenizer.encode_chat(turns, add_generation_prompt=True)
    assert ("Rome" in answer, completions.rows[0].token_ids[-1]) == (True, 2)

    export_huggingface(model, tokenizer, tmp_path / "hf", "bf16")  # as it was published
    for source in (name, tmp_path / "hf"):
        theirs = AutoTokenizer.from_pretrained(source)
        assert theirs.apply_chat_template(turns, add_generation_prompt=True).input_ids == ids
        network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        assert theirs.bos_token_id == network.config.bos_token_id == 1
        generated = network.generate(torch.tensor([ids]), max_new_tokens=40)
        assert generated[0, len(ids) :].tolist() == completions.rows[0].token_ids
    (tmp_path / "hf/model.safetensors").unlink()

    export_gguf(model, tokenizer, path := tmp_path / "model.gguf", "fp16")
    request = {"messages": turns, "temperature": 0, "max_tokens": 40}
    reply = llama_cpp.complete(path, request, "/v1/chat/completions")
    path.unlink()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert reply["choices"][0]["message"]["content"] == answer


def test_a_chat_model_still_answers_through_a_4_bit_cache(capsys):
    answers = {"Italy": "Rome", "France": "Paris", "Japan": "Tokyo"}
    prompts = [f"--prompt=What is the capital of {country}?" for country in answers]
    options = ["--chat", "--cache-bits=4", "--temperature=0", "--max-new-tokens=12", "--json"]
    run_script("sample.py", "--ckpt=HuggingFaceTB/SmolLM2-135M-Instruct", *options, *prompts)
    samples = json.loads(capsys.readouterr().out)["samples"]
    for sample, capital in zip(samples, answers.values(), strict=True):
        assert capital in sample["text"]
