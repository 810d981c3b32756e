"""A shape, from a checkpoint, a config.json or the command's flags. No weights are read."""

from pathlib import Path

import torch

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, count_parameters, divisors, forward_flops
from headlab.pretrained import read_config

from .configs import from_config
from .shape import Parameters, Shape, grouped, grouped_kind, latent, layout_notes, of_module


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
    heads: int,
    kv_heads: int | None,
    head_dim: int,
    latent_dim: int | None,
    rope_dim: int | None,
    window: int | None,
) -> Shape:
    if latent_dim or rope_dim:
        if kv_heads or not (latent_dim and rope_dim):
            raise UserError("MLA takes both --latent-dim and --rope-dim, and no --kv-heads")
        layer = latent(0, heads, head_dim, latent_dim, rope_dim)
    elif heads % (kv_heads or 1):
        raise UserError(
            f"--kv-heads {kv_heads} does not divide --heads {heads}: use one of {divisors(heads)}"
        )
    else:
        layer = grouped(0, heads, kv_heads or heads, head_dim, bias=False)
    note = "Parameters and FLOPs are not counted: they need a MODEL or a config.json."
    stack = (layer.with_window(window),) * layers
    return Shape(stack, notes=(*layout_notes(stack, layers), note))
