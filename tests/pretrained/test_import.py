import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from headlab.checkpoint import load
from headlab.errors import UserError
from headlab.pretrained.source import read_json
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import random_ids

from .support import assert_same_logits, edit_json, make_tokenizer, save_theirs, their_model

IDS = random_ids(2, 32)
ROPE = {"rope_type": "default", "rope_theta": 1e6}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DENSE = {"num_hidden_layers": 2, "q_lora_rank": None}


@pytest.fixture
def folder(tmp_path):
    return save_theirs(their_model("llama"), tmp_path)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_attention_heads": 6, "num_key_value_heads": 2}),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 2}),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1}),
        ("llama", {"num_key_value_heads": 6, "head_dim": 16, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": ROPE, "rms_norm_eps": 1e-2}),
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 32}),
        ("gpt2", {}),
        ("gpt2", {"n_inner": 40, "tie_word_embeddings": False, "layer_norm_epsilon": 1e-2}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh"}),
        ("gpt2", {"activation_function": "gelu_fast"}),
        ("deepseek_v3", {"rope_interleave": True}),
        ("deepseek_v3", {"rope_interleave": False, "rms_norm_eps": 1e-2}),
    ],
)
def test_logits_match_transformers(tmp_path, family, settings):
    theirs = their_model(family, **settings)
    model, tokenizer = load(save_theirs(theirs, tmp_path))
    assert_same_logits(model, theirs, IDS)
    assert not model.training
    assert (tokenizer.encode("hi"), tokenizer.eot_id) == ([104, 105], 256)


def test_rope_base_and_epsilon_survive_a_round_trip(tmp_path):
    theirs = their_model("llama", rope_parameters=ROPE, rms_norm_eps=1e-2)
    export_huggingface(*load(save_theirs(theirs, tmp_path / "in")), tmp_path / "out")
    back = type(theirs).from_pretrained(tmp_path / "out")
    assert (back.config.rope_parameters, back.config.rms_norm_eps) == (ROPE, 1e-2)
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_config_as_transformers_4_wrote_it(tmp_path):
    theirs = their_model("llama", rope_parameters=ROPE, num_key_value_heads=6)
    newer = ["rope_parameters", "head_dim", "num_key_value_heads", "mlp_bias", "attention_bias"]
    path = save_theirs(theirs, tmp_path) / "config.json"
    edit_json(path, newer, rope_theta=1_000_000, rope_scaling=None)
    assert_same_logits(load(tmp_path)[0], theirs, IDS)


def test_gpt2_with_llamas_name_for_its_head_count(tmp_path):
    theirs = their_model("gpt2")
    edit_json(save_theirs(theirs, tmp_path) / "config.json", ["n_head"], num_attention_heads=6)
    assert_same_logits(load(tmp_path)[0], type(theirs).from_pretrained(tmp_path), IDS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shards(tmp_path, dtype):
    theirs = their_model("llama")
    save_theirs(theirs.to(dtype), tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    model, _ = load(tmp_path)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert_same_logits(model, type(theirs).from_pretrained(tmp_path, dtype=torch.float32), IDS)
    shards[1].unlink()
    with pytest.raises(UserError, match=f"has no {shards[1].name}"):
        load(tmp_path)


def test_a_bare_gpt2_with_its_saved_masks(tmp_path):
    theirs = their_model("gpt2")
    save_theirs(theirs.transformer, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)})
    assert_same_logits(load(tmp_path)[0], theirs, IDS)


@pytest.mark.parametrize("keep", [torch.clone, None])
def test_tied_embeddings_saved_twice_or_as_the_head(tmp_path, keep):
    theirs = their_model("llama", tie_word_embeddings=True)

    def change(tensors):
        embedding = tensors.pop("model.embed_tokens.weight")
        copy = {"model.embed_tokens.weight": keep(embedding)} if keep else {}
        return tensors | copy | {"lm_head.weight": embedding}

    edit_tensors(save_theirs(theirs, tmp_path), change)
    assert_same_logits(load(tmp_path)[0], theirs, IDS)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "RoPE scaling"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "llama3"),
        ("llama", {"rope_parameters": {"full_attention": ROPE}}, "rope_parameters"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial RoPE"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "custom model code"),
        ("llama", {"num_key_value_heads": 5}, "does not divide"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads must be"),
        ("llama", {"hidden_size": "48"}, "'hidden_size' expected int"),
        ("llama", {"rms_norm_eps": None}, "'rms_norm_eps' expected float"),
        ("llama", {"tie_word_embeddings": "false"}, "'tie_word_embeddings' expected bool"),
        ("llama", {"sliding_window": 16}, "sliding window in this family"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": "2"}, "max_window_layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "linear_attention"),
        ("ministral", {"layer_types": ["full_attention"]}, r"\(32\) must .*layer_types"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "sliding_attention"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "must divide"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 10**6}, "conv_width must be"),
        ("qwen3_5_text", {"partial_rotary_factor": "half"}, "settings of .*'half'"),
        ("qwen3_5_text", {"partial_rotary_factor": 2}, "rope_features must be at most 256"),
        ("qwen3_5", {}, "text_config"),
        ("qwen3_5", {"text_config": {}, "quantization_config": {"bits": 4}}, "quantised"),
        ("deepseek_v3", DENSE | {"rope_scaling": LLAMA3}, "RoPE scaling"),
        ("llama", {"is_causal": False}, "not causal .is_causal is false"),
        ("gpt2", {"is_causal": False}, "not causal"),
        ("llama", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"rope_theta": 10**400}, "settings of .*too large"),
        ("llama", {"num_hidden_layers": 10**9}, "layers must be from 1 to 4,096"),
        (
            "llama",
            {"num_attention_heads": 10**12 + 39, "head_dim": 2},
            "heads must be from 1 to 4,096",
        ),
        ("gpt2", {"n_positions": 10**30}, "context must be at most"),
        ("llama", {"hidden_size": 2**17, "intermediate_size": 2**21}, r"would take [\d.]+ TiB"),
        ("smollm3", {"no_rope_layers": [1], "layer_types": ["full_attention"] * 36}, "settings of"),
        ("qwen3_moe", {}, "qwen3_moe"),
        (None, {}, "model_type"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scaled by depth"),
        ("gpt2", {"scale_attn_weights": False}, "unscaled"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("deepseek_v3", {}, "mixture-of-experts"),
        ("deepseek_v3", {"num_hidden_layers": 2}, "q_lora_rank"),
        ("deepseek_v3", {"num_hidden_layers": 2, "q_lora_rank": None, "v_head_dim": 8}, "v_head"),
    ],
)
def test_an_unsupported_config_is_refused_before_any_weights(tmp_path, family, change, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | change))
    with pytest.raises(UserError, match=named):
        load(tmp_path)


NORM, BIAS = "model.norm.weight", "model.layers.0.self_attn.q_proj.bias"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda tensors: tensors | {BIAS: torch.ones(48)}, f"no place for {BIAS}"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != NORM}, f"lacks {NORM}"),
        (lambda tensors: tensors | {NORM: torch.ones(1)}, f"{NORM} has shape [1], not [48]"),
        (lambda tensors: tensors | {NORM: tensors[NORM].to(torch.int8)}, "quantised"),
        (lambda tensors: tensors | {"norm.weight": torch.ones(48)}, f"{NORM} twice"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(folder, change, named):
    edit_tensors(folder, change)
    with pytest.raises(UserError, match=re.escape(named)):
        load(folder)


def test_a_head_is_not_dropped_because_the_config_ties_it(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(UserError, match="differs"):
        load(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file_is_named(folder, name, share):
    contents = (folder / name).read_bytes()
    (folder / name).write_bytes(contents[: int(share * len(contents))])
    with pytest.raises(UserError, match=name):
        load(folder)


@pytest.mark.parametrize(
    ("name", "instead"),
    [("model.safetensors", "pytorch_model.bin"), ("tokenizer.json", "vocab.json")],
)
def test_an_older_format_is_refused_with_the_way_to_convert_it(folder, name, instead):
    (folder / name).rename(folder / instead)
    with pytest.raises(UserError, match=f"no {name}.*save_pretrained"):
        load(folder)


def test_another_models_tokenizer_is_refused(folder):
    (folder / "tokenizer.json").write_text(make_tokenizer("bpe").to_huggingface(), "utf-8")
    edit_json(folder / "config.json", eos_token_id=499)
    with pytest.raises(UserError, match=r"500 tokens.*vocab_size 257"):
        load(folder)


def test_finding_the_end_of_text_token(folder):
    edit_json(folder / "config.json", eos_token_id=None)
    assert load(folder)[1].end_ids == (256,)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[256, 3])
    assert load(folder)[1].eot_id == 256
    edit_json(folder / "config.json", eos_token_id=2)  # Llama's default, an ordinary token here
    with pytest.raises(UserError, match="no end-of-text token"):
        load(folder)
    settings = {"eos_token": {"__type": "AddedToken", "content": "<|endoftext|>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load(folder)[1].end_ids == (256,)


def test_an_adapter_is_to_be_merged_first(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(UserError, match="Merge the adapter first"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: "[" * 100_000, "recursion depth"),
        (lambda: "{}" + " " * 2**24, "limit of 16 MiB"),
        (lambda: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_config_is_read_within_limits(tmp_path, make, named):
    path = tmp_path / "config.json"
    path.write_text('{"a": 1}', "utf-8-sig")
    assert read_json(path) == {"a": 1}
    path.write_text(make())
    with pytest.raises(UserError, match=named):
        load(tmp_path)
