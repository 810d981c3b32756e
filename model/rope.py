"""Rotary positions in the transformers layout: feature i pairs with feature i + d/2."""

import math

import torch
from torch import Tensor

from .config import RopeScaling
from .fast.kernels import replaceable

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, each (B or 1, T, 1, d)


def rotation(
    positions: Tensor, dim: int, base: float, scaling: RopeScaling | None = None
) -> Rotation:
    """The angles for `positions` (B or 1, T). They stay fp32 whatever the model's precision."""
    exponents = torch.arange(0, dim, 2, device=positions.device, dtype=torch.float32) / dim
    frequencies = 1.0 / base**exponents
    if scaling:
        turns = scaling.original_context / (2 * math.pi / frequencies)
        kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    angles = positions[..., None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@replaceable
def rotate(x: Tensor, by: Rotation | None) -> Tensor:
    """Turn x (B, T, heads, d). A model with learned positions passes None."""
    if by is None:
        return x
    cos, sin = by
    if (turned := cos.size(-1)) < x.size(-1):  # the rest of each head carries no position
        return torch.cat([rotate(x[..., :turned], by), x[..., turned:]], -1)
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin).type_as(x)
