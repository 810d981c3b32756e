"""The options of softmax attention, which MHA, GQA, MQA and MLA have in common.

The longer ones are in conv.py, sinks.py and window.py, which a model without them never loads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .attention import Attention, Cost, Dimensions, attend
from .cache import LayerState, Span
from .config import ModelConfig
from .errors import LIMITS, MOST_TAPS, ModelError, require_range
from .layers import Linear
from .layout import LayerSpec

LEAST_WINDOW = 8  # `scaled` stops here: a shorter one would be little more than a convolution


@dataclass(frozen=True)
class SoftmaxOptions:
    window: int | None = None  # a token sees this many, itself included
    full_every: int | None = None  # K: layers K - 1, 2K - 1, … have no window
    share: int | None = None  # K: each run of K layers of one type uses its first layer's K and V
    qk_norm: bool = False  # RMSNorm on each head's query and key, before RoPE
    gate: bool = False  # a sigmoid gate on the heads' output
    conv: int | None = None  # N: Q, K and V each gain a convolution over their last N tokens
    sink: bool = False  # a learned logit for each head, which joins the softmax and has no value
    nope: bool = False  # no rotary positions

    def __post_init__(self) -> None:
        require_range(self, "window", LIMITS["context"])
        require_range(self, "full_every", LIMITS["layers"])
        require_range(self, "share", LIMITS["layers"])
        require_range(self, "conv", MOST_TAPS, least=2)


class SoftmaxAttention(Attention):
    """A kind's `mix` calls `projections`, `remember`, `attend_to` and `apply_gate`, in turn."""

    Options: ClassVar[type[Any]] = SoftmaxOptions

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        # A subclass may have replaced the options with its own.
        options = self.options if isinstance(self.options, SoftmaxOptions) else SoftmaxOptions()
        if options.nope and not config.rotary_dim:
            raise ModelError("nope leaves out RoPE, and block=gpt2 has none. Use block=llama")
        self.rotary_dim = 0 if options.nope else config.rotary_dim
        self.window, self.reads_mask = options.window, options.window is None
        self.owner = find_owner(config, layer, options.share or 1)
        self.shares_kv, self.borrows_kv = (options.share or 1) > 1, self.owner != layer
        self.cache_bits = config.bits(self.owner)
        self.qk_norm, self.gated, self.taps = options.qk_norm, options.gate, options.conv
        self.sinks = nn.Parameter(torch.zeros(self.heads)) if options.sink else None

    def add_matrices(self, config: ModelConfig, **parts: int) -> None:
        """`qkv`, with these rows for each of its parts, and what leads back to the width."""
        self.conv = None
        if self.taps:  # first, so that layouts with one seed start with the same taps for queries
            from .conv import ShortConv

            self.conv = ShortConv(sum(parts.values()), self.taps, residual=True)
        values = self.heads * self.head_dim
        self.qkv = Linear(config.width, config.bias or config.qkv_bias, **parts)
        self.out = Linear(values, config.bias, out=config.width)
        self.gate = Linear(config.width, config.bias, gate=values) if self.gated else None

    def projections(self, x: Tensor, state: Any) -> Tensor:
        """The parts of `qkv` side by side, (B, T, ·), for x (B, T, D)."""
        qkv: Tensor = self.qkv(x)
        return self.conv(qkv, getattr(state, "tail", None)) if self.conv else qkv

    def remember(self, span: Span, state: Any, *new: Tensor) -> tuple[Tensor, ...]:
        """Cache the new entries (B, G, T, ·), and return all that the queries may see."""
        if self.borrows_kv:
            return tuple(span.shared or ())
        seen = new if state is None else state.extend(span, *new)
        if span.shared is not None:
            span.shared[:] = seen
        return seen

    def attend_to(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        """Each head's output (B, H, T, d), through the window and with the sinks."""
        softmax: Callable[..., Tensor] = partial(attend, scale=self.scale)
        if self.sinks is not None:
            from .sinks import attend_with_sinks

            softmax = partial(attend_with_sinks, sinks=self.sinks, scale=self.scale)
        if self.recent:
            from .recent import attend_recent

            return attend_recent(q, k, v, span, self.recent, softmax)
        if self.window and q.size(2) > 1:
            from .window import attend_window

            return attend_window(q, k, v, span.positions, self.window, softmax)
        # A window's cache is shorter than the others, so it masks its own unfilled slots.
        return softmax(q, k, v, span.causal_mask(k.size(2)) if self.window else span.mask)

    def apply_gate(self, y: Tensor, x: Tensor) -> Tensor:
        if self.gate is None:
            return y
        gate: Tensor = self.gate(x).sigmoid().unflatten(2, (self.heads, -1))
        return y * gate.transpose(1, 2)

    def new_state(self, batch: int, capacity: int) -> LayerState:
        if self.window:
            from .window import Ring

            state = self.new_buffer(Ring, batch, min(capacity, self.window))
        else:
            state = super().new_state(batch, capacity)
        if self.conv:
            state.tail = self.zeros(batch, *self.conv.tail_shape)
        return state

    def cost(self) -> Cost:
        parts, _, features = self.cache_shape()
        borrowed = parts * len(self.groups) * features if self.borrows_kv else 0
        tail = math.prod(self.conv.tail_shape) if self.conv else 0
        exact = self.recent and 1 + self.recent
        cost = super().cost()
        return replace(cost, window=self.window, borrowed=borrowed, fixed=tail, exact=exact)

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
    def scaled(cls, options: dict[str, Any], old: Dimensions, new: Dimensions) -> dict[str, Any]:
        if window := options.get("window"):
            exact = round(window * new.context / old.context)
            options["window"] = max(exact, min(window, LEAST_WINDOW))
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
