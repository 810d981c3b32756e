"""What every kind of attention offers. The kinds themselves are in kinds/."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import UnionType
from typing import Any, ClassVar, get_args, get_type_hints

from torch import Tensor, nn

from .cache import KVBuffer, LayerState, Span
from .config import Bits, ModelConfig
from .errors import ModelError
from .fast import kernels
from .kinds import FILES, KINDS
from .layout import LayerSpec
from .names import LETTERS, PRESETS

BLOCK = 32  # the features of a quantised vector that share a scale
TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def row_bytes(features: int, bits: int) -> int:
    """Of one quantised vector, with its scales."""
    return math.ceil(features * bits / 8) + 2 * math.ceil(features / BLOCK)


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
    exact: int = 0  # tokens that it then holds a second time, in 16 bits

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

    @property
    def exact_bytes(self) -> int:
        return 2 * self.per_token * self.exact if self.bits else 0

    def nbytes(self, context: int, itemsize: int) -> int:
        state = self.fixed * itemsize + self.fixed_fp32 * (4 - itemsize) + self.exact_bytes
        return self.packed(self.per_token, itemsize) * self.kept(context) + state

    def bytes_read(self, context: int, itemsize: int) -> int:
        """By one decoding step. Sharing K and V saves memory, and no reading."""
        borrowed = self.packed(self.borrowed, itemsize) * self.kept(context)
        return self.nbytes(context, itemsize) + borrowed

    def flops(self, context: int) -> int:
        """For a token that attends to a full context."""
        return self.flops_per_pair * self.kept(context) + self.flops_per_token


@dataclass(frozen=True)
class Dimensions:
    layers: int
    width: int
    heads: int
    head_dim: int
    context: int


class Attention(nn.Module):
    """`class Mine(Attention, kind="mine")` makes `attn=mine`. docs/extending.md is the guide."""

    @dataclass(frozen=True)
    class NoOptions:
        pass

    Options: ClassVar[type[Any]] = NoOptions  # a dataclass; its fields become `attn.*` settings
    kind: ClassVar[str]
    capturable: ClassVar[bool]  # its step never branches on values, so a CUDA graph can replay it
    has_kv_heads: ClassVar[bool] = True  # whether `kv_heads` means anything to it
    adamw_modules: ClassVar[tuple[str, ...]] = ()  # linear layers that Muon must leave alone

    out: nn.Module  # reads the heads side by side, (B, T, H * d)
    reads_mask = True  # `span.mask` is built only if some layer wants it
    recent = 0  # the newest tokens, which its quantised cache keeps exact; see recent.py
    shares_kv = False  # whether it lends its K and V to later layers, or borrows them

    def __init_subclass__(cls, kind: str | None = None, capturable: bool = False) -> None:
        cls.capturable = capturable  # not inherited, since a subclass may add a branch
        if kind is None:
            return
        if not kind.isidentifier():
            raise ModelError(f"name a kind with letters, digits and underscores, not {kind!r}")
        if kind in PRESETS or (kind in FILES and not cls.__module__.endswith(f".kinds.{kind}")):
            raise ModelError(f"the kind {kind!r} is built in. Give yours another name")
        if taken := {option.name for option in fields(cls.Options)} & {"kind", *LETTERS.values()}:
            raise ModelError(f"names use {min(taken)!r}: rename that option of attn={kind}")
        cls.kind, KINDS[kind] = kind, cls

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.options = self.make_options(**config.spec(layer).options)
        self.layer = self.owner = layer  # the owner is the layer whose K and V it reads
        self.groups = config.group_sizes(layer)  # query heads for each KV head
        self.heads = sum(self.groups)
        self.head_dim = self.key_dim = config.head_dim
        self.rotary_dim = config.rotary_dim  # of `span.rotation`; 0 gives it None
        self.scale: float = self.key_dim**-0.5
        self.cache_bits = config.bits(layer)
        self.quantiser: Any = None  # see quantise.py

    # What a kind defines: `mix`, and either `cache_shape` or `new_state` with `cost`.

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        """Each head's output (B, H, T, d) for x (B, T, D). It updates `state`, if given one."""
        raise NotImplementedError

    def cache_shape(self) -> tuple[int, int, int]:
        """(parts, heads, features) for each token. `new_state` and `cost` default to that."""
        raise ModelError(f"attn={self.kind} must define cache_shape, or new_state and cost")

    def new_state(self, batch: int, capacity: int) -> LayerState:
        """What `mix` remembers of up to `capacity` tokens in each of `batch` rows."""
        return self.new_buffer(KVBuffer, batch, capacity)

    def cost(self) -> Cost:
        pair = 2 * self.heads * (self.key_dim + self.head_dim)
        shape = self.cache_shape()
        return Cost(math.prod(shape), flops_per_pair=pair, vector=shape[2], bits=self.cache_bits)

    # What it is given.

    def forward(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        state = self.quantiser if state is None else state  # the same rounding, with no cache
        # Pruning can leave a layer no heads.
        y = self.mix(x, span, state).transpose(1, 2).flatten(2) if self.heads else x[..., :0]
        out: Tensor = self.out(y)
        return out

    def new_buffer(self, buffer: type[KVBuffer], batch: int, slots: int) -> LayerState:
        if self.quantiser:
            packed: LayerState = self.quantiser.new_state(buffer, batch, slots)
            return packed
        parts, heads, features = self.cache_shape()
        # Zeros, because a masked slot still meets a weight of 0, and 0 × NaN is NaN.
        return buffer(self.zeros(parts, batch, heads, slots, features))

    def zeros(self, *shape: int) -> Tensor:
        """On this layer's device, in its precision."""
        return next(self.parameters()).new_zeros(shape)

    # How a `Layout` reads its options.

    @classmethod
    def make_options(cls, **values: Any) -> Any:
        hints = get_type_hints(cls.Options)
        try:
            return cls.Options(**{k: typed(k, v, hints.get(k)) for k, v in values.items()})
        except (TypeError, ValueError) as error:
            raise ModelError(f"the options of attn={cls.kind}: {error}") from None

    @classmethod
    def spec(cls, options: Any) -> LayerSpec:
        """One layer with these options. Those that are simply off are not written down."""
        values = {}
        for option in fields(options):
            value = getattr(options, option.name)
            if not (value is option.default and (value is None or value is False)):
                values[option.name] = value
        return LayerSpec(cls.kind, values)

    @classmethod
    def pattern(cls, options: Any) -> tuple[LayerSpec, ...]:
        """The layers that this kind stands for, repeated up the model."""
        return (cls.spec(options),)

    @classmethod
    def layer_options(cls) -> list[str]:
        """The options of its own layers, as against other layers of its `pattern`."""
        return [option.name for option in fields(cls.Options)]

    @classmethod
    def default_sizes(cls, options: Mapping[str, Any], heads: int, head_dim: int) -> dict[str, Any]:
        """Options that follow from the heads, and are saved though they were not given."""
        return {}

    @classmethod
    def scaled(cls, options: dict[str, Any], old: Dimensions, new: Dimensions) -> dict[str, Any]:
        """The options with which a layer of another size holds the same share of MHA's cache."""
        return options


def typed(name: str, value: object, hint: Any) -> object:
    """An option's value, if it has the type that its field declares."""
    types = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if type(value) in types or not TYPE_WORDS.keys() & set(types):
        return value
    if type(value) is int and float in types:
        return float(value)
    raise ValueError(f"{name} must be {TYPE_WORDS.get(types[0], hint)}, not {value!r}")


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, S, d).

    `mask` (B or 1, 1, T, S) is true where a query sees a key. None is causal, where T is S or 1.
    """
    B, H, T, d = q.shape
    if T == 1:
        # A group's heads become the rows of one query, so that its keys are read once.
        y = kernels.decode_attention(q.reshape(B, k.size(1), -1, d), k, v, mask, scale)
        return y.reshape(B, H, 1, -1)
    if mask is None:
        return kernels.causal_attention(q, k, v, scale)
    return kernels.fused_attention(q, k, v, mask, scale)
