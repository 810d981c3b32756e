"""config.json to ModelConfig. What headlab would compute differently is refused."""

import copy
import json
import re
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from headlab.errors import UserError
from headlab.model import LayerSpec, ModelConfig, RopeScaling
from headlab.model.errors import LIMITS

from .families import (
    DELTA,
    FAMILIES,
    FIXED,
    FIXED_IN_ALL,
    FULL,
    GPT2_SIZES,
    LATENT,
    LINEAR,
    ROPE_SCALING,
    SIZES,
    WINDOW,
    Family,
    delta_sizes,
)

Settings = dict[str, Any]
COUNTS = re.compile(r"(n|num|num_hidden|num_attention)_(layer|head)s?")


def unsupported(feature: str, key: str, value: object, cure: str = "") -> UserError:
    cure = cure or "Choose another model"
    return UserError(
        f"headlab does not support {feature} ({key} is {json.dumps(value):.200}). {cure}"
    )


def their_config(settings: Settings) -> Any:
    """transformers' own class for the model_type, which fills in defaults. No remote code runs."""
    for key, value in settings.items():  # some classes make a list as long as these
        if COUNTS.fullmatch(key) and isinstance(value, int) and not 1 <= value <= LIMITS["layers"]:
            raise UserError(f"{key} must be from 1 to {LIMITS['layers']:,}, not {value}")
    if settings["model_type"] == "mistral" and "layer_types" in settings:
        settings = settings | {"model_type": "ministral"}  # as AutoConfig.from_pretrained does
    try:
        return AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception as error:  # its checks raise many types
        raise UserError(f"transformers refuses a setting: {error.__cause__ or error}") from None


def language_model(settings: Settings) -> Settings:
    """The complete settings of the text model, if it is of a family that headlab loads."""
    name = settings.get("model_type")
    if name == "qwen3_5":  # a multimodal model
        if not isinstance(text := settings.get("text_config"), dict):
            raise UserError("text_config must hold the text model's settings")
        tied = settings.get("tie_word_embeddings") or text.get("tie_word_embeddings", False)
        settings = settings | text | {"model_type": "qwen3_5_text", "tie_word_embeddings": tied}
    elif not isinstance(name, str) or name not in FAMILIES:
        raise unsupported("this family", "model_type", name, f"It loads {', '.join(FAMILIES)}")
    return dict(their_config(settings).to_dict())


def import_config(theirs: Settings) -> ModelConfig:
    """For what `language_model` returns."""
    family = FAMILIES[theirs["model_type"]]
    if "mla" in family.always:
        refuse_other_mla(theirs)
    refuse_other_arithmetic(theirs)
    names = GPT2_SIZES if "gpt2" in family.always else SIZES
    ours: Settings = {field: theirs.get(key) for field, key in names.items()}
    ours["norm_eps"] = positive(theirs, names["norm_eps"])
    ours["pattern"] = read_pattern(theirs, family, ours)
    if "gpt2" in family.always:
        return ModelConfig(**ours, block="gpt2")
    if "mla" in family.always:
        ours["head_dim"] = theirs["qk_nope_head_dim"]
    config = ModelConfig(**ours, qkv_bias="qkv_bias" in family.always)
    return with_rope(config, theirs["rope_parameters"], family)


def positive(settings: Settings, key: str) -> float:
    value: Any = settings.get(key)
    if type(value) not in (int, float) or not 0 < value < 3e38:
        raise UserError(f"{key} must be a number above 0 that fits fp32, not {json.dumps(value)}")
    return float(value)


def refuse_other_arithmetic(theirs: Settings) -> None:
    name = theirs["model_type"]
    # A key of FIXED that is not the family's own is a leftover, which transformers ignores too.
    rules = {key: rule for key, rule in FIXED.items() if hasattr(CONFIG_MAPPING[name], key)}
    for key, (feature, values) in (rules | FIXED_IN_ALL).items():
        native = (name, key) == ("deepseek_v3", "auto_map")  # that code is now transformers' own
        if theirs.get(key) not in (None, {}, *values) and not native:
            raise unsupported(feature, key, theirs[key])


def refuse_other_mla(theirs: Settings) -> None:
    if (dense := theirs["first_k_dense_replace"] or 0) < theirs["num_hidden_layers"]:
        raise unsupported("mixture-of-experts layers", "first_k_dense_replace", dense)
    if theirs["q_lora_rank"] is not None:
        raise unsupported("compressed queries", "q_lora_rank", theirs["q_lora_rank"])
    for key, other in ("v_head_dim", "qk_nope_head_dim"), (SIZES["kv_heads"], SIZES["heads"]):
        if theirs[key] != theirs[other]:
            raise unsupported(f"MLA in which this differs from {other}", key, theirs[key])


def with_rope(config: ModelConfig, rope: Settings, family: Family) -> ModelConfig:
    scaled = rope.get("rope_type") == "llama3" and "rope_scaling" in family.optional
    # M-RoPE gives a token of text the same position on every axis, which is plain RoPE.
    known = {"rope_type", "type", "rope_theta", "partial_rotary_factor", *ROPE_SCALING.values()}
    known |= {"mrope_section", "mrope_interleaved"}
    if rope.keys() - known or not (scaled or rope.get("rope_type") == "default"):
        raise unsupported("this RoPE scaling", "rope_parameters", rope)
    config = replace(config, rope_base=positive(rope, "rope_theta"))
    if rope.get(key := "partial_rotary_factor") not in (None, 1):
        if "rope_features" not in family.optional:
            raise unsupported("partial RoPE in this family", key, rope[key])
        config = replace(config, rope_features=int(config.head_dim * positive(rope, key)))
    if not scaled:
        return config
    factor, low, high, original = (positive(rope, key) for key in ROPE_SCALING.values())
    return replace(config, rope_scaling=RopeScaling(factor, low, high, int(original)))


def read_pattern(theirs: Settings, family: Family, ours: Settings) -> tuple[LayerSpec, ...]:
    if "mla" in family.always:
        return (LayerSpec("latent", {name: theirs[key] for name, key in LATENT.items()}),)
    window, count = read_window(theirs, family, ours["context"]), ours["layers"]
    types = [WINDOW if window else FULL] * count
    if "mix" in family.optional or "delta" in family.optional:
        types = theirs["layer_types"]
    has_rope = theirs["no_rope_layers"] if "nope" in family.optional else [True] * count
    if len(has_rope) < count:
        raise UserError(f"no_rope_layers must have an entry for each of the {count} layers")
    layers = []
    for name, rope in zip(types, has_rope, strict=False):
        options: Settings = {key: True for key in ("qk_norm", "gate") if key in family.always}
        if not rope:
            options["nope"] = True
        if name == FULL:
            layers.append(LayerSpec("grouped", options))
        elif name == WINDOW and "window" in family.optional:
            layers.append(LayerSpec("grouped", options | {"window": window}))
        elif name == LINEAR and "delta" in family.optional:
            layers.append(LayerSpec("delta", delta_options(theirs)))
        else:
            raise unsupported("such a layer in this family", "one of layer_types", name)
    return shortest_repeat(layers)


def shortest_repeat(layers: list[LayerSpec]) -> tuple[LayerSpec, ...]:
    """So that a regular layout has the name that `attn=` gives it, whatever the depth."""
    period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
    return tuple(layers[:period])


def read_window(theirs: Settings, family: Family, context: int) -> int | None:
    if theirs.get("sliding_window") is None or positive(theirs, "sliding_window") >= context:
        return None
    window: int = theirs["sliding_window"]
    if "window" not in family.optional:  # transformers applies it with a cache, and not without
        cure = f"In a local copy, remove it, or lower the model's context to {window}"
        raise unsupported("a sliding window in this family", "sliding_window", window, cure)
    return window


def delta_options(theirs: Settings) -> Settings:
    """Those that differ from what the layer would take anyway."""
    sizes = {name: theirs[key] for name, key in DELTA.items()}
    heads, head_dim = theirs["num_attention_heads"], theirs["head_dim"]
    usual = delta_sizes(heads, head_dim, {}) | {"key_heads": sizes["value_heads"]}
    return {name: size for name, size in sizes.items() if size != usual[name]}
