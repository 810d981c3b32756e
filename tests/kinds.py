"""Two kinds of attention that headlab's source knows nothing of, written as a user would."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from headlab.model import Attention, Cost, GroupedAttention, LayerSpec, LayerState, attend


class Retention(Attention, kind="recurrent"):
    """Linear attention with decay, made of plain torch modules and buffers."""

    @dataclass(frozen=True)
    class Options:
        decay: float = 0.9

    def __init__(self, config, layer):
        super().__init__(config, layer)
        inner = self.heads * self.head_dim
        self.qkv, self.out = nn.Linear(config.width, 3 * inner), nn.Linear(inner, config.width)
        self.register_buffer("gain", 0.5 + torch.rand(self.head_dim), persistent=False)
        self.register_buffer("order", torch.randperm(self.head_dim))

    def new_state(self, batch, capacity):
        return LayerState(self.zeros(batch, self.heads, self.head_dim, self.head_dim))

    def cost(self):
        size = self.heads * self.head_dim**2
        return Cost(fixed=size, flops_per_token=4 * size)

    def mix(self, x, span, state):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = (q * self.gain).tanh(), k[..., self.order].tanh() * self.scale
        decay, t = self.options.decay, torch.arange(x.size(1), device=x.device)
        y = ((q @ k.mT) * (decay ** (t[:, None] - t).abs()).tril().type_as(q)) @ v
        if state is not None:
            (memory,) = state.tensors
            y = y + (decay ** (t + 1))[:, None].type_as(q) * (q @ memory)
            faded = k * (decay ** t.flip(0))[:, None].type_as(q)
            memory.mul_(decay ** x.size(1)).add_(faded.mT @ v)
        return y


class Ring(GroupedAttention, kind="alternate"):
    """A window in every other layer. Position p lies in slot p % window."""

    @dataclass(frozen=True)
    class Options:
        window: int = 5

    @classmethod
    def pattern(cls, options):
        return (*super().pattern(options), LayerSpec("grouped"))

    def new_state(self, batch, capacity):
        shape = batch, min(capacity, self.options.window), self.kv_heads, self.head_dim
        return LayerState(self.zeros(*shape), self.zeros(*shape))

    def cost(self):
        return replace(super().cost(), window=self.options.window)

    def mix(self, x, span, state):
        q, k, v = self.project(x, span.rotation)
        at = key_at = span.positions.expand(len(x), -1)
        if state is not None:
            size, new = state.tensors[0].size(1), (k, v)
            newest = at[:, :1] - 1
            held_at = newest - (newest - torch.arange(size, device=x.device)) % size
            key_at = torch.cat([held_at, at], 1)
            k, v = (
                torch.cat([a.transpose(1, 2), b], 2)
                for a, b in zip(state.tensors, new, strict=True)
            )
            rows = torch.arange(len(x), device=x.device)[:, None]
            for ring, part in zip(state.tensors, new, strict=True):
                ring[rows, at[:, -size:] % size] = part.transpose(1, 2)[:, -size:].type_as(ring)
        back = at[:, None, :, None] - key_at[:, None, None]
        sees = (back >= 0) & (back < self.options.window) & (key_at >= 0)[:, None, None]
        return attend(q, k, v, sees, self.scale)
