import resource
import sys

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from headlab.checkpoint import load
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.tools.export.gguf import export_gguf
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import OWN_KINDS, random_ids, random_model

from .support import (
    AWKWARD,
    CORPUS,
    KINDS,
    assert_only_headlab_holds,
    assert_same_logits,
    greedy,
    make_tokenizer,
)

BYTES = Tokenizer.for_bytes()
BOTH = pytest.mark.parametrize("export", [export_huggingface, export_gguf])


@pytest.mark.parametrize(
    ("kind", "changes", "family"),
    [
        ("mha", {}, "llama"),
        ("gqa", {"heads": 6, "width": 48}, "llama"),
        ("gqa", {}, "llama"),
        ("mqa", {"tie_embeddings": True}, "llama"),
        ("gqa", {"rope_base": 1e6, "norm_eps": 1e-2}, "llama"),
        ("gqa", {"heads": 6}, "mistral"),
        ("gqa", {"groups": ((3,), (3,)), "width": 48}, "llama"),
        ("mha", {"block": "gpt2", "head_dim": 4, "tie_embeddings": True}, "gpt2"),
        ("mha", {"block": "gpt2", "head_dim": 4, "norm_eps": 1e-2}, "gpt2"),
        ("mla", {}, "deepseek_v3"),
        ("mla", {"layers": 4, "heads": 3, "rope_base": 1e6, "norm_eps": 1e-2}, "deepseek_v3"),
        ("mla", {"groups": ((5,), (5,)), "tie_embeddings": True}, "deepseek_v3"),
    ],
)
def test_transformers_gives_the_same_logits_and_the_model_comes_back(
    tmp_path, kind, changes, family
):
    model = random_model(kind, **changes)
    export_huggingface(model, BYTES, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert theirs.config.model_type == family
    assert not any(report.values())
    assert_same_logits(model, theirs, random_ids(2, 32))
    prompt = random_ids(1, 5)
    generated = theirs.generate(prompt, max_new_tokens=20, eos_token_id=None)
    assert generated[0, 5:].tolist() == greedy(model, BYTES, prompt[0].tolist(), 20)
    back, _ = load(tmp_path)
    torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert model.config.groups or back.config == model.config


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_transformers_gives_the_same_token_ids(tmp_path, kind, attention):
    tokenizer = make_tokenizer(kind)
    export_huggingface(random_model(attention, vocab_size=512), tokenizer, tmp_path)
    theirs, back = AutoTokenizer.from_pretrained(tmp_path), load(tmp_path)[1]
    start = [1] if kind in ("llama2", "metaspace") else []
    for text in (AWKWARD, CORPUS[:2000]):
        ids = tokenizer.encode(text)
        assert theirs.encode(text) == start + ids
        assert theirs.decode(ids) == text
        assert back.encode(text) == ids
    assert theirs.eos_token_id == back.eot_id == tokenizer.eot_id
    assert len(theirs) == tokenizer.vocab_size


def test_transformers_never_draws_padding(tmp_path):
    export_huggingface(random_model(vocab_size=2000), BYTES, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert theirs.generate(random_ids(4, 3), max_new_tokens=20).max() < 257


def test_the_weights_are_as_readable_as_the_other_files(tmp_path):
    export_huggingface(random_model(), BYTES, tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gqa", {"groups": ((4, 4), (4,))}, "pruned unevenly"),
        ("gqa", {"groups": ((4, 3), (4, 3))}, "pruned unevenly"),
        ("gqa", {"groups": ((), ())}, "no heads left"),
        ("mha", {"block": "gpt2"}, "8 heads of 8 and width 32"),
        ("mla", {"block": "gpt2", "head_dim": 4}, "gpt2 and mla"),
        ("gqa-kv2+gqa-kv4", {}, "differ in their KV heads"),
        ("gqa+mla", {}, "differ in being MLA"),
        ("mla-c12+mla-c8", {}, "differ in their sizes"),
        ("delta+mla", {}, "delta and mla"),
        ("gqa+gqa-qk_norm", {}, "differ in qk_norm"),
        ("gqa+example", {}, "example layers cannot be exported"),
        *((kind, {}, f"{kind}.* cannot be exported") for kind in OWN_KINDS if kind != "delta"),
    ],
)
def test_what_other_tools_lack_is_refused_as_gguf_and_else_kept(tmp_path, kind, changes, reason):
    assert_only_headlab_holds(random_model(kind, **changes), tmp_path, reason)


def test_a_weight_that_an_edit_has_added_is_not_dropped(tmp_path):
    model = random_model()
    model.attentions[1].temperature = torch.nn.Parameter(torch.ones(8))
    with pytest.raises(UserError, match=r"blocks.1.attn.temperature cannot be exported"):
        export_gguf(model, BYTES, tmp_path / "m.gguf")
    assert export_huggingface(model, BYTES, tmp_path) == "headlab"
    with pytest.raises(UserError, match=r"no place for model.blocks.1.attn.temperature"):
        load(tmp_path)  # by code without that edit


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gqa-window1", {}),
        ("gqa", {"block": "gpt2", "head_dim": 4}),
        ("gqa-kv2+gqa-kv4", {"groups": ((1, 1), (1, 1))}),
    ],
)
def test_what_transformers_would_misread_goes_as_headlabs_own(tmp_path, kind, changes):
    assert export_huggingface(random_model(kind, **changes), BYTES, tmp_path) == "headlab"


def test_mixed_windows_in_qwen_are_marked_so_that_vllm_cannot_ignore_them(tmp_path):
    export_huggingface(random_model("gqa-window5-full_every2-qk_norm", layers=28), BYTES, tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)  # whose default max_window_layers is 28
    assert config.max_window_layers != config.num_hidden_layers


def test_a_tokenizer_that_llama_cpp_would_misread_is_refused(tmp_path):
    with pytest.raises(UserError, match="Punctuation"):
        export_gguf(random_model(vocab_size=512), make_tokenizer("punctuation"), tmp_path / "m")
    assert list(tmp_path.iterdir()) == []


def test_gguf_names_its_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install"):
        export_gguf(random_model(), BYTES, tmp_path / "m.gguf")


@BOTH
@pytest.mark.parametrize("kind", ["gqa", "mla"])
def test_exporting_leaves_the_model_alone_and_overwrites_nothing(tmp_path, export, kind):
    model = random_model(kind)
    export(model, BYTES, tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), random_model(kind).state_dict(), atol=0, rtol=0)
    with pytest.raises(UserError, match="already exists"):
        export(model, BYTES, tmp_path / "out")


@BOTH
def test_a_write_that_fails_halfway_leaves_nothing(tmp_path, export):
    model = random_model(mlp_width=20_000)  # 15 MB
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            export(model, BYTES, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_half_precision(tmp_path, name, dtype):
    model = random_model()
    export_huggingface(model, BYTES, tmp_path / "hf", name)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert theirs.dtype == dtype
    export_gguf(model, BYTES, tmp_path / "m.gguf", name)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    head, norm = stored["output.weight"], stored["output_norm.weight"]
    assert (head.n_bytes, norm.n_bytes) == (2 * head.n_elements, 4 * norm.n_elements)
    model = model.to(dtype).float()
    assert gguf.dequantize(head.data, head.tensor_type).tolist() == model.head_weight.tolist()
    assert_same_logits(model, theirs.float(), random_ids(2, 32))


@BOTH
def test_a_weight_that_overflows_the_dtype_is_refused(tmp_path, export):
    model = random_model()
    model.head_weight.data[3, 3] = 7e4
    with pytest.raises(UserError, match="overflows fp16"):
        export(model, BYTES, tmp_path / "out", "fp16")
    assert list(tmp_path.iterdir()) == []
