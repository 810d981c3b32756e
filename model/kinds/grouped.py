"""MHA, GQA and MQA. They differ in the number of KV heads alone. The options are in softmax.py."""

from typing import Any

import torch
from torch import Tensor

from ..cache import Span
from ..config import ModelConfig
from ..errors import ModelError
from ..layers import RMSNorm
from ..rope import Rotation, rotate
from ..softmax import SoftmaxAttention


class GroupedAttention(SoftmaxAttention, kind="grouped", capturable=True):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.kv_heads = len(self.groups)
        self.own_kv_heads = 0 if self.borrows_kv else self.kv_heads
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.add_matrices(config, q=queries, **{} if self.borrows_kv else {"k": keys, "v": keys})
        if self.qk_norm:
            self.q_norm = RMSNorm(self.head_dim, config.norm_eps)
            self.k_norm = None if self.borrows_kv else RMSNorm(self.head_dim, config.norm_eps)
        if self.kind == "grouped" and self.cache_bits and not (self.window or self.shares_kv):
            self.recent = config.cache_recent
        if self.sinks is not None and len(set(self.groups)) > 1:
            raise ModelError("sink needs the same number of query heads for each KV head")

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, k, v = self.project(x, span.rotation, state)
        k, v = self.remember(span, state, k, v)  # (B, G, S, d)
        if len(set(self.groups)) == 1:
            y = self.attend_to(q, k, v, span)
        else:  # pruning has left groups of several sizes
            groups = zip(q.split(list(self.groups), 1), k.split(1, 1), v.split(1, 1), strict=True)
            y = torch.cat([self.attend_to(*qkv, span) for qkv in groups], 1)
        return self.apply_gate(y, x)

    def project(
        self, x: Tensor, rotation: Rotation | None, state: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, d), and its own keys and values (B, G, T, d), for x (B, T, D)."""
        H, G = self.heads, self.own_kv_heads
        qkv = self.projections(x, state).view(*x.shape[:2], H + 2 * G, self.head_dim)
        qk, v = qkv.split_with_sizes([H + G, G], 2)
        if self.qk_norm:
            q, k = qk.split_with_sizes([H, G], 2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k) if self.k_norm else k], 2).type_as(v)
        q, k = rotate(qk, rotation).split_with_sizes([H, G], 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def cache_shape(self) -> tuple[int, int, int]:
        return 2, self.own_kv_heads, self.head_dim
