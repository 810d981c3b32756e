"""A latent's quantised format, fitted to its `Sample`, with no further pass over the text."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from headlab.heads.gradients import Sample
from headlab.model import ModelConfig, rotate, rotation
from headlab.model.attention import BLOCK
from headlab.model.quantise import Codec

from .bits import Fit, fit_codec, halved, placed


@cache
def noise(bits: int) -> float:
    """The share of a vector's power that rounding adds as error."""
    x = torch.randn(1, 1, 256, BLOCK, generator=torch.Generator().manual_seed(0))
    return float((Codec(1, BLOCK, bits)(x) - x).square().mean())


def fit_latent(config: ModelConfig, attention: Any, sample: Sample) -> Fit:
    """For a `LowRankAttention` on the CPU, which replaces the layer that gave the sample."""
    weights = [weight[-attention.rank :] for weight in attention.qkv.parameters()]
    expand = attention.expand.weight
    x = F.linear(sample.inputs.float(), *weights)[:, :, None]
    g = (sample.gradients.flatten(2)[..., -len(expand) :].float() @ expand)[:, :, None]
    turn = None
    if attention.rotary:  # RoPE is relative, so the windows can be moved afterwards
        turn = attention.own_rotation(rotation(placed(config, *x.shape[:2]), *attention.rope))
    return fit_codec(*(rotate(each, turn).flatten(0, 2)[None] for each in (x, g)))


@torch.no_grad()
def streamline(attention: Any) -> None:
    """Make a quantised `LowRankAttention` cheaper to decode. It computes the same, to rounding."""
    (codec,) = attention.quantiser.codecs
    qkv, expand, out = attention.qkv, attention.expand, attention.out
    if not attention.rotary:  # no RoPE stands between them, so the codec folds into the weights
        centre, basis, c = codec.centre[0, 0], codec.basis[0], attention.rank
        qkv.weight[-c:] = basis.T @ qkv.weight[-c:]
        qkv.bias[-c:] = (qkv.bias[-c:] - centre) @ basis
        # Softmax ignores the keys' share of the centre, and the values' moves to the output.
        _, values = (expand.weight @ centre).view(2, len(attention.groups), 1, -1)
        out.bias += out.weight @ values.expand(-1, attention.groups[0], -1).flatten()
        expand.weight.data = expand.weight @ codec.inverse[0].T
        codec.centre = torch.zeros_like(codec.centre)
        codec.basis, codec.inverse = torch.eye(c)[None], torch.eye(c)[None]
    for matrix in qkv.weight, expand.weight, out.weight:
        matrix.data = halved(matrix)
