"""All that `plan` needs to know of a model, read off its modules."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from headlab.model import UNQUANTISED, Cost, LayerSpec, Layout, ModelConfig, divisors, skeleton

KINDS = ("mha", "gqa", "mqa", "mla")
UNVERIFIED = "Warning: not verified"  # how a note starts when the figures may be wrong


class Parameters(NamedTuple):
    """The size of a part of a model."""

    total: int
    multiplied: int  # the weights that each token is multiplied by
    idle: int = 0  # the parameters of the experts that a token does not visit


def count(tensors: Collection[Tensor]) -> Parameters:
    matrices = (tensor.numel() for tensor in tensors if tensor.ndim > 1)
    return Parameters(sum(map(Tensor.numel, tensors)), sum(matrices))


@dataclass(frozen=True, kw_only=True)
class Layer(Cost):
    """One layer's attention: its cost, and what has that cost."""

    kind: str
    heads: int
    head_dim: int
    kv_heads: int | None = None  # None for MLA, and for a kind that has none
    params: Parameters


@dataclass
class Shape:
    layers: list[Layer]
    config: ModelConfig  # the model, or the nearest that headlab builds; flags change this one
    rest: Parameters | None  # outside attention; None if it cannot be counted
    context: int | None
    notes: list[str]
    indexer: int = 0  # elements for each token, in the keys of sparse attention's indexers
    window: int | None = None  # of all layers, by set_window

    @property
    def kind(self) -> str:
        kinds = "+".join(dict.fromkeys(layer.kind for layer in self.layers))
        return f"{kinds}+shared" if any(layer.borrowed for layer in self.layers) else kinds

    def cache_bytes(self, context: int, itemsize: int) -> int:
        """Of one row, with windows applied and fixed states included."""
        return sum(layer.nbytes(context, itemsize) for layer in self.layers)

    def set_window(self, window: int) -> None:
        """In the layers that read a cache of tokens."""
        self.window = window
        self.layers = [
            replace(layer, window=window) if layer.per_token or layer.borrowed else layer
            for layer in self.layers
        ]

    def set_bits(self, bits: int | None) -> None:
        """Also where nothing is rounded, since `as_kind` hands a layer's bits on."""
        bits = None if bits == UNQUANTISED else bits
        self.layers = [replace(layer, bits=bits) for layer in self.layers]

    def as_kind(self, kind: str) -> "Shape":
        """The same query heads and MLP under another kind of attention."""
        layers = []
        for old in self.layers:
            like = self.config if old.kind == "delta" else old  # DeltaNet has no query heads
            if like.heads:  # unless they were all pruned
                kv_heads = like.kv_heads if like.kv_heads in divisors(like.heads)[1:-1] else None
                new = plain_layer(self.config, kind, like.heads, kv_heads, like.head_dim)
                # A window is part of a user's own kind, and goes with it.
                window = old.window if old.kind in KINDS else self.window
                layers.append(replace(new, bits=old.bits, window=window))
        return replace(self, layers=layers, indexer=0)


@cache
def plain_layer(
    like: ModelConfig, kind: str, heads: int, kv_heads: int | None, head_dim: int
) -> Layer:
    layout = Layout.parse(kind, like.width, heads, kv_heads, head_dim)
    return from_model(replace(with_layout(like, layout), layers=1, cache_bits=())).layers[0]


def with_layout(config: ModelConfig, layout: Layout) -> ModelConfig:
    """Less what belongs to the old layers. MLA takes no biases on Q, K and V alone."""
    qkv_bias = config.qkv_bias and all(spec.kind != "latent" for spec in layout.pattern)
    return replace(config, **vars(layout), groups=None, rope_features=None, qkv_bias=qkv_bias)


@cache
def kind_of(spec: LayerSpec, heads: int, kv_heads: int | None) -> str:
    return Layout((spec,), 1, heads, kv_heads, 2).kind


def from_model(config: ModelConfig) -> Shape:
    """A vocabulary of 1 stands for one that is not known."""
    model = skeleton(config)
    layers, rest = [], set(model.parameters())
    for attention in model.attentions:
        rest -= (own := set(attention.parameters()))
        layer = Layer(
            **vars(attention.cost()),
            kind=kind_of(config.spec(attention.layer), config.heads, config.kv_heads),
            heads=attention.heads,
            head_dim=attention.head_dim,
            kv_heads=getattr(attention, "kv_heads", None),
            params=count(own),
        )
        layers.append(layer)
    blocks = count(rest & {*model.blocks.parameters(), *model.norm.parameters()})
    if config.vocab_size == 1:
        note = "Parameters and FLOPs are those of headlab's blocks, without the embeddings."
        return Shape(layers, config, blocks, None, [note])
    whole = Parameters(count(rest).total, blocks.multiplied + model.head_weight.numel())
    return Shape(layers, config, whole, config.context, [])
