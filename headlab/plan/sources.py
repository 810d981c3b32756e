"""A shape, from a checkpoint, a config.json or the command's flags. No weights are read."""

from pathlib import Path

import torch

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, count_parameters, divisors, forward_flops
from headlab.pretrained import read_config

from .configs import from_config
from .shape import Layer, Parameters, Shape, grouped, latent, window_notes


def read_shape(model: str) -> Shape:
    path = Path(model).expanduser()
    if path.suffix.lower() == ".json":
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give a config.json, or a model's folder or id")
    elif found := checkpoint.find(model):
        return from_model(checkpoint.read_config(found))
    return from_config(read_config(model), model)


def from_model(config: ModelConfig) -> Shape:
    """Read off the real modules, so that pruned layers and new kinds come out right."""
    with torch.device("meta"):
        model = GPT(config, seed=None)
    layers = []
    for attention in model.attentions:
        weights = sum(p.numel() for p in attention.parameters() if p.ndim > 1)
        total = sum(p.numel() for p in attention.parameters())
        layers.append(
            Layer(
                config.kind if attention.kind in ("grouped", "latent") else attention.kind,
                attention.heads,
                getattr(attention, "kv_heads", None),
                attention.head_dim,
                attention.cost(),
                weights,
                vectors=total - weights - config.bias * config.width,
            )
        )
    non_attention = Parameters(
        count_parameters(config) - sum(layer.weights + layer.vectors for layer in layers),
        (forward_flops(config, 1) - sum(2 * a.weights + a.cost.flops(1) for a in layers)) // 2,
    )
    notes = tuple(window_notes(layers, config.layers))
    return Shape(tuple(layers), config.width, config.bias, config.context, non_attention, notes)


def from_flags(
    layers: int,
    heads: int,
    kv_heads: int | None,
    head_dim: int,
    latent_dim: int | None,
    rope_dim: int | None,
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
    return Shape((layer,) * layers, notes=(note,))
