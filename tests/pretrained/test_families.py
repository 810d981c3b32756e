"""Each family's layouts beside transformers, both ways, beyond the window and the chunk."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

import sample
from headlab.checkpoint import load
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import LayerSpec, Layout, ModelConfig, RopeScaling
from headlab.pretrained.configs import import_config, language_model
from headlab.pretrained.families import FAMILIES
from headlab.tools.export.gguf import export_gguf
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import random_ids, run_main
from tests.training.support import summary, train, write_text

from .support import (
    AWKWARD,
    assert_only_headlab_holds,
    assert_same_logits,
    byte_level,
    edit_json,
    greedy,
    layout_model,
    make_tokenizer,
    save_theirs,
    their_model,
)

BYTES, IDS = Tokenizer.for_bytes(), random_ids(2, 80)
FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LONG = {"num_hidden_layers": 4, "max_position_embeddings": 96}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 80}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
NOPE = LayerSpec("grouped", {"nope": True})
GATED = {"qk_norm": True, "gate": True}
HYBRID = GATED | {"full_every": 2}
DELTA = "delta-key_heads2-key_dim8-value_dim12"


@torch.no_grad()
def assert_same_cached(model, theirs):
    cache = model.new_cache(2, 80)
    steps = [model(piece, cache) for piece in IDS.split([70, 1, 1, 7, 1], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), theirs(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}, "gqa"),
        ("mistral", {"sliding_window": 5}, "gqa-window5"),
        (
            "ministral",
            {"sliding_window": 5, "layer_types": [WINDOW, FULL] * 2},
            "gqa-window5-full_every2",
        ),
        (
            "ministral",
            {"sliding_window": 5, "layer_types": [FULL, *[WINDOW] * 3]},
            "gqa+3xgqa-window5",
        ),
        ("ministral", {"sliding_window": 96}, "gqa"),
        (
            "qwen2",
            {"sliding_window": 5, "max_window_layers": 0, "tie_word_embeddings": True},
            "gqa",
        ),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 2}, "2xgqa+2xgqa-window5"),
        ("smollm3", {}, "3xgqa+gqa-nope"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0]}, "gqa-nope+2xgqa"),
        ("smollm3", QWEN_WINDOW | {"no_rope_layer_interval": 2}, "gqa+gqa-window5-nope"),
        ("qwen3", {"rms_norm_eps": 1e-2}, "gqa-qk_norm"),
        ("qwen3", QWEN_WINDOW | {"max_window_layers": 0}, "gqa-window5-qk_norm"),
        ("qwen3_5_text", {}, f"{DELTA}-qk_norm-gate-full_every4"),
        (
            "qwen3_5_text",
            {"layer_types": [FULL, LINEAR] * 2, "linear_conv_kernel_dim": 2},
            f"gqa-qk_norm-gate+{DELTA}-conv_width2",
        ),
        (
            "qwen3_5_text",
            {"layer_types": [FULL] * 4, "partial_rotary_factor": 0.5},
            "gqa-qk_norm-gate",
        ),
    ],
)
def test_an_import_has_their_logits_and_goes_back(tmp_path, family, settings, layout):
    theirs = their_model(family, **LONG | settings)
    model, tokenizer = load(save_theirs(theirs, tmp_path / "in"))
    assert model.config.layout == Layout.parse(layout, 48, 6, 2, model.config.head_dim)
    assert_same_logits(model, theirs, IDS)
    assert_same_cached(model, theirs)
    export_huggingface(model, tokenizer, tmp_path / "out")
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=2e-7, rtol=0)
    assert_same_logits(model, back, IDS)
    assert load(tmp_path / "out")[0].config == model.config


@pytest.mark.parametrize(
    ("family", "settings", "older"),
    [
        (
            "llama",
            {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}},
            {"rope_scaling": LLAMA3, "rope_theta": 500},
        ),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}, {}),
        ("qwen3_5_text", {"full_attention_interval": 2}, {"full_attention_interval": 2}),
        (
            "ministral",
            {"sliding_window": 5, "layer_types": [FULL, WINDOW] * 2},
            {"model_type": "mistral", "layer_types": [FULL, WINDOW] * 2},
        ),
    ],
)
def test_a_config_in_its_published_spelling(tmp_path, family, settings, older):
    theirs = their_model(family, **LONG | settings)
    newer = ["rope_parameters", "layer_types", "partial_rotary_factor"]
    edit_json(save_theirs(theirs, tmp_path) / "config.json", newer, **older)
    assert_same_logits(load(tmp_path)[0], theirs, IDS)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek_v3"}))
def test_a_key_left_out_takes_the_default_of_transformers(family):
    completed = AutoConfig.for_model(family).to_dict()
    config = import_config(language_model({"model_type": family}))
    assert config == import_config(language_model(completed))
    assert config.vocab_size == completed["vocab_size"]


def test_a_window_that_covers_the_context_leaves_a_plain_model(tmp_path):
    config = load(save_theirs(their_model("mistral", sliding_window=32), tmp_path))[0].config
    assert config == ModelConfig(257, 32, 2, 48, 40, heads=6, kv_heads=2, norm_eps=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_model_inside_a_multimodal_qwen3_5(tmp_path, tied):
    text = their_model("qwen3_5_text", **LONG, tie_word_embeddings=tied)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 48, "num_position_embeddings": 4, "patch_size": 2}
    settings = text.config.to_dict()
    settings["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    config = AutoConfig.for_model(
        "qwen3_5", text_config=settings, vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    path = save_theirs(whole, tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"mtp.fc.weight": torch.ones(48, 96)}, path)
    assert_same_logits(load(tmp_path)[0], whole, IDS)


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen35"])
def test_their_kinds_of_tokenizer_load(tmp_path, kind):
    inner = byte_level(kind)
    inner.add_special_tokens(["<|start|>"])
    inner.add_tokens(["<think>"])
    steps = [processors.ByteLevel(trim_offsets=False)]
    if kind == "llama3":
        steps += [processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", 500)])]
    inner.post_processor = processors.Sequence(steps)
    save_theirs(their_model("llama", vocab_size=512, eos_token_id=0), tmp_path)
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    tokenizer, text = load(tmp_path)[1], AWKWARD + "<think>cafe\u0301"
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    assert start + tokenizer.encode(text) == inner.encode(text).ids
    assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD


def test_a_step_that_gpt2s_class_would_drop_is_kept(tmp_path):
    inner, text = byte_level("digits"), "x:\n        1. a" + AWKWARD
    folder = save_theirs(their_model("llama", vocab_size=512, eos_token_id=0), tmp_path / "in")
    inner.save(str(folder / "tokenizer.json"))
    names = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>")
    settings = names | {"tokenizer_class": "GPT2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model, tokenizer = load(folder)
    export_huggingface(model, tokenizer, tmp_path / "out")
    assert tokenizer.encode(text) == inner.encode(text).ids
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == inner.encode(text).ids


def test_a_very_long_context_is_not_allocated(tmp_path):
    save_theirs(their_model("qwen3_5_text", **LONG | {"max_position_embeddings": 2**24}), tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        greedy(*load(tmp_path), [1, 2, 3], 2)
    assert max(event.cpu_memory_usage for event in profile.events()) < 2**22


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("qwen3_5_text", {}, r"delta(?!.*pattern)"),
        ("qwen2", QWEN_WINDOW | {"max_window_layers": 2}, r"2xgqa.*\+2xgqa.*window5"),
    ],
)
@pytest.mark.slow
def test_an_import_trains_and_samples(tmp_path, monkeypatch, capsys, family, settings, name):
    folder = save_theirs(their_model(family, **LONG | settings), tmp_path / "in")
    files = [
        f"data.path={write_text(tmp_path / 'words.txt', words=600)}",
        f"out={tmp_path / 'run'}",
    ]
    train(f"init={folder}", "train.steps=1", "train.batch_size=2", *files)
    assert re.match(name, summary(tmp_path / "run")["head_config"])
    (before, _), (after, _) = load(folder), load(tmp_path / "run")
    assert after.config == before.config
    assert not torch.equal(after.attentions[0].qkv.weight, before.attentions[0].qkv.weight)
    asked = ["--ckpt", tmp_path / "run", "--prompt", "Hi", "--max-new-tokens", 8, "--ignore-eot"]
    printed = run_main(sample, monkeypatch, capsys, *asked, "--temperature", 0)
    assert BYTES.decode([*b"Hi", *greedy(after, BYTES, [*b"Hi"], 8)]) in printed


@pytest.mark.parametrize(
    ("family", "kind", "options", "changes"),
    [
        ("mistral", "grouped", {"window": 5}, {}),
        ("mistral", "grouped", {"window": 2}, {}),
        ("smollm3", "grouped", {"nope": True}, {"heads": 6}),
        ("smollm3", "grouped", {}, {"pattern": (LayerSpec("grouped", {"window": 5}), NOPE)}),
        ("mistral", "grouped", {}, {"heads": 6, "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 128)}),
        ("ministral", "grouped", {"window": 5, "full_every": 3}, {"heads": 6}),
        ("qwen3", "grouped", {"window": 5, "full_every": 2, "qk_norm": True}, {"heads": 6}),
        ("qwen3_5_text", "grouped", GATED, {"head_dim": 22, "rope_features": 6, "heads": 6}),
        ("qwen3_5_text", "delta", HYBRID, {"tie_embeddings": True}),
        ("qwen3_5_text", "delta", HYBRID | {"conv_width": 1}, {}),
        ("qwen3_5_text", "delta", {}, {}),
    ],
)
def test_a_layout_trained_here_runs_in_transformers(tmp_path, family, kind, options, changes):
    tokenizer = make_tokenizer("bpe")
    model = layout_model(kind, options, vocab_size=tokenizer.vocab_size, **changes)
    export_huggingface(model, tokenizer, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert theirs.config.model_type == family and not any(report.values())
    assert_same_logits(model, theirs, IDS)
    generated = theirs.generate(IDS[:1, :9], max_new_tokens=8, eos_token_id=None)
    assert generated[0, 9:].tolist() == greedy(model, tokenizer, IDS[0, :9].tolist(), 8)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(AWKWARD) == tokenizer.encode(AWKWARD)
    back = load(tmp_path)[0]
    assert back.config == model.config
    torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=2e-7, rtol=0)


def windows(*sizes):
    return {"pattern": tuple(LayerSpec("grouped", {"window": size}) for size in sizes)}


@pytest.mark.parametrize(
    ("kind", "options", "changes", "reason"),
    [
        ("grouped", {"share": 2}, {}, "attn.share cannot be exported"),
        ("grouped", {"sink": True}, {}, "attn.sink cannot be exported"),
        ("grouped", {"conv": 4}, {}, "attn.conv cannot be exported"),
        ("grouped", {"nope": True, "qk_norm": True}, {}, "nope and qk_norm"),
        ("delta", HYBRID | {"negative": True}, {}, "attn.negative cannot be exported"),
        *(
            ("latent", {name: True}, {}, f"attn.{name} cannot")
            for name in ("gate", "nope", "qk_norm")
        ),
        ("latent", {"window": 5}, {}, "attn.window cannot be exported"),
        ("grouped", {"gate": True}, {}, "with gate. Its qwen3.* also needs .*qk_norm"),
        ("grouped", GATED | {"window": 5}, {}, "gate and qk_norm and window"),
        ("delta", {"full_every": 2}, {}, "with delta. .* also needs gate and qk_norm"),
        (
            "grouped",
            {"window": 5},
            {"block": "gpt2", "head_dim": 4, "kv_heads": 8},
            "gpt2 and window",
        ),
        ("grouped", {}, {"rope_features": 4}, "rope_features"),
        ("grouped", {}, windows(4, 8), "differ in the size of the window"),
    ],
)
def test_a_layout_that_neither_tool_computes(tmp_path, kind, options, changes, reason):
    assert_only_headlab_holds(layout_model(kind, options, **changes), tmp_path, reason)


@pytest.mark.parametrize(
    ("kind", "options", "changes", "reason"),
    [
        ("delta", HYBRID | {"value_dim": 4}, {}, "key_dim = value_dim"),
        ("delta", {}, {}, "full layers at a regular interval"),
        ("grouped", {"window": 5}, {}, "also needs full_every"),
        ("grouped", GATED, {}, "also needs delta"),
        ("grouped", {"nope": True}, {}, "with nope"),
        ("delta", {}, {"pattern": (LayerSpec("grouped", GATED), LayerSpec("delta"))}, "regular"),
        ("grouped", {"window": 5}, {"qkv_bias": True}, "qkv_bias and window"),
    ],
)
def test_a_layout_that_only_llama_cpp_lacks(tmp_path, kind, options, changes, reason):
    with pytest.raises(UserError, match=reason):
        export_gguf(layout_model(kind, options, **changes), BYTES, tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == []
