"""The model that a study stands in for, and how a layout carries over from one size to another."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from headlab.layouts import layout_name
from headlab.model import UNQUANTISED, Cost, ModelConfig, layer_costs, with_attention

Layout = dict[str, Any]  # `attn.kind`, `kv_heads` and `attn.*`, as they are typed
CLASSES = {"mha": "grouped", "gqa": "grouped", "mqa": "grouped"}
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

    def cache_bytes(self, layout: Layout, itemsize: int = 2, bits: int | None = None) -> int:
        """Of one row."""
        packed = bits if bits != UNQUANTISED else None
        costs = islice(cycle(self.costs(layout)), self.layers)
        return sum(replace(cost, bits=packed).nbytes(self.context, itemsize) for cost in costs)

    def costs(self, layout: Layout) -> list[Cost]:
        """Read off the real modules. Built-in layouts repeat, so one period of them will do."""
        options = {k[5:]: v for k, v in layout.items() if k.startswith("attn.") and v is not None}
        kind = options.pop("kind")
        period = options.get("full_every") or options.get("share") or 1
        built_in = kind in (*CLASSES, "mla", "delta")
        shape: dict[str, Any] = vars(self) | {"layers": period if built_in else self.layers}
        if kind == "mla":
            config = ModelConfig(1, **shape, attention="latent", **options)
        else:
            config = ModelConfig(1, **shape, kv_heads=layout["kv_heads"])
            config = with_attention(config, CLASSES.get(kind, kind), **options)
        return layer_costs(config)

    def carry(self, layout: Layout, to: "Size") -> Layout:
        """The layout of the same ratios: KV heads to heads, window to context, latent to width."""
        found = dict(layout)
        if kv_heads := layout.get("kv_heads"):
            shares = [n for n in range(1, to.heads + 1) if to.heads % n == 0]
            found["kv_heads"] = min(shares, key=lambda n: abs(n * self.heads - kv_heads * to.heads))
        if window := layout.get("attn.window"):
            found["attn.window"] = max(1, round(window * to.context / self.context))
        if layout["attn.kind"] == "mla":
            cached = layout["attn.latent_dim"] + layout["attn.rope_dim"]
            cached = round(cached * to.heads * to.head_dim / (self.heads * self.head_dim))
            rope_dim = max(2, round(layout["attn.rope_dim"] * to.head_dim / self.head_dim / 2) * 2)
            found |= {"attn.latent_dim": max(1, cached - rope_dim), "attn.rope_dim": rope_dim}
        return found

    def name(self, layout: Layout) -> str:
        """As `layout=` takes it, for a model of this size."""
        kind, kv_heads = layout["attn.kind"], layout.get("kv_heads")
        if kind in CLASSES:
            kind = "mha" if kv_heads == self.heads else "mqa" if kv_heads == 1 else "gqa"
        unsaid = {"attn.kind"}
        if kind in ("mha", "mqa") or (kind == "delta" and not layout.get("attn.full_every")):
            unsaid.add("kv_heads")
        return layout_name(kind, {k: v for k, v in layout.items() if k not in unsaid and v})


@dataclass(frozen=True)
class Target:
    size: Size
    cache_budget: int  # bytes, for all rows
    batch: int = 1
    dtype: str = "bf16"
    cache_bits: int | None = None

    def cache_bytes(self, layout: Layout) -> int:
        return self.batch * self.size.cache_bytes(layout, ITEM_BYTES[self.dtype], self.cache_bits)
