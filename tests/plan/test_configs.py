"""transformers is the oracle: its models' parameters, and the caches that they really fill."""

import copy

import pytest
import torch

from headlab.tools.plan.configs import from_config
from headlab.tools.plan.families import FAMILIES
from headlab.tools.plan.fields import NESTED_DEFAULTS
from headlab.tools.plan.verification import GPT2, SIZES, VERIFIED

pytestmark = pytest.mark.slow  # it imports some twenty of transformers' families

SMALL = {"num_hidden_layers": 6, "hidden_size": 48, "num_attention_heads": 6, "vocab_size": 99}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GQA = {"num_key_value_heads": 2, "intermediate_size": 40}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
MLA = {"kv_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MLA |= MOE | {"num_key_value_heads": 6, "intermediate_size": 40, "n_routed_experts": 4}
MLA |= {"first_k_dense_replace": 2, "n_group": 1, "topk_group": 1}
SIZED = GQA | {"head_dim": 12}
WINDOW = SIZED | {"sliding_window": 5}
LISTED = WINDOW | {"layer_types": ["full_attention"] + ["sliding_attention"] * 5}
QWEN = WINDOW | {"use_sliding_window": True, "max_window_layers": 4}
QWEN_MOE = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 12}
HYBRID = GQA | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10, "linear_conv_kernel_dim": 3}
VISION = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
VISION |= {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
CASES = {
    "gpt2": [{}, {"n_inner": 20}],
    "gpt_neox": [{"intermediate_size": 40}],
    "gpt_bigcode": [{}, {"multi_query": False}],
    "falcon": [{}, {"multi_query": False, "parallel_attn": False, "bias": True}],
    "llama": [GQA, SIZED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}],
    "mistral": [WINDOW],
    "ministral": [WINDOW, LISTED],
    "mixtral": [WINDOW | {"num_local_experts": 4}],
    "phi3": [GQA, WINDOW],
    "olmo2": [SIZED],
    "smollm3": [SIZED],
    "gemma": [SIZED],
    "gemma2": [WINDOW, LISTED],
    "gemma3_text": [WINDOW, LISTED, WINDOW | {"sliding_window_pattern": 3}],
    "cohere2": [GQA | {"sliding_window": 5}, LISTED, WINDOW | {"sliding_window_pattern": 3}],
    "gpt_oss": [WINDOW | {"num_local_experts": 4}, LISTED | {"num_local_experts": 4}],
    "qwen2": [WINDOW, QWEN, QWEN | LISTED],
    "qwen3": [SIZED, QWEN, QWEN | LISTED],
    "qwen2_moe": [GQA | QWEN_MOE, QWEN | QWEN_MOE, QWEN | LISTED | QWEN_MOE],
    "qwen3_moe": [
        GQA | MOE | {"num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        QWEN | MOE | {"num_experts": 4},
    ],
    "qwen3_5_text": [
        HYBRID | {"full_attention_interval": 3},
        HYBRID | {"layer_types": ["full_attention"] + ["linear_attention"] * 5},
    ],
    "qwen3_5": [
        {
            "text_config": SMALL | HYBRID | {"model_type": "qwen3_5_text"},
            "vision_config": {"depth": 1, "hidden_size": 8, "num_heads": 2, "intermediate_size": 8},
        }
    ],
    "deepseek_v2": [MLA | {"q_lora_rank": None, "n_shared_experts": 2}],
    "deepseek_v3": [MLA | {"q_lora_rank": 14}],
    "llava": [{"text_config": SMALL | GQA | {"model_type": "llama"}, "vision_config": VISION}],
    "gemma3": [
        {"text_config": SMALL | WINDOW | {"model_type": "gemma3_text"}, "vision_config": VISION}
        | {"mm_tokens_per_image": 4}
    ],
}


def configure(family, changes):
    from transformers import AutoConfig

    settings = changes if "text_config" in changes else SMALL | changes
    return AutoConfig.for_model(family, **copy.deepcopy(settings))


def build(family, changes):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    config = configure(family, changes)
    auto = AutoModelForImageTextToText if "text_config" in changes else AutoModelForCausalLM
    return config.to_dict(), auto.from_config(config).eval()


def allocated(model, context):
    """The elements of the cache after that many tokens."""
    with torch.no_grad():
        cache = model(torch.arange(context)[None], use_cache=True).past_key_values
    held = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            # Between steps a window holds one token less than it attends to.
            tokens = layer.keys.size(2) + layer.is_sliding
            held += tokens * (layer.keys[:, :, 0].numel() + layer.values[:, :, 0].numel())
        elif model.config.model_type.startswith("qwen3_5"):
            # Its convolution keeps one token more than the next step needs. The matrix is fp32.
            held += layer.conv_states[0][..., 1:].numel() + 4 * layer.recurrent_states[0].numel()
    return held


def test_every_counted_family_is_verified():
    assert set(FAMILIES) <= set(VERIFIED) == set(CASES)


@pytest.mark.parametrize("family", VERIFIED)
def test_parameters_and_cache_are_those_of_the_real_model(family):
    keys = set()
    for changes in CASES[family]:
        written, model = build(family, changes)
        files = [written]
        if "layer_types" not in changes:  # older files give the rule, and not the list
            files.append({k: v for k, v in written.items() if k != "layer_types"} | changes)
        for config in files:
            shape = from_config(config, family)
            assert (shape.cache_bytes(12, 1), shape.unverified) == (allocated(model, 12), None)
            if "text_config" not in changes:
                assert shape.params == (model.num_parameters() if family in FAMILIES else None)
            keys |= {key for key, value in config.items() if value}
    assert VERIFIED[family] <= keys


@pytest.mark.parametrize("family", VERIFIED)
def test_a_key_left_out_takes_the_default_of_transformers(family):
    from transformers import AutoConfig

    wide = {"num_hidden_layers": 36, "hidden_size": 384, "num_attention_heads": 64}
    wide |= {"num_key_value_heads": 2, "head_dim": 12, "use_sliding_window": True}
    wide |= {"sliding_window": 5, "max_window_layers": 4, "sliding_window_pattern": 3}
    wide = MLA | wide | {"n_layer": 3, "n_head": 4, "n_embd": 32, "multi_query": False}
    wide |= {"full_attention_interval": 3}
    wide = {key: wide[key] for key in VERIFIED[family] - {"layer_types"}}
    for key in wide.keys() - SIZES - GPT2:
        given = {other: value for other, value in wide.items() if other != key}
        completed = from_config(AutoConfig.for_model(family, **given).to_dict(), family)
        shape = from_config(given | {"model_type": family}, family)
        assert shape.cache_bytes(10**5, 1) == completed.cache_bytes(10**5, 1), key


@pytest.mark.parametrize("family", NESTED_DEFAULTS)
def test_a_language_model_that_gives_no_sizes_has_those_of_transformers(family):
    from transformers import AutoConfig

    bare = from_config({"text_config": {"model_type": family, "vocab_size": 32000}}, family)
    completed = from_config(AutoConfig.for_model(family).to_dict(), family)
    assert (bare.layers, bare.params) == (completed.layers, completed.params)


def test_a_hybrid_has_its_keys_and_values_right_but_is_not_verified_without_its_state():
    rule = {"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False}
    written, model = build("jamba", GQA | rule)
    shape = from_config(written, "jamba")
    assert shape.cache_bytes(12, 1) == allocated(model, 12) and shape.unverified


def test_falcon_40b_shares_its_kv_heads_whatever_multi_query_says():
    # Not against the cache: transformers copies these KV heads out before it stores them.
    written, model = build("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2})
    shape = from_config(written, "falcon")
    assert (shape.params, shape.layers[0].kv_heads) == (model.num_parameters(), 2)
    assert shape.unverified


def test_an_expert_that_a_token_skips_costs_it_nothing():
    few, many = (
        from_config(build("mixtral", GQA | {"num_local_experts": n})[0], "") for n in (2, 5)
    )
    routers = 6 * 3 * 48
    assert (
        few.non_attention.idle == 0
        and many.params - many.non_attention.idle == few.params + routers
    )
    assert many.flops_per_token(9) == few.flops_per_token(9) + 2 * routers
