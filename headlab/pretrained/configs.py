"""config.json to ModelConfig. What headlab would compute differently is refused."""

import json
from dataclasses import replace
from typing import Any

from headlab.errors import UserError
from headlab.model import LayerSpec, ModelConfig, ModelError, RopeScaling, with_attention

from .families import (
    DELTA,
    FAMILIES,
    FULL,
    GPT2,
    LINEAR,
    LLAMA,
    ROPE_SCALING,
    WINDOW,
    WRAPPERS,
    Family,
)


def unsupported(feature: str, key: str, value: object, cure: str = "") -> UserError:
    cure = cure or "Choose another model"
    return UserError(f"headlab does not support {feature} ({key} is {json.dumps(value)}). {cure}")


def language_model(theirs: dict[str, Any]) -> dict[str, Any]:
    """The settings of the text model, under the model_type that transformers would build."""
    name = theirs.get("model_type")
    if name == "mistral" and "layer_types" in theirs:
        return theirs | {"model_type": "ministral"}
    if not isinstance(name, str) or name not in FAMILIES | WRAPPERS:
        cure = f"It loads {', '.join(FAMILIES | WRAPPERS)}"
        raise unsupported("this family", "model_type", name, cure)
    if name in FAMILIES:
        return theirs
    if not isinstance(text := theirs.get("text_config"), dict):
        raise UserError(f"text_config must hold the text model's settings, not {json.dumps(text)}")
    tied = any(typed(level, "tie_word_embeddings", False) for level in (theirs, text))
    return theirs | text | {"model_type": WRAPPERS[name], "tie_word_embeddings": tied}


def import_config(theirs: dict[str, Any]) -> ModelConfig:
    """For what `language_model` returns."""
    name = theirs["model_type"]
    family = FAMILIES[name]
    refuse_other_arithmetic(theirs, name)
    theirs = theirs | (gpt2_aliases(theirs) if name == "gpt2" else rope_settings(theirs, family))
    ours = {field: typed(theirs, *entry) for field, entry in family.fields.items()}
    ours["kv_heads"] = ours.get("kv_heads") or ours["heads"]
    ours["head_dim"] = ours.get("head_dim") or ours["width"] // ours["heads"]
    ours["mlp_width"] = ours["mlp_width"] or 4 * ours["width"]
    ours["qkv_bias"] = "qkv_bias" in family.abilities.always
    if name == "deepseek_v3":
        refuse_other_mla(theirs, ours)
        ours |= {"attention": "latent", "kv_heads": None}
    try:
        config = ModelConfig(**ours, block="gpt2" if name == "gpt2" else "llama")
        if name != "gpt2":
            config = with_rope(config, theirs, family)
        return with_layers(config, theirs, family)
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
    for key, (feature, values) in FAMILIES[family].fixed.items():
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
    names = {LLAMA[f][0]: GPT2[f][0] for f in ("context", "layers", "width", "heads")}
    return {name: theirs[alias] for alias, name in names.items() if alias in theirs}


def rope_settings(theirs: dict[str, Any], family: Family) -> dict[str, Any]:
    """transformers 5 keeps in rope_parameters what 4 kept in rope_theta and rope_scaling."""
    # M-RoPE gives a token of text the same position on every axis, which is plain RoPE.
    plain = {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}
    scales = "rope_scaling" in family.abilities.optional
    found: dict[str, Any] = {"rope_type": "default"}
    for key in ("rope_parameters", "rope_scaling"):
        rope = theirs.get(key) or {}
        kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else ""
        scaled = scales and kind == "llama3"
        known = {"rope_type", "type", *plain, *(ROPE_SCALING.values() if scaled else ())}
        if not (scaled or kind == "default") or rope.keys() - known:
            raise unsupported("this RoPE scaling", key, rope)
        found |= rope and rope | {"rope_type": kind}
    if (key := ROPE_SCALING["original_context"]) in theirs:  # here it is the outer one that counts
        found[key] = theirs[key]
    return found


def with_rope(config: ModelConfig, theirs: dict[str, Any], family: Family) -> ModelConfig:
    key = "partial_rotary_factor"
    if (share := theirs.get(key, family.rope_share)) not in (None, 1):
        if "rope_features" not in family.abilities.optional:
            raise unsupported("partial RoPE in this family", key, share)
        share = typed(theirs, key, family.rope_share)
        config = replace(config, rope_features=int(config.head_dim * share))
    if theirs["rope_type"] == "default":
        return config
    *factors, original = ROPE_SCALING.values()
    if missing := [key for key in factors if key not in theirs]:
        raise UserError(f"RoPE scaling of type llama3 needs {', '.join(missing)}")
    factor, low, high = (typed(theirs, key, 1.0) for key in factors)
    scaling = RopeScaling(factor, low, high, typed(theirs, original, config.context))
    return replace(config, rope_scaling=scaling)


def with_layers(config: ModelConfig, theirs: dict[str, Any], family: Family) -> ModelConfig:
    """A regular layout is built as `attn=` builds it, and so has the same name."""
    window = window_of(theirs, family, config.context)
    types = layer_types(theirs, family, config.layers, window)
    full: dict[str, Any] = {
        name: True for name in ("qk_norm", "gate") if name in family.abilities.always
    }
    if set(types) == {FULL}:
        return with_attention(config, "grouped", **full) if full else config
    kind, options = "grouped", {"window": window, **full}
    if LINEAR in types:
        kind, options = "delta", {name: typed(theirs, *entry) for name, entry in DELTA.items()}
        usual = delta_sizes(config, {"value_heads": options["value_heads"]})
        usual["value_heads"] = config.heads
        options = {name: size for name, size in options.items() if size != usual[name]}
    if FULL not in types:
        return with_attention(config, kind, **options)
    if period := full_every(types):
        return with_attention(config, kind, **options | full, full_every=period)
    (other,) = with_attention(config, kind, **options).pattern or [LayerSpec(kind)]
    pattern = tuple(LayerSpec("grouped", full) if name == FULL else other for name in types)
    return replace(config, attention=kind, pattern=pattern)


def full_every(types: list[str]) -> int | None:
    """K, if the full layers are K - 1, 2K - 1, … and no others."""
    if FULL not in types:
        return None
    period = types.index(FULL) + 1
    regular = all((name == FULL) == (n % period == 0) for n, name in enumerate(types, 1))
    return period if regular else None


def delta_sizes(config: ModelConfig, options: dict[str, Any]) -> dict[str, int]:
    """A linear layer's sizes, with the defaults filled in."""
    heads, size = options.get("value_heads") or config.heads, config.head_dim
    usual = {"value_heads": heads, "key_heads": heads, "key_dim": size, "value_dim": size}
    return {name: options.get(name) or value for name, value in (usual | {"conv_width": 4}).items()}


def window_of(theirs: dict[str, Any], family: Family, context: int) -> int | None:
    has_windows = "window" in family.abilities.optional
    if family.window_switch and not typed(theirs, "use_sliding_window", False):
        return None
    window: int | None = typed(theirs, "sliding_window", 4096 if has_windows else None)
    if window is None or window >= context:
        return None
    if not has_windows:  # transformers would apply it with a cache, and not without one
        cure = f"In a local copy, remove it, or lower {family.fields['context'][0]} to {window}"
        raise unsupported("a sliding window in this family", "sliding_window", window, cure)
    return window


def layer_types(
    theirs: dict[str, Any], family: Family, layers: int, window: int | None
) -> list[str]:
    optional, listed = family.abilities.optional, theirs.get("layer_types")
    other = LINEAR if "delta" in optional else WINDOW
    if listed is not None and {"delta", "mix"} & set(optional):
        if not isinstance(listed, list) or len(listed) != layers:
            raise UserError(f"layer_types must list the type of each of the {layers} layers")
        if unknown := [name for name in listed if name not in (FULL, other)]:
            raise unsupported("such a layer in this family", "one of layer_types", unknown[0])
        return listed if window or other == LINEAR else [FULL] * layers
    if other == LINEAR:
        period = typed(theirs, "full_attention_interval", 4)
        return [LINEAR if (layer + 1) % period else FULL for layer in range(layers)]
    first = theirs.get("max_window_layers", 28) if window and family.window_switch else 0
    if type(first) is not int:
        raise UserError(f"max_window_layers must be a whole number, not {json.dumps(first)}")
    return [WINDOW if window and layer >= first else FULL for layer in range(layers)]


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
