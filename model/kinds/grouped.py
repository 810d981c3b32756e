"""MHA, GQA and MQA. They differ in the number of KV heads alone."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..attention import Attention, Cost, attend
from ..cache import LayerState, Span
from ..config import ModelConfig
from ..errors import LIMITS, ModelError, require_range
from ..layers import Linear, RMSNorm
from ..layout import LayerSpec
from ..rope import Rotation, rotate
from ..window import Ring, attend_window, window_mask


@dataclass(frozen=True)
class SoftmaxOptions:
    window: int | None = None  # a token sees this many, itself included
    full_every: int | None = None  # K: layers K - 1, 2K - 1, … have no window
    share: int | None = None  # K: each run of K layers of one type uses its first layer's K and V
    qk_norm: bool = False  # RMSNorm on each head's query and key, before RoPE
    gate: bool = False  # a sigmoid gate on the heads' output

    def __post_init__(self) -> None:
        require_range(self, "window", LIMITS["context"])
        require_range(self, "full_every", LIMITS["layers"])
        require_range(self, "share", LIMITS["layers"])


class GroupedAttention(Attention, kind="grouped", capturable=True):
    Options: ClassVar[type[Any]] = SoftmaxOptions

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        # A subclass may have replaced the options with its own.
        options = self.options if isinstance(self.options, SoftmaxOptions) else SoftmaxOptions()
        self.window, self.reads_mask = options.window, options.window is None
        self.owner = find_owner(config, layer, options.share or 1)
        self.shares_kv, self.borrows_kv = (options.share or 1) > 1, self.owner != layer
        self.cache_bits = config.bits(self.owner)
        self.kv_heads = len(self.groups)
        self.own_kv_heads = 0 if self.borrows_kv else self.kv_heads
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q": queries} if self.borrows_kv else {"q": queries, "k": keys, "v": keys}
        self.qkv = Linear(config.width, config.bias or config.qkv_bias, **parts)
        self.out = Linear(queries, config.bias, out=config.width)
        self.qk_norm, self.gated = options.qk_norm, options.gate
        if self.qk_norm:
            self.q_norm = RMSNorm(self.head_dim, config.norm_eps)
            self.k_norm = None if self.borrows_kv else RMSNorm(self.head_dim, config.norm_eps)
        if self.gated:
            self.gate = Linear(config.width, config.bias, gate=queries)

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, d), and its own keys and values (B, G, T, d), for x (B, T, D)."""
        H, G = self.heads, self.own_kv_heads
        qkv = self.qkv(x).view(*x.shape[:2], H + 2 * G, self.head_dim)
        qk, v = qkv.split_with_sizes([H + G, G], 2)
        if self.qk_norm:
            q, k = qk.split_with_sizes([H, G], 2)
            qk = torch.cat([self.q_norm(q), self.k_norm(k) if self.k_norm else k], 2).type_as(v)
        q, k = rotate(qk, rotation).split_with_sizes([H, G], 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, k, v = self.project(x, span.rotation)
        if state is not None and not self.borrows_kv:
            k, v = state.extend(span, k, v)
        if span.shared is not None:
            if not self.borrows_kv:
                span.shared[:] = k, v
            k, v = span.shared
        if len(set(self.groups)) == 1:
            y = self.attend_groups(q, k, v, span)
        else:  # pruning has left groups of several sizes
            groups = zip(q.split(list(self.groups), 1), k.split(1, 1), v.split(1, 1), strict=True)
            y = torch.cat([self.attend_groups(*qkv, span) for qkv in groups], 1)
        if self.gated:
            y = y * self.gate(x).sigmoid().unflatten(2, (self.heads, -1)).transpose(1, 2)
        return y

    def attend_groups(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        if self.window and q.size(2) > 1:
            return attend_window(q, k, v, span.positions, self.window, self.scale, self.training)
        # A ring fills from slot 0 too.
        mask = span.causal_mask(k.size(2)) if self.window else span.mask
        return attend(q, k, v, mask, self.scale, self.training)

    def query_key_mask(self, x: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        """What the softmax weights come from, for the arguments of an uncached `forward`."""
        q, k, v = self.project(x, span.rotation)
        if self.quantiser:
            k, _ = self.quantiser.extend(span, k, v)
        mask = window_mask(span.positions, 0, self.cost().kept(x.size(1)))
        return q, span.shared[0] if span.shared else k, mask

    def cache_shape(self) -> tuple[int, int, int]:
        return 2, self.own_kv_heads, self.head_dim

    def new_state(self, batch: int, capacity: int) -> LayerState:
        if self.window:
            return self.new_buffer(Ring, batch, min(capacity, self.window))
        return super().new_state(batch, capacity)

    def cost(self) -> Cost:
        borrowed = 2 * self.kv_heads * self.head_dim if self.borrows_kv else 0
        return replace(super().cost(), window=self.window, borrowed=borrowed)

    @classmethod
    def pattern(cls, options: Any) -> tuple[LayerSpec, ...]:
        if not (isinstance(options, SoftmaxOptions) and options.full_every):
            return super().pattern(options)
        if not options.window:
            raise ModelError(
                "full_every needs a window for the other layers. Give one, or leave full_every out"
            )
        local = replace(options, full_every=None)
        full = replace(local, window=None)
        return (cls.spec(local),) * (options.full_every - 1) + (cls.spec(full),)

    @classmethod
    def scaled(
        cls, options: dict[str, Any], heads: float, head_dim: float, window: float
    ) -> dict[str, Any]:
        if options.get("window"):
            options["window"] = max(1, round(options["window"] * window))
        return options


def find_owner(config: ModelConfig, layer: int, share: int) -> int:
    """The layer whose K and V this one reads: the first of its run of `share` like layers."""
    if share == 1:
        return layer
    alike = [n for n in range(layer + 1) if config.spec(n) == config.spec(layer)]
    owner = alike[(len(alike) - 1) // share * share]
    if len(config.group_sizes(owner)) != len(config.group_sizes(layer)):
        raise ModelError(
            f"layers {owner} and {layer} share K and V, so they need the same number of KV heads"
        )
    return owner
