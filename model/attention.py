"""What every kind of attention offers, and MHA, GQA and MQA as one class."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from . import kernels
from .cache import KVBuffer, LayerState, Span
from .config import LayerSpec, ModelConfig, ModelError
from .layers import Linear
from .rope import Rotation, rotate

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

    def kept(self, context: int) -> int:
        return min(context, self.window or context)

    def elements(self, context: int) -> int:
        return self.per_token * self.kept(context) + self.fixed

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

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is None:
            return
        if not kind.isidentifier():
            raise ModelError(f"name a kind with letters, digits and underscores, not {kind!r}")
        if kind in PRESETS or (kind in ("grouped", "latent") and kind in ATTENTION):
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

    def forward(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        # Pruning can leave a layer no heads.
        y = self.mix(x, span, state).transpose(1, 2).flatten(2) if self.heads else x[..., :0]
        out: Tensor = self.out(y)
        return out

    def cache_shape(self) -> tuple[int, int, int]:
        """(parts, heads, features) for each token. `new_state` and `cost` default to that."""
        raise ModelError(f"attn={self.kind} must define new_state and cost")

    def new_state(self, batch: int, capacity: int) -> LayerState:
        """What `mix` remembers of up to `capacity` tokens in each of `batch` rows."""
        parts, heads, features = self.cache_shape()
        # Zeros, because a masked slot still meets a weight of 0, and 0 × NaN is NaN.
        return KVBuffer(self.zeros(parts, batch, heads, capacity, features))

    def cost(self) -> Cost:
        pair = 2 * self.heads * (self.key_dim + self.head_dim)
        return Cost(per_token=math.prod(self.cache_shape()), flops_per_pair=pair)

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


class GroupedAttention(Attention, kind="grouped"):
    """MHA, GQA and MQA differ in the number of KV heads alone."""

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.kv_heads = len(self.groups)
        self.even = len(set(self.groups)) == 1
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.qkv = Linear(config.width, config.bias, q=queries, k=keys, v=keys)
        self.out = Linear(queries, config.bias, out=config.width)

    def cache_shape(self) -> tuple[int, int, int]:
        return 2, self.kv_heads, self.head_dim

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, d), keys and values (B, G, T, d) for x (B, T, D)."""
        H, G = self.heads, self.kv_heads
        qkv = self.qkv(x).view(*x.shape[:2], H + 2 * G, self.head_dim)
        qk, v = qkv.split_with_sizes([H + G, G], 2)
        q, k = rotate(qk, rotation).split_with_sizes([H, G], 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, k, v = self.project(x, span.rotation)
        if state is not None:
            k, v = state.extend(span, k, v)
        if self.even:
            return attend(q, k, v, span.mask, self.scale, self.training)
        groups = zip(q.split(list(self.groups), 1), k.split(1, 1), v.split(1, 1), strict=True)
        return torch.cat([attend(*qkv, span.mask, self.scale, self.training) for qkv in groups], 1)
