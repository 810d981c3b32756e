"""A model's layers in the terms that other tools have, and which of their classes fits them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from headlab.errors import UserError
from headlab.model import ModelConfig
from headlab.pretrained.families import (
    DELTA,
    FEATURES,
    FULL,
    LATENT,
    LINEAR,
    WINDOW,
    Family,
    delta_sizes,
)

# Any other kind or option is refused, so that a new one is never dropped in silence.
KNOWN = {"grouped": ("window", "qk_norm", "gate", "nope"), "latent": LATENT, "delta": DELTA}
SEE_DOCS = "docs/pretrained.md lists the layouts that can be exported"


@dataclass(frozen=True)
class Layers:
    config: ModelConfig  # with the heads that pruning has left
    types: list[str]  # as in layer_types
    has_rope: list[bool]
    window: int | None
    sizes: dict[str, int]  # of MLA or of DeltaNet, if it has either
    features: set[str]  # of FEATURES

    def choose(self, tool: str, offered: dict[str, Family]) -> str:
        """The first of a tool's classes that computes these layers."""
        for name, family in offered.items():
            if family.computes(self.features):
                return name
        reason = f"{tool} has nothing that computes a model with {in_words(self.features)}"
        for name, family in offered.items():
            if family.computes(self.features | set(family.always)):
                reason += f". Its {name} also needs {in_words(set(family.always) - self.features)}"
                break
        raise UserError(f"{reason}. {SEE_DOCS}")


def in_words(features: set[str]) -> str:
    *others, last = (words for name, words in FEATURES.items() if name in features)
    return f"{', '.join(others)} and {last}" if others else last


def describe_layers(config: ModelConfig) -> Layers:
    specs = [config.spec(layer) for layer in range(config.layers)]
    for spec in specs:
        if spec.kind not in KNOWN:
            raise UserError(f"{spec.kind} layers cannot be exported. {SEE_DOCS}")
        if unknown := set(spec.options) - set(KNOWN[spec.kind]):
            raise UserError(
                f"attn.{min(unknown)} cannot be exported: other tools would compute this model's "
                f"{spec.kind} layers without it. {SEE_DOCS}"
            )
    softmax = [spec for spec in specs if spec.kind != "delta"]
    linear = [spec.options for spec in specs if spec.kind == "delta"]
    latent = [spec.options for spec in softmax if spec.kind == "latent"]
    alike("being MLA", (spec.kind for spec in softmax))
    windows = [spec.options.get("window", config.context) for spec in specs]
    types = [WINDOW if window < config.context else FULL for window in windows]
    types = [LINEAR if s.kind == "delta" else name for s, name in zip(specs, types, strict=True)]
    has_rope = [not spec.options.get("nope") for spec in specs]
    present = {
        "gpt2": config.block == "gpt2",
        "mla": latent,
        "delta": linear,
        "window": WINDOW in types,
        "mix": WINDOW in types and FULL in types,
        "nope": not all(has_rope),
        "qkv_bias": softmax and config.qkv_bias and not config.bias,
        "rope_scaling": config.rope_scaling,
        "rope_features": config.rope_features,
    }
    for option in "qk_norm", "gate":
        # With linear layers alone, what a class does in its other layers does not matter.
        present[option] = not softmax or alike(option, (s.options.get(option) for s in softmax))
    sizes = latent or [delta_sizes(config.heads, config.head_dim, options) for options in linear]
    config = with_remaining_heads(config)
    if config.block == "gpt2" and config.heads * config.head_dim != config.width:
        raise UserError(
            f"other tools' GPT-2 needs heads × head_dim = width. This model has {config.heads} "
            f"heads of {config.head_dim} and width {config.width}"
        )
    return Layers(
        config,
        types,
        has_rope,
        alike("the size of the window", (window for window in windows if window < config.context)),
        dict(alike("their sizes", sizes) or {}),
        {name for name, value in present.items() if value},
    )


def alike(what: str, values: Iterable[Any]) -> Any:
    """The one value that all layers have, or None if there are none."""
    first, *others = list(values) or [None]
    if any(value != first for value in others):
        raise UserError(f"this model's layers differ in {what}, and the format has one for all")
    return first


def with_remaining_heads(config: ModelConfig) -> ModelConfig:
    softmax = (layer for layer in range(config.layers) if config.spec(layer).kind != "delta")
    what = "their heads (it was pruned unevenly)" if config.groups else "their KV heads"
    groups = alike(what, map(config.group_sizes, softmax)) or (config.heads,)
    alike(what, groups)
    return replace(config, heads=sum(groups), kv_heads=len(groups), groups=None)
