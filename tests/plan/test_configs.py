"""transformers is the oracle: its models' parameters, and the caches that they really fill."""

import copy
import socket
from argparse import Namespace

import pytest
import torch

from headlab.errors import UserError
from headlab.tools.plan.configs import from_config
from headlab.tools.plan.planner import plan

pytestmark = pytest.mark.slow  # it imports some thirty of transformers' families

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
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
CASES = {
    "gpt2": [{}, {"n_inner": 20}],
    "gpt_neox": [{"intermediate_size": 40}],
    "gpt_bigcode": [{}, {"multi_query": False}],
    "falcon": [{}, {"multi_query": False, "parallel_attn": False, "bias": True}],
    "llama": [GQA, SIZED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}],
    "mistral": [WINDOW],
    "ministral": [WINDOW, LISTED],
    "mixtral": [WINDOW | {"num_local_experts": 4}],
    "phi3": [GQA | {"rope_parameters": LONGROPE}, WINDOW],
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
    "jamba": [GQA | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 4}],
    "lfm2": [GQA | {"full_attn_idxs": [2, 5]}],
    "mamba": [{}],
    "mpt": [{}],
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


def planned(config, context=12):
    return plan(from_config(config), Namespace(context=context, batch=1, dtype="bf16", memory=None))


def allocated(model, context):
    """The bytes of a 16-bit cache after that many tokens."""
    with torch.no_grad():
        output = model(torch.arange(context)[None], use_cache=True)
    cache = output.get("past_key_values", output.get("cache_params"))
    held = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            # Between steps a window holds one token less than it attends to.
            tokens = layer.keys.size(2) + layer.is_sliding
            held += tokens * (layer.keys[:, :, 0].numel() + layer.values[:, :, 0].numel())
        elif hasattr(layer, "conv_states"):
            # Its convolution keeps one token more than the next step needs. The matrix is fp32.
            held += layer.conv_states[0][..., 1:].numel()
            held += sum(2 * t.numel() for t in layer.recurrent_states.values() if t is not None)
    return 2 * held


@pytest.mark.parametrize("family", CASES)
def test_parameters_and_cache_are_those_of_the_real_model(family):
    for changes in CASES[family]:
        written, model = build(family, changes)
        files = [written]
        if "layer_types" in written.keys() - changes.keys():  # older files give only the rule
            files.append({k: v for k, v in written.items() if k != "layer_types"} | changes)
        for config in files:
            found = planned(config)
            assert (found["kv_bytes"], found["verified"]) == (allocated(model, 12), True)
            assert "text_config" in changes or found["params"] == model.num_parameters()


def test_layers_that_read_an_earlier_cache_add_none():
    sizes = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4, "global_head_dim": 24}
    types = {"layer_types": ["sliding_attention", "full_attention"] * 3}
    written, model = build(
        "gemma4_text", WINDOW | sizes | types | {"vocab_size_per_layer_input": 99}
    )
    found, last = planned(written), from_config(written).layers[-3:]
    assert (found["kv_bytes"], found["params"]) == (allocated(model, 12), model.num_parameters())
    assert [layer.borrowed for layer in last] == [0, 2 * 2 * 12, 2 * 2 * 24]


def test_a_language_model_that_transformers_has_only_without_its_head():
    text = SMALL | SIZED | {"model_type": "qwen3_vl_text", "tie_word_embeddings": False}
    found = planned({"model_type": "qwen3_vl", "text_config": text})
    _, same = build("qwen3", SIZED)
    assert (found["kv_bytes"], found["params"]) == (allocated(same, 12), same.num_parameters())


@pytest.mark.parametrize("family", ["rwkv", "minimax", "deepseek_v4", "bert", "t5", "vit"])
def test_what_keeps_no_cache_or_one_of_its_own_kind_gets_no_number(family):
    with pytest.raises(UserError):
        from_config(configure(family, {}).to_dict())


def test_measuring_a_family_that_looks_for_kernels_opens_no_connection(monkeypatch):
    asked = []

    def refuse(host, *arguments, **options):
        asked.append(host)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    config = SMALL | {"model_type": "gpt_neo", "attention_types": [[["global"], 6]]}
    assert from_config(config).cache_bytes(1, 1) == 6 * 2 * 48 and asked == []


def test_falcon_40b_shares_its_kv_heads_whatever_multi_query_says():
    # Not against the cache: transformers copies these KV heads out before it stores them.
    written, model = build("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2})
    found = planned(written)
    assert (found["params"], found["heads"]) == (model.num_parameters(), "6 × 8, 2 KV")


def test_an_expert_that_a_token_skips_costs_it_nothing():
    few, many = (planned(build("mixtral", GQA | {"num_local_experts": n})[0]) for n in (2, 5))
    routers = 6 * 3 * 48
    assert few["active_params"] == few["params"] == many["active_params"] - routers
    assert many["flops_per_token"] == few["flops_per_token"] + 2 * routers


def test_the_keys_of_a_sparse_attentions_indexer_are_those_that_it_caches():
    sparse = {"q_lora_rank": 14, "index_head_dim": 16, "index_n_heads": 2, "index_topk": 4}
    written, model = build("glm_moe_dsa", MLA | sparse | {"indexer_types": ["full", "shared"] * 3})
    with torch.no_grad():
        cache = model(torch.arange(12)[None], use_cache=True).past_key_values
    held = sum(keys.numel() for layer in cache.layers for keys in layer.compressed_states.values())
    assert planned(written)["indexer_bytes"] == 2 * held == 2 * 3 * 12 * 16
