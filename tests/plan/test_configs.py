"""transformers is the oracle: its models' parameters, and the caches that they really fill."""

import pytest
import torch

from headlab.plan.configs import from_config
from headlab.plan.families import FAMILIES

pytestmark = pytest.mark.slow  # it imports some twenty of transformers' families

SMALL = {"num_hidden_layers": 6, "hidden_size": 48, "num_attention_heads": 6, "vocab_size": 99}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GQA = {"num_key_value_heads": 2, "intermediate_size": 40}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
MLA = {"kv_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
MLA |= MOE | {"num_key_value_heads": 6, "intermediate_size": 40, "n_routed_experts": 4}
MLA |= {"first_k_dense_replace": 2, "n_group": 1, "topk_group": 1}
CASES = [
    ("gpt2", {}),
    ("gpt2", {"n_inner": 20}),
    ("gpt_neox", {"intermediate_size": 40}),
    ("falcon", {}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 6}),
    ("llama", GQA),
    ("llama", GQA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("mistral", GQA | {"sliding_window": 5, "head_dim": 12}),
    ("mixtral", GQA | {"num_local_experts": 4}),
    ("phi3", GQA),
    ("smollm3", GQA),
    ("gemma", GQA | {"head_dim": 12}),
    ("gemma2", GQA | {"head_dim": 12, "sliding_window": 5}),
    ("gemma3_text", GQA | {"head_dim": 12, "sliding_window": 5}),
    ("qwen2", GQA | {"sliding_window": 5}),
    ("qwen2", GQA | {"sliding_window": 5, "use_sliding_window": True, "max_window_layers": 4}),
    ("qwen3", GQA | {"head_dim": 12}),
    ("qwen2_moe", GQA | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 12}),
    ("qwen3_moe", GQA | MOE | {"num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    ("deepseek_v2", MLA | {"q_lora_rank": None, "n_shared_experts": 2}),
    ("deepseek_v3", MLA | {"q_lora_rank": 14}),
    ("cohere2", GQA | {"sliding_window": 5}),
    ("gpt_bigcode", {}),
    ("jamba", GQA | {"attn_layer_period": 3, "attn_layer_offset": 1, "use_mamba_kernels": False}),
]


def build(family, changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SMALL | changes)
    return config.to_dict(), AutoModelForCausalLM.from_config(config).eval()


def test_every_counted_family_has_a_case():
    assert set(FAMILIES) <= {family for family, _ in CASES}


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_parameters_and_cache_are_those_of_the_real_model(family, changes):
    written, model = build(family, changes)
    with torch.no_grad():
        cache = model(torch.arange(12)[None], use_cache=True).past_key_values
    held = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None:
            # Between steps a window holds one token less than it attends to.
            tokens = layer.keys.size(2) + layer.is_sliding
            held += tokens * (layer.keys[:, :, 0].numel() + layer.values[:, :, 0].numel())
    older = {key: value for key, value in written.items() if key != "layer_types"}
    for config in (written, older):
        shape = from_config(config, family)
        assert shape.cache_elements(12) == held
        assert shape.params == (model.num_parameters() if family in FAMILIES else None)


def test_falcon_40b_shares_its_kv_heads_whatever_multi_query_says():
    # Not against the cache: transformers copies these KV heads out before it stores them.
    written, model = build("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2})
    shape = from_config(written, "falcon")
    assert (shape.params, shape.layers[0].kv_heads) == (model.num_parameters(), 2)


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
