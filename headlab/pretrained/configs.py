"""config.json to ModelConfig. What headlab would compute differently is refused."""

import copy
import json
import re
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from headlab.errors import UserError
from headlab.model import LayerSpec, ModelConfig
from headlab.model.errors import LIMITS
from headlab.stored import config_of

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
    Settings,
    delta_sizes,
)

COUNTS = re.compile(r"(n|num|num_hidden|num_attention)_(layer|head)s?")


class HeadlabConfig(PreTrainedConfig):  # type: ignore[misc]
    """Of an export that no class of transformers computes. headlab/hf.py has its model."""

    model_type = "headlab"
    eos_token_id = None


AutoConfig.register("headlab", HeadlabConfig)


def unsupported(
    feature: str, key: str, value: object, cure: str = "Choose another model"
) -> UserError:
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
    elif name not in (*FAMILIES, "headlab"):
        raise unsupported("this family", "model_type", name, f"It loads {', '.join(FAMILIES)}")
    return dict(their_config(settings).to_dict())


def import_config(theirs: Settings) -> ModelConfig:
    """For what `language_model` returns."""
    name = theirs["model_type"]
    if name == "headlab":
        return config_of(theirs["headlab"], "config.json")
    family = FAMILIES[name]
    if name == "deepseek_v3":
        refuse_other_mla(theirs)
        # Its auto_map names code that is now transformers' own.
        theirs = theirs | {"head_dim": theirs["qk_nope_head_dim"], "auto_map": None}
    for key, (feature, *values) in (FIXED | FIXED_IN_ALL).items():
        # A key of FIXED that is not the family's own is a leftover, which transformers ignores too.
        applies = key in FIXED_IN_ALL or hasattr(CONFIG_MAPPING[name], key)
        if applies and theirs.get(key) not in (None, {}, *values):
            raise unsupported(feature, key, theirs[key])
    names = GPT2_SIZES if name == "gpt2" else SIZES
    ours: Settings = {field: theirs.get(key) for field, key in names.items()}
    ours["pattern"] = read_pattern(theirs, family, ours["layers"], ours["context"])
    if name == "gpt2":
        return ModelConfig(**ours, block="gpt2")
    rope = theirs["rope_parameters"]
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        if "rope_features" not in family.optional:
            raise unsupported("partial RoPE in this family", "partial_rotary_factor", share)
        ours["rope_features"] = int(ours["head_dim"] * float(share))
    if rope["rope_type"] == "llama3" and "rope_scaling" in family.optional:
        ours["rope_scaling"] = {field: rope[key] for field, key in ROPE_SCALING.items()}
    # M-RoPE is of the default type: text has the same position on every axis, which is plain RoPE.
    elif rope["rope_type"] != "default" or FULL in rope:
        raise unsupported("this RoPE scaling", "rope_parameters", rope)
    qkv_bias = "qkv_bias" in family.always
    return ModelConfig(**ours, rope_base=float(rope["rope_theta"]), qkv_bias=qkv_bias)


def refuse_other_mla(theirs: Settings) -> None:
    if (dense := theirs["first_k_dense_replace"] or 0) < theirs["num_hidden_layers"]:
        raise unsupported("mixture-of-experts layers", "first_k_dense_replace", dense)
    for key, other in ("v_head_dim", "qk_nope_head_dim"), (SIZES["kv_heads"], SIZES["heads"]):
        if theirs[key] != theirs[other]:
            raise unsupported(f"MLA in which this differs from {other}", key, theirs[key])


def read_pattern(
    theirs: Settings, family: Family, count: int, context: int
) -> tuple[LayerSpec, ...]:
    if "mla" in family.always:
        return (LayerSpec("latent", {name: theirs[key] for name, key in LATENT.items()}),)
    window = theirs.get("sliding_window")
    if window and window >= context:
        window = None
    if window and "window" not in family.optional:  # transformers applies it only with a cache
        cure = f"In a local copy, remove it, or lower the model's context to {window}"
        raise unsupported("a sliding window in this family", "sliding_window", window, cure)
    types = [WINDOW if window else FULL] * count
    if "full_every" in family.optional or "delta" in family.optional:
        types = theirs["layer_types"]
    has_rope = theirs["no_rope_layers"] if "nope" in family.optional else [True] * count
    layers = []
    for name, rope in zip(types, has_rope[:count], strict=True):
        options = {key: key in family.always for key in ("qk_norm", "gate")} | {"nope": not rope}
        if name == FULL:
            layers.append(LayerSpec("grouped", options))
        elif name == WINDOW and "window" in family.optional:
            layers.append(LayerSpec("grouped", {**options, "window": window}))
        elif name == LINEAR and "delta" in family.optional:
            layers.append(LayerSpec("delta", delta_options(theirs)))
        else:
            raise unsupported("such a layer in this family", "one of layer_types", name)
    return shortest_repeat(layers)


def shortest_repeat(layers: list[LayerSpec]) -> tuple[LayerSpec, ...]:
    """So that a regular layout has the name that `attn=` gives it, whatever the depth."""
    period = next(n for n in range(1, len(layers) + 1) if layers[n:] == layers[:-n])
    return tuple(layers[:period])


def delta_options(theirs: Settings) -> Settings:
    """Those that differ from what the layer would take anyway."""
    sizes = {name: theirs[key] for name, key in DELTA.items()}
    usual = delta_sizes(theirs["num_attention_heads"], theirs["head_dim"], {})
    usual["key_heads"] = sizes["value_heads"]
    return {name: size for name, size in sizes.items() if size != usual[name]}
