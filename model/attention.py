"""What every kind of attention offers, and MHA, GQA and MQA as one class."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from . import kernels
from .cache import KVBuffer, LayerState, Span
from .config import BUILT_IN, Bits, LayerSpec, ModelConfig, ModelError
from .layers import Linear, RMSNorm
from .layout import Layout
from .quantise import Packed, Quantiser, row_bytes
from .rope import Rotation, rotate
from .window import Ring, attend_window, window_mask

ATTENTION: dict[str, type["Attention"]] = {}
PRESETS = ("mha", "gqa", "mqa", "mla")  # what `attn=` calls the two classes that come built in


@dataclass(frozen=True)
class Cost:
    """What one layer needs for one row, besides its weights."""

    per_token: int = 0  # elements cached for each token
    fixed: int = 0  # elements of state, whatever the length
    window: int | None = None  # the most tokens that it keeps and attends to
    flops_per_pair: int = 0  # of a query token and a key token
    flops_per_token: int = 0  # other work; products with its weights are counted for it
    borrowed: int = 0  # elements for each token that it reads from an earlier layer's cache
    fixed_fp32: int = 0  # how many of `fixed` stay fp32 in a 16-bit model
    vector: int = 0  # elements in each key, value or latent; 0 where none can be quantised
    bits: Bits | None = None  # for each of those, if quantised

    def kept(self, context: int) -> int:
        return min(context, self.window or context)

    def elements(self, context: int) -> int:
        return self.per_token * self.kept(context) + self.fixed

    def packed(self, elements: int, itemsize: int) -> int:
        """The bytes of one token's elements. Quantised, they include the scales."""
        if not (self.bits and self.vector):
            return elements * itemsize
        bits = self.bits if isinstance(self.bits, tuple) else (self.bits,)
        return elements // self.vector * sum(row_bytes(self.vector, b) for b in bits) // len(bits)

    def nbytes(self, context: int, itemsize: int) -> int:
        state = self.fixed * itemsize + self.fixed_fp32 * (4 - itemsize)
        return self.packed(self.per_token, itemsize) * self.kept(context) + state

    def bytes_read(self, context: int, itemsize: int) -> int:
        """By one decoding step. Sharing K and V saves memory, and no reading."""
        borrowed = self.packed(self.borrowed, itemsize) * self.kept(context)
        return self.nbytes(context, itemsize) + borrowed

    def flops(self, context: int) -> int:
        """For a token that attends to a full context."""
        return self.flops_per_pair * self.kept(context) + self.flops_per_token


@dataclass(frozen=True)
class NoOptions:
    pass


class Attention(nn.Module):
    """`class Mine(Attention, kind="mine")` makes `attn=mine`. docs/extending.md is the guide."""

    kind: ClassVar[str]
    Options: ClassVar[type[Any]] = NoOptions  # a dataclass; its fields become `attn.*` settings
    out: nn.Module  # reads the heads side by side, (B, T, H * d)
    project: Callable[..., tuple[Tensor, Tensor, Tensor]]  # a softmax kind's Q, K and V
    reads_mask = True  # `span.mask` is built only if some layer wants it
    shares_kv = borrows_kv = False  # it is in a run of layers with one K and V; and not the first

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is None:
            return
        if not kind.isidentifier():
            raise ModelError(f"name a kind with letters, digits and underscores, not {kind!r}")
        if kind in PRESETS or (kind in BUILT_IN and kind in ATTENTION):
            raise ModelError(f"the kind {kind!r} is built in. Give yours another name")
        cls.kind, ATTENTION[kind] = kind, cls

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.options = self.make_options(**config.spec(layer).options)
        self.groups = config.group_sizes(layer)
        self.heads = sum(self.groups)
        self.head_dim = config.head_dim
        self.key_dim = config.head_dim + (config.rope_dim or 0)
        self.scale: float = self.key_dim**-0.5
        self.cache_bits = config.bits(layer)
        self.quantiser: Quantiser | None = None

    @classmethod
    def make_options(cls, **values: Any) -> Any:
        try:
            return cls.Options(**values)
        except (TypeError, ValueError) as error:
            raise ModelError(f"the options of attn={cls.kind}: {error}") from None

    @classmethod
    def pattern(cls, options: Any) -> tuple[LayerSpec, ...]:
        """The layers that this kind stands for, repeated up the model."""
        return (LayerSpec(cls.kind, asdict(options)),)

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        """Each head's output (B, H, T, d) for x (B, T, D). It updates `state`, if given one."""
        raise NotImplementedError

    def forward(self, x: Tensor, span: Span, state: LayerState | Quantiser | None) -> Tensor:
        state = self.quantiser if state is None else state  # the same rounding, with no cache
        # Pruning can leave a layer no heads.
        y = self.mix(x, span, state).transpose(1, 2).flatten(2) if self.heads else x[..., :0]
        out: Tensor = self.out(y)
        return out

    def query_key_mask(self, x: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        """What the softmax weights come from, for the arguments of an uncached `forward`."""
        q, k, v = self.project(x, span.rotation)
        if self.quantiser and len(self.quantiser.codecs) == 2:  # a latent's `project` has rounded
            k, _ = self.quantiser.extend(span, k, v)
        mask = window_mask(span.positions, 0, self.cost().kept(x.size(1)))
        return q, span.shared[0] if span.shared else k, mask

    def cache_shape(self) -> tuple[int, int, int]:
        """(parts, heads, features) for each token. `new_state` and `cost` default to that."""
        raise ModelError(f"attn={self.kind} must define new_state and cost")

    def new_state(self, batch: int, capacity: int) -> LayerState:
        """What `mix` remembers of up to `capacity` tokens in each of `batch` rows."""
        return self.new_buffer(KVBuffer, batch, capacity)

    def new_buffer(self, kind: type[KVBuffer], batch: int, slots: int) -> LayerState:
        if self.quantiser:
            return Packed(self.quantiser, kind, batch, slots)
        parts, heads, features = self.cache_shape()
        # Zeros, because a masked slot still meets a weight of 0, and 0 × NaN is NaN.
        return kind(self.zeros(parts, batch, heads, slots, features))

    def cost(self) -> Cost:
        pair = 2 * self.heads * (self.key_dim + self.head_dim)
        shape = self.cache_shape()
        return Cost(math.prod(shape), flops_per_pair=pair, vector=shape[2], bits=self.cache_bits)

    def zeros(self, *shape: int) -> Tensor:
        """On this layer's device, in its precision."""
        return next(self.parameters()).new_zeros(shape)


def attention_class(kind: str) -> type[Attention]:
    if kind not in ATTENTION:
        raise ModelError(
            f"there is no attention {kind!r} among {list(ATTENTION)}. "
            "Name the file that defines it: HEADLAB_PLUGINS=my_attention.py"
        )
    return ATTENTION[kind]


def make_quantiser(attention: Attention) -> Quantiser | None:
    """None for a layer that keeps nothing for each token."""
    if not ((bits := attention.cache_bits) and attention.cost().per_token):
        return None
    ours = Attention.new_state, GroupedAttention.new_state
    if type(attention).new_state not in ours or not attention.cost().bits:
        raise ModelError(
            f"attn={attention.kind} has its own new_state or cost, so it cannot be quantised. "
            "Leave out --cache-bits, or have the kind define cache_shape and use state.extend"
        )
    parts, heads, features = attention.cache_shape()
    each = bits if isinstance(bits, tuple) else (bits,) * parts
    if len(each) != parts:
        raise ModelError("this model does not cache K and V apart: give --cache-bits one number")
    return Quantiser(heads, features, each)


def with_attention(config: ModelConfig, kind: str, /, **options: Any) -> ModelConfig:
    """The same shape with a registered kind of attention, as `attn=KIND attn.OPTION=…` gives."""
    chosen = attention_class(kind)
    return replace(config, attention=kind, pattern=chosen.pattern(chosen.make_options(**options)))


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, training: bool = False
) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, S, d).

    `mask` (B or 1, 1, T, S) is true where a query sees a key. None is causal, where T is S or 1.
    """
    B, H, T, d = q.shape
    if T == 1:
        # A group's heads become the rows of one query, so that its keys are read once.
        y = kernels.decode_attention(q.reshape(B, k.size(1), -1, d), k, v, mask, scale)
        return y.reshape(B, H, 1, -1)
    if mask is None:
        return kernels.causal_attention(q, k, v, scale, training)
    return kernels.fused_attention(q, k, v, mask, scale)


def attend_latent(q: Tensor, latent: Tensor, span: Span, state: Any, scale: float) -> Tensor:
    """Cache a latent (B, 1, T, c), and attend with q (B, H, T, c) over all as keys and values."""
    if not isinstance(state, Packed):
        (seen,) = state.extend(span, latent)
        return attend(q, seen, seen, span.mask, scale)
    # Turning the query and the sum spares a c × c product for each cached token.
    (codec,), (seen,) = state.codecs, state.store(span, latent)
    return codec.restore(attend(q @ codec.inverse.mT, seen, seen, span.mask, scale))


class GroupedAttention(Attention, kind="grouped"):
    """MHA, GQA and MQA differ in the number of KV heads alone. layout.py has their options."""

    Options: ClassVar[type[Any]] = Layout

    def __init_subclass__(cls, kind: str | None = None) -> None:
        # Its own `mix` might ignore them, so a subclass must ask for these options by name.
        if GroupedAttention in cls.__bases__ and cls.Options is Layout:
            cls.Options = vars(cls).get("Options", NoOptions)
        super().__init_subclass__(kind)

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        layout = self.options if isinstance(self.options, Layout) else Layout()
        self.layout, self.shares_kv = layout.for_layer(layer), layout.shares
        self.borrows_kv = layout.owner(config, layer) != layer
        self.cache_bits = config.bits(layout.owner(config, layer))
        self.reads_mask = self.layout.window is None
        self.kv_heads = len(self.groups)
        self.own_kv_heads = 0 if self.borrows_kv else self.kv_heads
        self.even = len(set(self.groups)) == 1
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        parts = {"q": queries} if self.borrows_kv else {"q": queries, "k": keys, "v": keys}
        self.qkv = Linear(config.width, config.bias or config.qkv_bias, **parts)
        self.out = Linear(queries, config.bias, out=config.width)
        if layout.qk_norm:
            self.q_norm = RMSNorm(self.head_dim, config.norm_eps)
            self.k_norm = None if self.borrows_kv else RMSNorm(self.head_dim, config.norm_eps)
        if layout.gate:
            self.gate = Linear(config.width, config.bias, gate=queries)

    @classmethod
    def pattern(cls, options: Any) -> tuple[LayerSpec, ...]:
        values = asdict(options)
        if type(options) is Layout:  # what is off is not saved
            values = {name: value for name, value in values.items() if value}
        return (LayerSpec(cls.kind, values),)

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, d), and its own keys and values (B, G, T, d), for x (B, T, D)."""
        H, G = self.heads, self.own_kv_heads
        qkv = self.qkv(x).view(*x.shape[:2], H + 2 * G, self.head_dim)
        qk, v = qkv.split_with_sizes([H + G, G], 2)
        if self.layout.qk_norm:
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
        if self.even:
            y = self.attend_groups(q, k, v, span)
        else:
            groups = zip(q.split(list(self.groups), 1), k.split(1, 1), v.split(1, 1), strict=True)
            y = torch.cat([self.attend_groups(*qkv, span) for qkv in groups], 1)
        if self.layout.gate:
            y = y * self.gate(x).sigmoid().unflatten(2, (self.heads, -1)).transpose(1, 2)
        return y

    def attend_groups(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        window = self.layout.window
        if window and q.size(2) > 1:
            return attend_window(q, k, v, span.positions, window, self.scale, self.training)
        mask = span.causal_mask(k.size(2)) if window else span.mask  # a ring fills from slot 0 too
        return attend(q, k, v, mask, self.scale, self.training)

    def cache_shape(self) -> tuple[int, int, int]:
        return 2, self.own_kv_heads, self.head_dim

    def new_state(self, batch: int, capacity: int) -> LayerState:
        if self.layout.window:
            return self.new_buffer(Ring, batch, min(capacity, self.layout.window))
        return super().new_state(batch, capacity)

    def cost(self) -> Cost:
        borrowed = 2 * self.kv_heads * self.head_dim if self.borrows_kv else 0
        return replace(super().cost(), window=self.layout.window, borrowed=borrowed)
