"""A model's layers in the terms that other tools have, and which of their classes fits them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from headlab.errors import UserError
from headlab.model import BUILT_IN, GroupedAttention, ModelConfig
from headlab.pretrained.configs import delta_sizes
from headlab.pretrained.families import FEATURES, FULL, LINEAR, WINDOW, Abilities

T = TypeVar("T")


@dataclass(frozen=True)
class Layers:
    types: list[str]
    window: int | None
    delta: dict[str, int]  # the sizes of the linear layers, if there are any
    features: set[str]  # of FEATURES

    def choose(self, tool: str, offered: Mapping[str, Abilities]) -> str:
        """The first of a tool's classes that computes these layers."""
        for name, abilities in offered.items():
            if abilities.computes(self.features):
                return name
        reason = f"{tool} has nothing that computes a model with {in_words(self.features)}"
        for name, abilities in offered.items():
            if abilities.computes(self.features | set(abilities.always)):
                missing = set(abilities.always) - self.features
                reason += f". Its {name} also needs {in_words(missing)}"
                break
        raise UserError(f"{reason}. docs/pretrained.md lists the layouts that can be exported")


def in_words(features: set[str]) -> str:
    *others, last = (words for name, words in FEATURES.items() if name in features)
    return f"{', '.join(others)} and {last}" if others else last


def describe_layers(config: ModelConfig) -> Layers:
    if own := sorted({config.attention, *config.kinds} - set(BUILT_IN)):
        raise UserError(
            f"this model's attention ({', '.join(own)}) cannot be exported: other tools would "
            "compute something else. Only the built-in kinds can"
        )
    if "lowrank" in config.kinds:
        raise UserError(
            "lowrank layers cannot be exported: transformers and llama.cpp know only "
            "DeepSeek's MLA, which normalises its latent. Export the model that it was converted "
            "from, or use `convert --kv-heads`"
        )
    types, layouts, sizes = [], [], []
    for layer in range(config.layers):
        if (spec := config.spec(layer)).kind == "delta":
            types.append(LINEAR)
            sizes.append(delta_sizes(config, dict(spec.options)))
        else:
            layouts.append(layout := GroupedAttention.make_options(**spec.options).for_layer(layer))
            types.append(WINDOW if layout.window and layout.window < config.context else FULL)
    if any(layout.shares for layout in layouts):
        raise UserError(
            "layers that share K and V cannot be exported: in transformers and llama.cpp, no model "
            "with this block reads an earlier layer's"
        )
    windows = [n for layout in layouts if (n := layout.window) and n < config.context]
    present = {
        "gpt2": config.block == "gpt2",
        "mla": config.attention == "latent",
        "delta": sizes,
        "window": windows,
        "mix": windows and FULL in types,
        # With linear layers alone, what a class does in its other layers does not matter.
        "qk_norm": not layouts or alike("QK-norm", [layout.qk_norm for layout in layouts]),
        "gate": not layouts or alike("the gate", [layout.gate for layout in layouts]),
        "qkv_bias": layouts and config.qkv_bias and not config.bias,
        "rope_scaling": config.rope_scaling,
        "rope_features": config.rope_features,
    }
    return Layers(
        types,
        alike("the size of the window", windows),
        alike("DeltaNet's sizes", sizes) or {},
        {name for name, value in present.items() if value},
    )


def alike(what: str, values: list[T]) -> T | None:
    if any(value != values[0] for value in values):
        raise UserError(f"this model's layers differ in {what}, and the format has one for all")
    return values[0] if values else None


def uniform(config: ModelConfig) -> ModelConfig:
    """The same shape, described as other tools need it: with the same heads in all layers."""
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
