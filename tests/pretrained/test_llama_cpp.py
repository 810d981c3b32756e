import pytest
from gguf import GGUFReader

from headlab.checkpoint import load
from headlab.model import LayerSpec, RopeScaling
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.export.gguf import cache_flags, export_gguf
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
    layout_model,
    make_tokenizer,
    save_chat_model,
)

pytestmark = pytest.mark.slow


def model_for(tokenizer, kind="gqa", **changes):
    shape = {"vocab_size": tokenizer.vocab_size, "context": 256} | changes
    return whole_characters(random_model(kind, **shape), tokenizer)


def whole_characters(model, tokenizer):
    """It never picks a piece of a character, which llama-server would reject."""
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


HYBRID = {"qk_norm": True, "gate": True, "full_every": 2}
IRREGULAR = (LayerSpec("grouped"), *[LayerSpec("grouped", {"window": 5})] * 3)
SCALED = {"rope_scaling": RopeScaling(8.0, 1.0, 4.0, 100)}


@pytest.mark.parametrize(
    ("architecture", "kind", "options", "changes", "dtype"),
    [
        ("llama", "grouped", {}, SCALED, "fp32"),
        ("llama", "grouped", {}, {"qkv_bias": True, "tie_embeddings": True}, "fp32"),
        ("qwen3", "grouped", {"qk_norm": True}, {"norm_eps": 0.1}, "fp32"),
        ("mimo2", "grouped", {"window": 5, "full_every": 4}, {"tie_embeddings": True}, "fp32"),
        ("mimo2", "grouped", {"window": 5, "full_every": 2}, {"rope_base": 100.0}, "fp32"),
        ("mimo2", "grouped", {"window": 1, "full_every": 2}, {}, "fp32"),
        ("mimo2", "grouped", {}, {"pattern": IRREGULAR}, "fp16"),
        (
            "step35",
            "grouped",
            {"window": 5, "qk_norm": True, "full_every": 3},
            {"tie_embeddings": True},
            "fp32",
        ),
        ("step35", "grouped", {"window": 5, "qk_norm": True, "full_every": 2}, {}, "fp32"),
        ("qwen35", "delta", HYBRID | {"full_every": 3, "conv_width": 1}, {}, "fp32"),
        ("qwen35", "delta", HYBRID, {"tie_embeddings": True}, "fp16"),
        ("qwen35", "delta", HYBRID | {"value_heads": 6, "key_heads": 2}, {}, "fp32"),
        ("qwen35", "delta", HYBRID | {"conv_width": 2}, {"rope_features": 4}, "fp32"),
    ],
)
def test_greedy_text_for_each_layout(tmp_path, architecture, kind, options, changes, dtype):
    """From a prompt that is longer than the window and than a chunk."""
    tokenizer, prompt = make_tokenizer("bpe"), CORPUS[:300]
    model = layout_model(kind, options, vocab_size=tokenizer.vocab_size, context=256, **changes)
    export_gguf(whole_characters(model, tokenizer), tokenizer, path := tmp_path / "m.gguf", dtype)
    assert GGUFReader(path).fields["general.architecture"].contents() == architecture
    assert len(tokenizer.encode(prompt)) > 64
    count, tolerance = (20, 0.002) if dtype == "fp32" else (4, 0.1)
    llama_cpp.assert_same_greedy_text(path, model, tokenizer, prompt, count, tolerance=tolerance)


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


@pytest.mark.parametrize(
    ("kind", "bits"),
    [("gqa", (5, 3)), ("mla-c64-r32", 8)],
)
def test_it_takes_the_cache_flags_that_export_names(tmp_path, kind, bits):
    tokenizer, path = make_tokenizer("bytes"), tmp_path / "m.gguf"
    model = with_cache_bits(model_for(tokenizer, kind, head_dim=64), bits)
    export_gguf(model, tokenizer, path)
    flags, request = (
        cache_flags(model.config),
        {"prompt": "The", "n_predict": 4, "ignore_eos": True},
    )
    assert flags
    assert llama_cpp.complete(path, request | {"top_k": 1}, cache=flags)["tokens_predicted"] == 4
