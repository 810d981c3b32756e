"""All that `plan` needs to know of a model, and what follows from it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from headlab.model import UNQUANTISED, Attention, Bits, Cost, default_kv_heads, default_latent_sizes

KINDS = ("mha", "gqa", "mqa", "mla")


@dataclass(frozen=True)
class Layer:
    """One attention layer."""

    kind: str
    heads: int
    kv_heads: int | None  # None for MLA, and for a kind that has none
    head_dim: int
    cost: Cost
    weights: int  # in its matrices
    vectors: int = 0  # in its norms, and the biases other than the output's

    def with_window(self, window: int | None) -> "Layer":
        return replace(self, cost=replace(self.cost, window=window))

    def with_bits(self, bits: Bits | None) -> "Layer":
        return replace(self, cost=replace(self.cost, bits=bits))


def of_module(attention: Attention, kind: str, output_bias: int = 0) -> Layer:
    """Read off the real module, so that pruned layers and new kinds come out right."""
    weights = sum(p.numel() for p in attention.parameters() if p.ndim > 1)
    vectors = sum(p.numel() for p in attention.parameters()) - weights - output_bias
    kv_heads, cost = getattr(attention, "kv_heads", None), attention.cost()
    return Layer(kind, attention.heads, kv_heads, attention.head_dim, cost, weights, vectors)


def grouped_kind(heads: int, kv_heads: int | None) -> str:
    return "mha" if kv_heads == heads else "mqa" if kv_heads == 1 else "gqa"


def grouped(
    width: int, heads: int, kv_heads: int, head_dim: int, bias: bool, value_dim: int | None = None
) -> Layer:
    value_dim = value_dim or head_dim
    kind = grouped_kind(heads, kv_heads)
    cached, mixing = kv_heads * (head_dim + value_dim), heads * (head_dim + value_dim)
    biases = bias * (heads * head_dim + cached)
    cost = Cost(per_token=cached, flops_per_pair=2 * mixing, vector=math.gcd(head_dim, value_dim))
    return Layer(kind, heads, kv_heads, head_dim, cost, width * (mixing + cached), biases)


def latent(
    width: int,
    heads: int,
    head_dim: int,
    latent_dim: int,
    rope_dim: int,
    value_dim: int | None = None,
    query_rank: int = 0,  # 0: queries are not compressed
    bias: bool = False,
) -> Layer:
    value_dim = value_dim or head_dim
    cached, queries = latent_dim + rope_dim, heads * (head_dim + rope_dim)
    weights = query_rank * (width + queries) if query_rank else width * queries
    weights += width * cached + latent_dim * heads * (head_dim + value_dim)
    weights += heads * value_dim * width
    cost = Cost(per_token=cached, flops_per_pair=2 * (queries + heads * value_dim), vector=cached)
    vectors = latent_dim + query_rank + bias * (queries + cached)
    return Layer("mla", heads, None, head_dim, cost, weights, vectors)


def layout_notes(layers: Sequence[Layer], total: int) -> list[str]:
    windows = Counter(layer.cost.window for layer in layers if not layer.cost.borrowed)
    notes = [
        f"{n} of {total} layers keep only the last {w:,} tokens." for w, n in windows.items() if w
    ]
    if n := sum(layer.cost.borrowed > 0 for layer in layers):
        notes.append(
            f"{n} of {total} layers read an earlier layer's cache. In the other rows none do."
        )
    if n := sum(layer.kind == "delta" for layer in layers):
        notes.append(f"{n} of {total} layers are linear. Their state is fixed, and mostly fp32.")
    return notes


@dataclass(frozen=True)
class Parameters:
    """The size of a part of a model."""

    params: int
    multiplied: int  # the weights that each token is multiplied by
    idle: int = 0  # the parameters of the experts that a token does not visit


@dataclass(frozen=True)
class Shape:
    layers: tuple[Layer, ...]  # those that have a cache, or had one before pruning
    width: int = 0  # 0: not known
    bias: bool = False  # on Q, K and V
    context: int | None = None
    non_attention: Parameters | None = None  # None: it cannot be counted, and the notes say why
    notes: tuple[str, ...] = ()
    unverified: str | None = None  # what no test holds to a real cache

    @property
    def kind(self) -> str:
        shared = ["shared"] * any(layer.cost.borrowed for layer in self.layers)
        return "+".join([*dict.fromkeys(layer.kind for layer in self.layers), *shared])

    @property
    def quantised(self) -> bool:
        return any(layer.cost.bits for layer in self.layers)

    @property
    def params(self) -> int | None:
        attention = sum(layer.weights + layer.vectors for layer in self.layers)
        return self.non_attention.params + attention if self.non_attention else None

    def flops_per_token(self, context: int) -> int | None:
        """Forward, for a token that attends to a full context."""
        attention = sum(2 * layer.weights + layer.cost.flops(context) for layer in self.layers)
        return 2 * self.non_attention.multiplied + attention if self.non_attention else None

    def cache_bytes(self, context: int, itemsize: int) -> int:
        """Of one row, with windows applied and fixed states included."""
        return sum(layer.cost.nbytes(context, itemsize) for layer in self.layers)

    def with_bits(self, bits: int) -> "Shape":
        packed = None if bits == UNQUANTISED else bits
        layers = tuple(layer.with_bits(packed) for layer in self.layers)
        note = f"The cache is at {bits} bits, with a 16-bit scale for each 32 elements."
        return replace(self, layers=layers, notes=self.notes + (note,) * bool(packed))

    def as_kind(self, kind: str) -> "Shape | None":
        """The same query heads and MLP under another kind of attention. None if there is none."""
        layers = []
        softmax = next((layer for layer in self.layers if layer.kind in KINDS), None)
        for layer in self.layers:
            if layer.kind == "delta":  # whose heads are not the model's query heads
                layer = softmax or layer
            heads, d = layer.heads, layer.head_dim
            if not heads:  # pruned away
                continue
            if kind == "mla":
                new = latent(self.width, heads, d, *default_latent_sizes(heads, d), bias=self.bias)
            else:
                own = layer.kv_heads or heads
                shared = own if layer.kind == "gqa" or 1 < own < heads else default_kv_heads(heads)
                kv_heads = {"mha": heads, "gqa": shared, "mqa": 1}[kind]
                new = grouped(self.width, heads, kv_heads, d, self.bias)
            new = new.with_bits(layer.cost.bits)
            # A window is part of a user's own kind, and goes with it.
            layers.append(new.with_window(layer.cost.window) if layer.kind in KINDS else new)
        found = replace(self, layers=tuple(layers))
        return found if kind in found.kind else None
