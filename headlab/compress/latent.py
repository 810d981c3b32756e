"""One layer of MHA or GQA as a linear latent (model/lowrank.py), and the price of each rank.

Keys and values are y = W u + mean, where u is the layer's input, whitened. With F as in
statistics.py, the best latent is u along the top eigenvectors of WᵀF W, and each eigenvector that
is left out costs half its eigenvalue. Features that must keep RoPE are set aside first (rotary.py).
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.model import ModelConfig

from .rotary import RotaryKeys
from .statistics import Sample

SINK_WEIGHT = 0.1
INPUT_DAMPING = 0.01
METRIC_DAMPING = 0.01
POWER = 0.0
BLOCKS = 0.0


def damped(moment: Tensor, share: float) -> Tensor:
    return moment + (share * moment.diagonal().mean() + 1e-20) * torch.eye(len(moment))


@dataclass(frozen=True)
class Spectrum:
    """A layer's features in the latent's order, when the first `rotary` keep RoPE."""

    rotary: int
    worth: Tensor  # what losing each would cost, in nats per token
    vectors: Tensor  # the others, as directions of the whitened input
    unturned: float  # the price of the keys that lose RoPE


class Factors:
    def __init__(self, config: ModelConfig, attention: Any, sample: Sample) -> None:
        self.sample, queries = sample, attention.heads * attention.head_dim
        self.weights = {name: w.cpu() for name, w in attention.state_dict().items()}
        weight = self.weights["qkv.weight"]
        bias = self.weights.get("qkv.bias", torch.zeros_like(weight[:, 0]))
        self.to_q, self.q_bias = weight[:queries], bias[:queries]
        self.to_kv, self.kv_bias = weight[queries:], bias[queries:]
        self.heads, self.head_dim = attention.heads, attention.head_dim

        x = sample.inputs[:, 1:].flatten(0, 1).float()
        g = sample.gradients[:, 1:, -2:].flatten(2).flatten(0, 1).float()
        w = g.norm(dim=1, keepdim=True) ** POWER
        w = w / w.mean()
        self.mean = (x * w).mean(0)
        x, first = x - self.mean, sample.openers - self.mean
        spread = x.T @ (x * w) / len(x)
        spread = damped(spread, INPUT_DAMPING) + SINK_WEIGHT * first.T @ first / len(first)
        root = torch.linalg.cholesky(spread)
        basis, upper = torch.linalg.qr((self.to_kv @ root).T)
        self.whiten = torch.linalg.solve_triangular(root.T, basis, upper=True).T  # (n, D)
        self.white = upper.T  # (2·G·d, n)
        m = g.T @ (g / w) / (2 * len(g))
        d = self.head_dim
        if BLOCKS:
            ix = torch.arange(len(m)) // d
            m = m * (1 - BLOCKS * (ix[:, None] != ix))
        self.metric = torch.block_diag(*(damped(h, METRIC_DAMPING) - h for h in (m[:len(m)//2, :len(m)//2], m[len(m)//2:, len(m)//2:]))) + m
        self.keys = None
        if config.rotary_dim:
            half = len(self.to_kv) // 2
            keys = F.linear(sample.inputs.float(), self.to_kv[:half], self.kv_bias[:half])
            mean = (self.to_kv @ self.mean + self.kv_bias)[:half, None]
            root = torch.cat([self.white[:half], mean], 1)
            self.keys = RotaryKeys(config.rotary_dim, keys, root, sample.gradients)

    def rest(self, rotary: int) -> Tensor:
        """From the whitened input to the keys without RoPE, and the values."""
        if self.keys is None:
            return self.white
        keys, values = self.white.chunk(2)
        return torch.cat([self.keys.unturned(rotary) @ keys, values])

    def spectrum(self, rotary: int) -> Spectrum:
        rest = self.rest(rotary)
        values, vectors = torch.linalg.eigh(rest.T @ self.metric @ rest)
        count = min(len(values), len(rest) - rotary)
        worth, vectors = values.flip(0)[:count].clamp(min=0), vectors.flip(1)[:, :count]
        if self.keys is None:
            return Spectrum(0, worth, vectors, 0.0)
        worth = torch.cat([self.keys.worth[: rotary // 2].repeat(2), worth])
        return Spectrum(rotary, worth, vectors, float(self.keys.prices[rotary // 2 :].sum()))

    def layer(self, spectrum: Spectrum, rank: int) -> dict[str, Tensor]:
        rotary = spectrum.rotary
        vectors = spectrum.vectors[:, : rank - rotary]
        down, up = vectors.T @ self.whiten, self.rest(rotary) @ vectors
        bias, weights = -down @ self.mean, {}
        if self.keys and rotary:
            half = len(self.to_kv) // 2
            to_pairs, to_keys, weights["frequencies"] = self.keys.turned(rotary)
            down = torch.cat([to_pairs @ self.to_kv[:half], down])
            bias = torch.cat([to_pairs @ self.kv_bias[:half], bias])
            up = torch.block_diag(to_keys, up)
        worth = spectrum.worth[:rank] + 1e-20
        scale = (worth / worth.mean()).clamp(min=1e-4) ** 0.25
        values = (self.to_kv @ self.mean + self.kv_bias).view(2, -1, self.head_dim)[1]
        values = values.repeat_interleave(self.heads // len(values), 0).flatten()
        out = self.weights["out.weight"]
        return weights | {
            "qkv.weight": torch.cat([self.to_q, down * scale[:, None]]),
            "qkv.bias": torch.cat([self.q_bias, bias * scale]),
            "expand.weight": up / scale,
            "out.weight": out,
            "out.bias": F.linear(values, out, self.weights.get("out.bias")),
        }
