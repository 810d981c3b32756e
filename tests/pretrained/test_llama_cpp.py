import pytest

from headlab.checkpoint import load
from headlab.pretrained import export_gguf
from tests.helpers import random_model

from . import llama_cpp
from .support import (
    AWKWARD,
    CORPUS,
    END,
    EOT,
    KINDS,
    START,
    STOP,
    edit_json,
    make_tokenizer,
    save_chat_model,
)

pytestmark = pytest.mark.slow


def model_for(tokenizer, kind="gqa", **changes):
    """Random, but it never picks a piece of a character, which llama-server would reject."""
    model = random_model(kind, **{"vocab_size": tokenizer.vocab_size, "context": 256} | changes)
    pieces = [i for i in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([i])]
    model.head_weight.data[pieces] = 0
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_token_ids_and_greedy_text_for_each_tokenizer(tmp_path, kind):
    tokenizer, path = make_tokenizer(kind), tmp_path / "m.gguf"
    model = model_for(tokenizer, vocab_size=1024)  # mostly padding, which is never drawn
    export_gguf(model, tokenizer, path)
    start = [1] if kind in ("llama2", "metaspace") else []
    for text in (AWKWARD, CORPUS):
        assert llama_cpp.tokenize(path, text) == start + tokenizer.encode(text)
    llama_cpp.assert_same_greedy_text(path, model, tokenizer, "café 1", 12, start)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mha", {}),
        ("gqa", {"heads": 6, "rope_base": 1e6, "norm_eps": 0.1}),
        ("mqa", {"tie_embeddings": True}),
        ("gqa", {"groups": ((3,), (3,))}),
        ("mha", {"block": "gpt2", "head_dim": 4, "tie_embeddings": True}),
        ("gqa", {"block": "gpt2", "head_dim": 4}),
        ("mqa", {"block": "gpt2", "head_dim": 4}),
        ("mla", {}),
        ("mla", {"heads": 3, "norm_eps": 0.5, "rope_base": 1e6, "tie_embeddings": True}),
    ],
)
def test_greedy_text_for_each_shape(tmp_path, kind, changes):
    """Large random weights make the text hang on every detail of the attention."""
    tokenizer = make_tokenizer("bpe")
    model = model_for(tokenizer, kind, **changes)
    export_gguf(model, tokenizer, path := tmp_path / "m.gguf")
    ids = llama_cpp.assert_same_greedy_text(path, model, tokenizer, "def wrap(text, width", 30)
    assert len(set(ids)) > 2


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("kind", "changes"), [("gqa", {}), ("mla", {}), ("mha", {"block": "gpt2", "head_dim": 4})]
)
def test_greedy_text_in_half_precision(tmp_path, kind, changes, dtype):
    tokenizer = make_tokenizer("bpe")
    model = model_for(tokenizer, kind, **changes)
    export_gguf(model, tokenizer, path := tmp_path / "m.gguf", dtype)
    llama_cpp.assert_same_greedy_text(path, model, tokenizer, "def wrap(", 4, tolerance=0.1)


@pytest.mark.parametrize("end", [END, EOT, STOP, *b"!?#"])
def test_each_of_six_end_tokens_stops_llama_cpp(tmp_path, end):
    save_chat_model(tmp_path, adds_start=True, script=[*b"iOK", end, ord("O")])
    edit_json(tmp_path / "generation_config.json", eos_token_id=[STOP, *b"!?#"])
    export_gguf(*load(tmp_path), path := tmp_path / "m.gguf")
    assert llama_cpp.tokenize(path, "Hi") == [START, *b"Hi"]
    request = {"prompt": "Hi", "n_predict": 9, "temperature": 0, "return_tokens": True}
    assert llama_cpp.complete(path, request)["tokens"] == [*b"OK", end]
