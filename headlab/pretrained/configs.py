"""config.json to ModelConfig and back. What headlab would compute differently is refused."""

import json
from dataclasses import replace
from typing import Any

from headlab.errors import UserError
from headlab.model import ModelConfig, ModelError

# Our field: their key, and what transformers assumes when the file leaves it out.
Fields = dict[str, tuple[str, Any]]
LLAMA: Fields = {
    "vocab_size": ("vocab_size", 32000),
    "context": ("max_position_embeddings", 2048),
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "mlp_width": ("intermediate_size", 11008),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rope_base": ("rope_theta", 10_000.0),
    "norm_eps": ("rms_norm_eps", 1e-6),
}
FIELDS: dict[str, Fields] = {
    "llama": LLAMA,
    "mistral": {
        **LLAMA,
        "context": ("max_position_embeddings", 131072),
        "mlp_width": ("intermediate_size", 14336),
        "kv_heads": ("num_key_value_heads", 8),
    },
    "deepseek_v3": {
        **LLAMA,
        "vocab_size": ("vocab_size", 129280),
        "context": ("max_position_embeddings", 4096),
        "layers": ("num_hidden_layers", 61),
        "width": ("hidden_size", 7168),
        "mlp_width": ("intermediate_size", 18432),
        "heads": ("num_attention_heads", 128),
        "kv_heads": ("num_key_value_heads", 128),
        "head_dim": ("qk_nope_head_dim", 128),
        "latent_dim": ("kv_lora_rank", 512),
        "rope_dim": ("qk_rope_head_dim", 64),
    },
    "gpt2": {
        "vocab_size": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "mlp_width": ("n_inner", None),
        "heads": ("n_head", 12),
        "tie_embeddings": ("tie_word_embeddings", True),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
    },
}
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}

# Their key: what any other value would mean, then the values that headlab computes, default first.
Fixed = dict[str, tuple[str, list[Any]]]
GPT2_FIXED: Fixed = {
    "activation_function": ("this activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]),
    "scale_attn_weights": ("unscaled attention", [True]),
    "scale_attn_by_inverse_layer_idx": ("attention scaled by depth", [False]),
    "add_cross_attention": ("cross-attention", [False]),
}
LLAMA_FIXED: Fixed = {
    "hidden_act": ("this activation", ["silu", "swish"]),
    "attention_bias": ("biases in Llama's block", [False, None]),
    "mlp_bias": ("biases in Llama's block", [False, None]),
}


def unsupported(feature: str, key: str, value: object, cure: str = "") -> UserError:
    cure = cure or "Choose another model"
    return UserError(f"headlab does not support {feature} ({key} is {json.dumps(value)}). {cure}")


def import_config(theirs: dict[str, Any]) -> ModelConfig:
    family = theirs.get("model_type")
    if not isinstance(family, str) or family not in FIELDS:
        raise unsupported("this family", "model_type", family, f"It loads {', '.join(FIELDS)}")
    refuse_other_arithmetic(theirs, family)
    theirs = theirs | (gpt2_aliases(theirs) if family == "gpt2" else plain_rope(theirs))
    ours = {field: typed(theirs, *entry) for field, entry in FIELDS[family].items()}
    ours["kv_heads"] = ours.get("kv_heads") or ours["heads"]
    ours["head_dim"] = ours.get("head_dim") or ours["width"] // ours["heads"]
    ours["mlp_width"] = ours["mlp_width"] or 4 * ours["width"]
    window = typed(theirs, "sliding_window", 4096 if family == "mistral" else None)
    if window and window < ours["context"]:
        cure = f"In a local copy, lower {FIELDS[family]['context'][0]} to {window}"
        raise unsupported("a sliding window within the context", "sliding_window", window, cure)
    if family == "deepseek_v3":
        refuse_other_mla(theirs, ours)
        ours |= {"attention": "latent", "kv_heads": None}
    try:
        return ModelConfig(**ours, block="gpt2" if family == "gpt2" else "llama")
    except ModelError as error:
        raise UserError(f"its shape cannot work: {error}") from None


def typed(theirs: dict[str, Any], key: str, default: Any) -> Any:
    """A setting, checked against the type of its default."""
    value = theirs.get(key, default)
    if isinstance(default, bool):
        wanted, valid = "true or false", isinstance(value, bool)
    elif isinstance(default, float):
        wanted, valid = (
            "a number above 0 that fits fp32",
            type(value) in (int, float) and 0 < value < 3e38,
        )
    else:
        optional = default is None or key in ("num_key_value_heads", "sliding_window")
        wanted = "a whole number above 0"
        valid = (value is None and optional) or (type(value) is int and value > 0)
    if not valid:
        raise UserError(f"{key} must be {wanted}, not {json.dumps(value)}")
    return float(value) if isinstance(default, float) else value


def refuse_other_arithmetic(theirs: dict[str, Any], family: str) -> None:
    for key, (feature, values) in (GPT2_FIXED if family == "gpt2" else LLAMA_FIXED).items():
        if theirs.get(key, values[0]) not in values:
            raise unsupported(feature, key, theirs[key])
    for key, causal in (("is_causal", True), ("use_bidirectional_attention", False)):
        if theirs.get(key) not in (None, causal):
            raise unsupported("attention that is not causal", key, theirs[key])
    for key in ("quantization_config", "quantization"):
        if theirs.get(key):
            raise UserError(f"headlab does not load quantised weights ({key}). Use the original")
    for key, feature in (("auto_map", "custom model code"), ("pruned_heads", "pruned_heads")):
        if theirs.get(key) and family != "deepseek_v3":  # whose code is now transformers' own
            raise unsupported(feature, key, theirs[key])


def gpt2_aliases(theirs: dict[str, Any]) -> dict[str, Any]:
    """transformers lets Llama's names for four sizes override GPT-2's own."""
    names = {LLAMA[f][0]: FIELDS["gpt2"][f][0] for f in ("context", "layers", "width", "heads")}
    return {name: theirs[alias] for alias, name in names.items() if alias in theirs}


def plain_rope(theirs: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps in rope_parameters what 4 kept in rope_theta and rope_scaling."""
    plain = {"rope_theta", "partial_rotary_factor"}
    found = {key: theirs[key] for key in theirs if key in plain}
    for key in ("rope_parameters", "rope_scaling"):
        rope = theirs.get(key) or {}
        if (
            not isinstance(rope, dict)
            or rope.get("rope_type", rope.get("type", "default")) != "default"
            or rope.keys() - {"rope_type", "type", *plain}
        ):
            raise unsupported("RoPE scaling", key, rope)
        found |= rope
    if (share := found.get("partial_rotary_factor")) not in (None, 1):
        raise unsupported("partial RoPE", "partial_rotary_factor", share)
    return found


def refuse_other_mla(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    dense = theirs.get("first_k_dense_replace", 3)
    if not isinstance(dense, int) or dense < ours["layers"]:
        raise unsupported("mixture-of-experts layers", "first_k_dense_replace", dense)
    if (rank := theirs.get("q_lora_rank", 1536)) is not None:
        raise unsupported("compressed queries", "q_lora_rank", rank)
    if (size := theirs.get("v_head_dim", 128)) != ours["head_dim"]:
        raise unsupported("values of another size than qk_nope_head_dim", "v_head_dim", size)
    if ours["kv_heads"] != ours["heads"]:
        raise unsupported("grouped heads in MLA", "num_key_value_heads", ours["kv_heads"])


def uniform(config: ModelConfig) -> ModelConfig:
    """The same shape, described as other tools need it: with all layers alike."""
    if not config.is_stock:
        kinds = sorted({spec.kind for spec in config.pattern} - {"grouped"}) or [config.kind]
        raise UserError(
            f"this model's attention ({', '.join(kinds)}) cannot be exported: other tools would "
            "compute something else. Only plain MHA, GQA, MQA and MLA can"
        )
    layers = {config.group_sizes(layer) for layer in range(config.layers)}
    groups = next(iter(layers))
    if len(layers) > 1 or len(set(groups)) != 1:
        raise UserError(
            "this model was pruned unevenly, and the format needs the same heads in every layer, "
            "in groups of one size. Export the unpruned model, whose KV heads `convert` can cut "
            "evenly"
        )
    kv_heads = None if config.kv_heads is None else len(groups)
    return replace(config, heads=sum(groups), kv_heads=kv_heads, groups=None)


def export_config(config: ModelConfig) -> dict[str, Any]:
    config = uniform(config)
    theirs: dict[str, Any]
    if config.block == "gpt2":
        if config.kind != "mha" or config.heads * config.head_dim != config.width:
            raise UserError(
                f"transformers' GPT-2 has only MHA with heads × head_dim = width. This model has "
                f"GPT-2's block with {config.kind.upper()}, {config.heads} heads of "
                f"{config.head_dim} and width {config.width}. "
                "The default block exports in any shape"
            )
        family = "gpt2"
        theirs = {"resid_pdrop": config.dropout, "embd_pdrop": config.dropout, "attn_pdrop": 0.0}
    elif config.kind == "mla":
        family = "deepseek_v3"
        theirs = {
            "num_key_value_heads": config.heads,
            "v_head_dim": config.head_dim,
            "q_lora_rank": None,
            "rope_interleave": True,  # some runtimes know no other layout
            "first_k_dense_replace": config.layers,
            "num_nextn_predict_layers": 0,
        }
    elif config.width % config.heads:
        # LlamaConfig refuses such a width. Mistral with no window is the same network.
        family, theirs = "mistral", {"sliding_window": None}
    else:
        family, theirs = "llama", {}
    if family != "gpt2":  # both spellings, for transformers 4 and 5
        theirs["rope_parameters"] = {"rope_type": "default", "rope_theta": float(config.rope_base)}
    fixed = GPT2_FIXED if family == "gpt2" else LLAMA_FIXED
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **{key: getattr(config, field) for field, (key, _) in FIELDS[family].items()},
        **{key: values[0] for key, (_, values) in fixed.items()},
        **theirs,
    }
