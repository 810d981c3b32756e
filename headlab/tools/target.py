"""The model that a study stands in for, and how a layout carries over from one size to another."""

from dataclasses import dataclass, replace
from functools import lru_cache

from headlab.model import (
    UNQUANTISED,
    Cost,
    LayerSpec,
    Layout,
    ModelConfig,
    attention_class,
    divisors,
    layer_costs,
)

ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    head_dim: int
    context: int

    def __str__(self) -> str:
        return f"{self.layers} layers of width {self.width:,} at a context of {self.context:,}"

    def parse(self, name: str) -> Layout:
        return Layout.parse(name, self.width, self.heads, head_dim=self.head_dim)

    def carry(self, layout: Layout, to: "Size") -> Layout:
        """The layout of the same ratios: KV heads to heads, window to context, latent to width."""
        ratios = to.heads / layout.heads, to.head_dim / layout.head_dim, to.context / self.context
        pattern = []
        for spec in layout.pattern:
            share = (spec.kv_heads or layout.kv_heads or 1) * to.heads / layout.heads
            kv_heads = min(divisors(to.heads), key=lambda n: abs(n - share))
            options = attention_class(spec.kind).scaled(dict(spec.options), *ratios)
            pattern.append(LayerSpec(spec.kind, options, kv_heads))
        return Layout(tuple(pattern), to.width, to.heads, None, to.head_dim)


@dataclass(frozen=True)
class Target:
    size: Size
    cache_budget: int  # bytes, for all rows
    batch: int = 1
    dtype: str = "bf16"
    cache_bits: int | None = None

    def cache_bytes(self, layout: Layout) -> int:
        """Of all rows, for a layout that has this size's heads."""
        bits = None if self.cache_bits == UNQUANTISED else self.cache_bits
        packed = (replace(cost, bits=bits) for cost in costs(layout, self.size.layers))
        row = sum(cost.nbytes(self.size.context, ITEM_BYTES[self.dtype]) for cost in packed)
        return self.batch * row


@lru_cache(maxsize=1024)
def costs(layout: Layout, layers: int) -> list[Cost]:
    return layer_costs(ModelConfig(1, 1, layers, **vars(layout)))
