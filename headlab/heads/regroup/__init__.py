"""Fewer KV heads for a trained model. Read this file, calibrated.py and merge.py.

`mean`, `first` and `random` are the methods of the GQA paper (Ainslie et al. 2023).
"""

from dataclasses import replace

import torch
from torch import Tensor

from headlab.errors import UserError
from headlab.heads.known import require_known
from headlab.model import GPT, ModelConfig, divisors

from .calibrated import calibrate

METHODS = ("mean", "first", "random", "calibrated")


def converted_config(config: ModelConfig, kv_heads: int) -> ModelConfig:
    require_known(config, "convert --kv-heads")
    layers = {config.group_sizes(layer) for layer in range(config.layers)}
    sizes = layers.pop()
    if layers or len(set(sizes)) != 1:
        raise UserError(
            "this model's layers differ in KV heads, or were pruned unevenly. "
            "Give one whose groups are all equal: convert first, and then prune"
        )
    valid = divisors(len(sizes))[:-1]
    if not valid:
        raise UserError("this model has one KV head already, and cannot have fewer")
    if kv_heads not in valid:
        raise UserError(
            f"cannot go from {len(sizes)} KV heads to {kv_heads}: the new count must be a smaller "
            f"divisor. Use one of {valid}"
        )
    return replace(config, heads=sum(sizes), kv_heads=kv_heads, groups=None)


@torch.no_grad()
def convert(
    model: GPT,
    kv_heads: int,
    method: str = "calibrated",
    *,
    windows: Tensor | None = None,
    seed: int = 0,
) -> GPT:
    """A copy of `model` with `kv_heads` KV heads in each layer.

    `calibrated` needs `windows`, token ids (N, context + 1). `seed` is for `random`.
    """
    config = converted_config(model.config, kv_heads)
    if method not in METHODS:
        raise UserError(f"the method must be one of {', '.join(METHODS)}, not {method!r}")
    generator = torch.Generator().manual_seed(seed % 2**63)
    weights = {
        name: pool(weight, config, method, generator) if ".qkv." in name else weight.clone()
        for name, weight in model.state_dict().items()
    }
    converted = GPT.from_weights(config, weights)
    if method == "calibrated":
        if windows is None or windows.dim() != 2 or not len(windows) or windows.size(1) < 3:
            raise UserError("calibration needs windows of text, with a context of 2 or more")
        calibrate(model, converted, windows)
    return converted


def pool(qkv: Tensor, config: ModelConfig, method: str, generator: torch.Generator) -> Tensor:
    """A stacked Q, K, V weight or bias, with each run of neighbouring KV heads made one."""
    assert config.kv_heads
    queries = config.heads * config.head_dim
    groups = qkv[queries:].unflatten(0, (2 * config.kv_heads, -1, config.head_dim))
    kv = groups[:, 0] if method == "first" else groups.mean(1)
    if method == "random":  # as a new model starts: biases at zero
        std = 0.5 * config.width**-0.5 if qkv.dim() == 2 else 0.0
        kv = torch.randn(kv.shape, generator=generator, device=generator.device).to(kv) * std
    return torch.cat([qkv[:queries], kv.flatten(0, 1)])
