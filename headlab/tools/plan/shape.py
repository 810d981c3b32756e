"""All that `plan` needs to know of a model, read off its modules."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import Tensor

from headlab.model import Attention, Cost, LayerSpec, Layout, ModelConfig, skeleton

KINDS = ("mha", "gqa", "mqa", "mla")


@dataclass(frozen=True)
class Parameters:
    """The size of a part of a model."""

    total: int
    multiplied: int  # the weights that each token is multiplied by
    idle: int = 0  # the parameters of the experts that a token does not visit

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Parameters":
        tensors = list(tensors)
        return cls(sum(t.numel() for t in tensors), sum(t.numel() for t in tensors if t.ndim > 1))


@dataclass(frozen=True)
class Layer:
    """One layer's attention."""

    kind: str
    heads: int
    kv_heads: int | None  # None for MLA, and for a kind that has none
    head_dim: int
    cost: Cost
    params: Parameters

    def with_cost(self, **changes: Any) -> "Layer":
        return replace(self, cost=replace(self.cost, **changes))


@dataclass(frozen=True)
class Shape:
    layers: tuple[Layer, ...]
    config: ModelConfig  # the model, or the nearest that headlab builds; flags change this one
    rest: Parameters | None  # outside attention; None if it cannot be counted
    context: int | None = None
    notes: tuple[str, ...] = ()
    unverified: str | None = None  # why the figures may be wrong

    @property
    def kind(self) -> str:
        shared = ["shared"] * any(layer.cost.borrowed for layer in self.layers)
        return "+".join([*dict.fromkeys(layer.kind for layer in self.layers), *shared])

    @property
    def params(self) -> int | None:
        attention = sum(layer.params.total for layer in self.layers)
        return self.rest.total + attention if self.rest else None

    def flops_per_token(self, context: int) -> int | None:
        """Forward, for a token that attends to a full context."""
        attention = sum(2 * a.params.multiplied + a.cost.flops(context) for a in self.layers)
        return 2 * self.rest.multiplied + attention if self.rest else None

    def cache_bytes(self, context: int, itemsize: int) -> int:
        """Of one row, with windows applied and fixed states included."""
        return sum(layer.cost.nbytes(context, itemsize) for layer in self.layers)

    def with_cost(self, **changes: Any) -> "Shape":
        """For the layers that read a cache of tokens."""
        layers = (
            layer.with_cost(**changes) if layer.cost.per_token or layer.cost.borrowed else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def as_kind(self, kind: str) -> "Shape | None":
        """The same query heads and MLP under another kind of attention. None if there is none."""
        layers = []
        for old in self.layers:
            heads, head_dim, cost = old.heads, old.head_dim, old.cost
            if old.kind == "delta":  # whose heads are not the model's query heads
                heads, head_dim = self.config.heads, self.config.head_dim
            if heads:  # unless they were all pruned
                usual = self.config.kv_heads if old.kind == "delta" else old.kv_heads
                kv_heads = usual if usual and 1 < usual < heads and not heads % usual else None
                new = plain_layer(self.config, kind, heads, kv_heads, head_dim)
                # A window is part of a user's own kind, and goes with it.
                window = cost.window if old.kind in KINDS else None
                layers.append(new.with_cost(bits=cost.bits, window=window))
        found = replace(self, layers=tuple(layers))
        return found if kind in found.kind else None


@cache
def plain_layer(
    like: ModelConfig, kind: str, heads: int, kv_heads: int | None, head_dim: int
) -> Layer:
    layout = Layout.parse(kind, like.width, heads, kv_heads, head_dim)
    config = replace(with_layout(like, layout), layers=1, cache_bits=())
    return read_layer(config, skeleton(config).attentions[0])


def with_layout(config: ModelConfig, layout: Layout) -> ModelConfig:
    """Less what belongs to the old layers. MLA takes no biases on Q, K and V alone."""
    qkv_bias = config.qkv_bias and all(spec.kind != "latent" for spec in layout.pattern)
    return replace(config, **vars(layout), groups=None, rope_features=None, qkv_bias=qkv_bias)


@cache
def kind_of(spec: LayerSpec, heads: int, kv_heads: int | None) -> str:
    return Layout((spec,), 1, heads, kv_heads, 2).kind


def read_layer(config: ModelConfig, attention: Attention) -> Layer:
    return Layer(
        kind_of(config.spec(attention.layer), config.heads, config.kv_heads),
        attention.heads,
        getattr(attention, "kv_heads", None),
        attention.head_dim,
        attention.cost(),
        Parameters.of(attention.parameters()),
    )


def from_model(config: ModelConfig, embeddings: bool = True) -> Shape:
    model = skeleton(config)
    layers = tuple(read_layer(config, attention) for attention in model.attentions)
    inside = {p for attention in model.attentions for p in attention.parameters()}
    rest = Parameters.of({*model.blocks.parameters(), *model.norm.parameters()} - inside)
    if embeddings:
        total = Parameters.of(set(model.parameters()) - inside).total
        rest = Parameters(total, rest.multiplied + model.head_weight.numel())
    return Shape(layers, config, rest, config.context)
