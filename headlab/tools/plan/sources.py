"""A shape, from a checkpoint, a config.json or the command's flags. No weights are read."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, count_parameters, divisors, forward_flops
from headlab.pretrained import read_config
from headlab.tools.target import Size

from .configs import from_config
from .shape import (
    KINDS,
    Layer,
    Parameters,
    Shape,
    grouped,
    grouped_kind,
    latent,
    layout_notes,
    of_module,
)


def read_shape(model: str) -> Shape:
    path = Path(model).expanduser()
    if path.suffix.lower() == ".json":
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give a config.json, or a model's folder or id")
    elif found := checkpoint.find(model):
        return from_model(checkpoint.read_config(found))
    return from_config(read_config(model), model)


def from_model(config: ModelConfig) -> Shape:
    with torch.device("meta"):
        model = GPT(config, seed=None)
    softmax = config.kind
    if config.attention == "delta":  # a hybrid's full layers
        softmax = grouped_kind(config.heads, config.kv_heads)
    layers = [
        of_module(
            a, softmax if a.kind in ("grouped", "latent") else a.kind, config.bias * config.width
        )
        for a in model.attentions
    ]
    non_attention = Parameters(
        count_parameters(config) - sum(layer.weights + layer.vectors for layer in layers),
        (forward_flops(config, 1) - sum(2 * a.weights + a.cost.flops(1) for a in layers)) // 2,
    )
    notes = tuple(layout_notes(layers, config.layers))
    return Shape(tuple(layers), config.width, config.bias, config.context, non_attention, notes)


def from_flags(
    layers: int,
    width: int | None,
    heads: int,
    kv_heads: int | None,
    head_dim: int | None,
    latent_dim: int | None,
    rope_dim: int | None,
    window: int | None,
    bias: bool = False,
) -> Shape:
    width = width or 0
    if not head_dim and width % heads:
        raise UserError(f"--heads {heads} does not divide --width {width}. Give --head-dim too")
    head_dim = head_dim or width // heads
    if latent_dim or rope_dim:
        if kv_heads or not (latent_dim and rope_dim):
            raise UserError("MLA takes both --latent-dim and --rope-dim, and no --kv-heads")
        layer = latent(width, heads, head_dim, latent_dim, rope_dim, bias=bias)
    elif heads % (kv_heads or 1):
        raise UserError(
            f"--kv-heads {kv_heads} does not divide --heads {heads}: use one of {divisors(heads)}"
        )
    else:
        layer = grouped(width, heads, kv_heads or heads, head_dim, bias)
    stack = (layer.with_window(window),) * layers
    rest, note = None, "Parameters and FLOPs are not counted: they need --width or a MODEL."
    if width:
        mlp = 3 * width * ModelConfig(1, 1, 1, width, heads=1, head_dim=2).mlp_width
        rest = Parameters(layers * (mlp + 2 * width) + width, layers * mlp)
        note = "Parameters and FLOPs are those of headlab's blocks, without the embeddings."
    return Shape(stack, width, bias, None, rest, (*layout_notes(stack, layers), note))


def changed(shape: Shape, flags: dict[str, int | None]) -> Shape:
    """A model under the flags that were given."""
    given: dict[str, Any] = {name: value for name, value in flags.items() if value}
    if not given:
        return shape
    if given.keys() == {"window"}:
        layers = tuple(
            a.with_window(given["window"]) if a.cost.per_token else a for a in shape.layers
        )
        return replace(shape, layers=layers, notes=changed_notes(shape, layers))
    first = typical_layer(shape)
    own: dict[str, Any] = dict.fromkeys(flags) | {"layers": len(shape.layers), "width": shape.width}
    own |= {"heads": first.heads, "head_dim": first.head_dim}
    if given.keys() & {"width", "heads"} and first.heads * first.head_dim == shape.width:
        own["head_dim"] = None  # it follows them
    if not given.keys() & {"kv_heads", "latent_dim", "rope_dim"}:
        if first.kind == "mla":
            raise UserError(
                "to change an MLA model, give --latent-dim and --rope-dim, or --kv-heads"
            )
        own["kv_heads"] = None if first.kind == "mha" else first.kv_heads
    found = from_flags(**(own | given), bias=shape.bias)
    if len(found.layers) == len(shape.layers) and all(a.kind in KINDS for a in shape.layers):
        layers = tuple(
            new.with_window(given.get("window", old.cost.window)).with_bits(old.cost.bits)
            for new, old in zip(found.layers, shape.layers, strict=True)
        )
        found = replace(found, layers=layers)
    same_rest = (len(found.layers), found.width) == (len(shape.layers), shape.width)
    notes = changed_notes(shape, found.layers) + found.notes[-1:] * (not same_rest)
    rest = shape.non_attention if same_rest else found.non_attention
    return replace(shape, layers=found.layers, width=found.width, non_attention=rest, notes=notes)


def changed_notes(shape: Shape, layers: tuple[Layer, ...]) -> tuple[str, ...]:
    """The model's own, with those on its windows and its shared or linear layers redone."""
    kept = [
        note for note in shape.notes if not re.match(r"\d+ of \d+ layers (keep|read|are)", note)
    ]
    before = {(a.kind, a.kv_heads, a.head_dim, a.cost.borrowed) for a in shape.layers}
    if len(before) > 1 and len({(a.kind, a.kv_heads, a.cost.borrowed) for a in layers}) == 1:
        kept.append("The model's layers differ. The flags make them all alike.")
    elif lost := {a.kind for a in shape.layers} - {a.kind for a in layers} - set(KINDS):
        kept.append(f"The flags replace the model's {', '.join(sorted(lost))} layers.")
    return (*kept, *layout_notes(layers, len(layers)))


def typical_layer(shape: Shape) -> Layer:
    """The softmax layer with the most heads, since pruning or linear layers leave others."""
    return max(shape.layers, key=lambda layer: (layer.kind in KINDS, layer.heads))


def size_of(shape: Shape, context: int) -> Size:
    layer = typical_layer(shape)
    width = shape.width or layer.heads * layer.head_dim
    return Size(len(shape.layers), width, layer.heads, layer.head_dim, context)
