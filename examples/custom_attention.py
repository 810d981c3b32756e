"""A kind of attention of your own: a sliding window. docs/extending.md walks through it.

HEADLAB_PLUGINS=examples/custom_attention.py python train.py attn=example attn.window=16
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headlab.model import Cost, GroupedAttention, LayerState, Span, attend


class WindowAttention(GroupedAttention, kind="example"):
    @dataclass(frozen=True)
    class Options:
        window: int = 32  # a token sees this many, itself included

        def __post_init__(self) -> None:
            if self.window < 1:
                raise ValueError("window must be 1 or more")

    def new_state(self, batch: int, capacity: int) -> LayerState:
        shape = batch, self.kv_heads, min(capacity, self.options.window), self.head_dim
        return LayerState(self.zeros(*shape), self.zeros(*shape))  # the latest K and V, in order

    def cost(self) -> Cost:
        return replace(super().cost(), window=self.options.window)

    def mix(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        q, k, v = self.project(x, span.rotation)  # (B, H, T, d), (B, G, T, d), (B, G, T, d)
        held = 0
        if state is not None:
            keys, values = state.tensors
            held = keys.size(2)
            k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
            keys.copy_(k[:, :, -held:])
            values.copy_(v[:, :, -held:])
        query_at = span.positions[:, None, :, None]  # (B, 1, T, 1)
        key_at = query_at[:, :, :1] + torch.arange(-held, x.size(1), device=x.device)
        sees = (key_at >= 0) & (key_at <= query_at) & (key_at > query_at - self.options.window)
        return attend(q, k, v, sees, self.scale)
