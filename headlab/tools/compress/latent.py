"""One layer of MHA or GQA as a linear latent (model/kinds/lowrank.py), and the price of each rank.

Keys and values are W u plus their mean, where u is the layer's input, whitened. With F as in
heads/gradients.py, the best latent is u along the top eigenvectors of Wᵀ F W, and one that is left
out costs half its eigenvalue. The features that keep RoPE are set aside first (rotary.py).
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.heads.gradients import SINK_WEIGHT, Sample
from headlab.heads.regroup.merge import damped_root

from .rotary import TINY, RotaryKeys

INPUT_DAMPING = 0.002
METRIC_DAMPING = 0.01
BETWEEN_HEADS = 0.5  # F's entries between two heads are mostly noise, so they count for less
# How much of a layer's keys may keep RoPE. Each choice takes an eigendecomposition.
ROTARY_SHARES = (1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


class Spectrum(NamedTuple):
    """A layer's features in the latent's order, if the first `rotary` of them keep RoPE."""

    rotary: int
    worth: Tensor  # what each costs to lose, in nats per token
    vectors: Tensor  # those after the rotary ones, as directions of u
    unturned: float  # the price of the keys that lose RoPE


class Factors:
    """All that a layer's latents are cut from. It works on the CPU."""

    def __init__(self, attention: Any, sample: Sample, rotary_dim: int) -> None:
        self.heads, d = attention.heads, attention.head_dim
        self.old = {name: weight.cpu() for name, weight in attention.state_dict().items()}
        self.old.setdefault("qkv.bias", torch.zeros(len(self.old["qkv.weight"])))
        self.parts = list(attention.qkv.parts.values())
        _, keys, values = self.old["qkv.weight"].split(self.parts)

        # A token counts by how much it is read. Position 0 would drown the others, so it is apart.
        x = sample.inputs[:, 1:].flatten(0, 1).float()
        g = sample.gradients[:, 1:, -2:].flatten(2).flatten(0, 1).float()
        weight = g.norm(dim=1, keepdim=True)
        weight = weight / (weight.mean() + TINY) + 1e-6
        self.mean = (x * weight).sum(0) / weight.sum()
        x, first = x - self.mean, sample.openers - self.mean
        spread = x.T @ (x * weight) / weight.sum() + SINK_WEIGHT * first.T @ first / len(first)
        root = damped_root(spread, INPUT_DAMPING)
        # Under GQA, K and V read fewer directions than the input has. u has only those.
        basis, upper = torch.linalg.qr((torch.cat([keys, values]) @ root).T)
        self.whiten = torch.linalg.solve_triangular(root.T, basis, upper=True).T  # (u, D)
        self.white: Tensor = upper.T  # W, (2·G·d, u)

        metric = g.T @ (g / weight) / (2 * len(g))
        head = torch.arange(len(metric)) // d
        self.metric = metric.where(head[:, None] == head, BETWEEN_HEADS * metric)
        for half in self.metric.diagonal().chunk(2):
            half += METRIC_DAMPING * half.mean()

        means = F.linear(self.mean, self.old["qkv.weight"], self.old["qkv.bias"])
        _, self.key_mean, value_mean = means.split(self.parts)
        self.value_mean = value_mean.view(-1, d)
        self.keys = None
        if rotary_dim:
            seen = F.linear(sample.inputs.float() - self.mean, keys)
            self.keys = RotaryKeys(rotary_dim, seen, self.white[: len(keys)], sample.gradients)
        pairs = len(self.keys.prices) if self.keys else 0
        counts = {2 * math.ceil(pairs * share) for share in ROTARY_SHARES}
        self.spectra = {rotary: self.spectrum(rotary) for rotary in sorted(counts)}

    def rest(self, rotary: int) -> Tensor:
        """From u to the keys that have no RoPE, and the values."""
        if self.keys is None:
            return self.white
        keys, values = self.white.chunk(2)
        return torch.cat([self.keys.unturned(rotary) @ keys, values])

    def spectrum(self, rotary: int) -> Spectrum:
        rest = self.rest(rotary)
        values, vectors = torch.linalg.eigh(rest.T @ self.metric @ rest)
        count = len(rest) - rotary
        worth, vectors = values.flip(0)[:count].clamp(min=0), vectors.flip(1)[:, :count]
        if self.keys is None:
            return Spectrum(0, worth, vectors, 0.0)
        worth = torch.cat([self.keys.worth[: rotary // 2].repeat(2), worth])
        return Spectrum(rotary, worth, vectors, float(self.keys.prices[rotary // 2 :].sum()))

    def weights(self, rank: int, rotary: int) -> dict[str, Tensor]:
        """Those of a `LowRankAttention`."""
        spectrum, old, made = self.spectra[rotary], self.old, {}
        to_q, to_k, _ = old["qkv.weight"].split(self.parts)
        q_bias, _, _ = old["qkv.bias"].split(self.parts)
        vectors = spectrum.vectors[:, : rank - rotary]
        down, up = vectors.T @ self.whiten, self.rest(rotary) @ vectors
        if self.keys:
            to_pairs, to_keys = self.keys.turned(rotary)
            down, up = torch.cat([to_pairs @ to_k, down]), torch.block_diag(to_keys, up)
            made["key_mean"] = self.key_mean
            made["frequencies"] = self.keys.frequencies[: rotary // 2]
        # Rounding costs least when a feature's variance goes with the root of its worth.
        worth = spectrum.worth[:rank]
        scale = (worth / (worth.mean() + TINY)).clamp(min=1e-4) ** 0.25
        # Softmax ignores the keys' mean, and the values' moves to the output.
        mean = self.value_mean.repeat_interleave(self.heads // len(self.value_mean), 0).flatten()
        return made | {
            "qkv.weight": torch.cat([to_q, down * scale[:, None]]),
            "qkv.bias": torch.cat([q_bias, -down @ self.mean * scale]),
            "expand.weight": up / scale,
            "out.weight": old["out.weight"],
            "out.bias": F.linear(mean, old["out.weight"], old.get("out.bias")),
        }
