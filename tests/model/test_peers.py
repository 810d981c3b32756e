"""Sinks, NoPE and MLA beside transformers' attention, with the same random weights."""

import pytest
import torch
import transformers

from tests.helpers import random_ids, random_model

SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SIZES |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "attention_bias": False}
LATENT = {"q_lora_rank": None, "kv_lora_rank": 12, "qk_rope_head_dim": 4, "head_dim": 4}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 8}
PEERS = {
    "gqa-window5-sink+gqa-sink": ("gpt_oss", {"sliding_window": 5, "num_local_experts": 4}),
    "3xgqa+gqa-nope": ("smollm3", {"no_rope_layer_interval": 4}),
    "mla": ("deepseek_v3", LATENT | {"rope_interleave": False, "first_k_dense_replace": 4}),
}


def by_head(*matrices):
    """Each head's rows of the first, then its rows of the second."""
    return torch.cat([matrix.unflatten(0, (8, -1)) for matrix in matrices], 1).flatten(0, 1)


def peers_weights(layer):
    parts = layer.qkv.weight.split(list(layer.qkv.parts.values()))
    if layer.kind == "grouped":
        found = {f"{name}_proj.weight": part for name, part in zip("qkv", parts, strict=True)}
        return found | ({} if layer.sinks is None else {"sinks": layer.sinks})
    q, q_rope, k_rope, latent = parts
    return {
        "q_proj.weight": by_head(q, q_rope),
        "kv_a_proj_with_mqa.weight": torch.cat([latent, k_rope]),
        "kv_a_layernorm.weight": layer.latent_norm.weight,
        "kv_b_proj.weight": by_head(*layer.expand.weight.chunk(2)),
    }


@pytest.mark.parametrize("layout", PEERS)
@torch.no_grad()
def test_each_layers_attention_equals_transformers(layout):
    family, settings = PEERS[layout]
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    peer = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    model, ids, expected = random_model(layout, layers=4), random_ids(2, 24), []

    def record(_, __, arguments, output):
        expected.append((arguments["hidden_states"], output[0]))

    for ours, block in zip(model.attentions, peer.layers, strict=True):
        block.self_attn.load_state_dict(peers_weights(ours) | {"o_proj.weight": ours.out.weight})
        block.self_attn.register_forward_hook(record, with_kwargs=True)
    peer(ids)

    # Their MLPs differ from ours, so each layer is given the input that the peer's had.
    actual, tokens = [], slice(None)
    for layer, (x, _) in zip(model.attentions, expected, strict=True):
        layer.register_forward_pre_hook(lambda _, given, x=x: (x[:, tokens], *given[1:]))
        layer.register_forward_hook(lambda _, __, y: actual.append(y))
    cache = model.new_cache(2)
    for tokens in slice(None), slice(0, 9), slice(9, 10), slice(10, 23), slice(23, 24):
        actual.clear()
        model(ids[:, tokens], None if tokens == slice(None) else cache)
        torch.testing.assert_close(actual, [y[:, tokens] for _, y in expected], atol=1e-4, rtol=0)
