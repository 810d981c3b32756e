"""A layer's quantised format, fitted to its `Sample`, so that no pass over the text is repeated."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.heads.gradients import Sample
from headlab.model import ModelConfig, Rotation, rotate, rotation
from headlab.model.attention import BLOCK
from headlab.model.quantise import Codec

from .bits import Fit, fit_codec, placed


@cache
def noise(bits: int) -> float:
    """The share of a vector's power that rounding adds as error."""
    x = torch.randn(1, 1, 256, BLOCK, generator=torch.Generator().manual_seed(0))
    return float((Codec(1, BLOCK, bits)(x) - x).square().mean())


def turns(config: ModelConfig, sample: Sample) -> Rotation | None:
    """RoPE is relative, so the windows can be moved afterwards to lie all over the context."""
    if not config.rotary_dim:
        return None
    positions = placed(config, *sample.inputs.shape[:2])
    return rotation(positions, config.rotary_dim, config.rope_base, config.rope_scaling)


def by_head(x: Tensor, turn: Rotation | None) -> Tensor:
    """(N, T, G, n) after RoPE, as (G, N·T, n)."""
    return rotate(x, turn).flatten(0, 1).transpose(0, 1)


def fit_plain(config: ModelConfig, attention: Any, sample: Sample) -> list[tuple[Fit, float]]:
    """For the keys and for the values: the fit, and the price of a `noise` of 1."""
    turn, queries = turns(config, sample), attention.heads * attention.head_dim
    weights = [weight.detach()[queries:].cpu() for weight in attention.qkv.parameters()]
    kv = F.linear(sample.inputs.float(), *weights).unflatten(-1, (2, -1, attention.head_dim))
    found = []
    for part, rope in (0, turn), (-1, None):
        x, g = by_head(kv[:, :, part], rope), by_head(sample.gradients[:, :, part].float(), rope)
        fit = fit_codec(x, g)
        power = ((x - fit["centre"]) @ fit["basis"]).square().mean(-1)
        felt = (g @ fit["inverse"].mT).square().sum(-1)
        found.append((fit, float((power * felt).mean(1).sum()) / 2))
    return found


def fit_latent(config: ModelConfig, attention: Any, sample: Sample) -> Fit:
    """For a `LowRankAttention` on the CPU, which replaces the layer that gave the sample."""
    weights = [weight[-attention.rank :] for weight in attention.qkv.parameters()]
    expand = attention.expand.weight
    x = F.linear(sample.inputs.float(), *weights)[:, :, None]
    g = (sample.gradients.flatten(2)[..., -len(expand) :].float() @ expand)[:, :, None]
    turn = turns(config, sample)
    turn = attention.own_rotation(turn) if attention.rotary else None
    return fit_codec(by_head(x, turn), by_head(g, turn))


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
    # The C step reads half the bytes of a matrix that fp16 holds exactly.
    for matrix in qkv.weight, expand.weight, out.weight, codec.basis, codec.inverse:
        matrix.data = matrix.half().float().where(matrix.half().isfinite(), matrix)
