"""The model that a study stands in for, and how a layout carries over from one size to another."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from headlab.model import (
    UNQUANTISED,
    Cost,
    Dimensions,
    LayerSpec,
    Layout,
    ModelConfig,
    attention_class,
    divisors,
    layer_costs,
)

ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
SIZE_KEYS = ("model.layers", "model.width", "heads", "head_dim", "model.context")
# A study measures recall at this context or less. At 512, the recipe leaves a hybrid's full layers
# without a far look-up, which would count against the layout.
RECALL_CONTEXT = 128


class Size(Dimensions):
    def __str__(self) -> str:
        return f"{self.layers} layers of width {self.width:,} at a context of {self.context:,}"

    def parse(self, name: str) -> Layout:
        return Layout.parse(name, self.width, self.heads, head_dim=self.head_dim)

    def carry(self, layout: Layout, to: "Size") -> Layout:
        """Each layer holds the same share of what a layer of MHA would, as nearly as it can."""
        pattern = []
        for spec in layout.pattern:
            share = (spec.kv_heads or layout.kv_heads or 1) * to.heads / layout.heads
            kv_heads = min(divisors(to.heads), key=lambda n: abs(n - share))
            options = attention_class(spec.kind).scaled(dict(spec.options), self, to)
            pattern.append(LayerSpec(spec.kind, options, kv_heads))
        return Layout(tuple(pattern), to.width, to.heads, None, to.head_dim)


def size_of(settings: dict[str, Any]) -> Size:
    return Size(*(settings[key] for key in SIZE_KEYS))


@dataclass(frozen=True)
class Target:
    size: Size
    cache_budget: int  # bytes, for all rows
    batch: int = 1
    dtype: str = "bf16"
    cache_bits: int | None = None
    layout: str | None = None  # the model's own, where rounding keeps it from carrying back

    def stood_for(self, layout: Layout, here: Size) -> Layout:
        """What a layout of a study's small model stands for at this size."""
        if (
            self.layout
            and self.size.carry(own := self.size.parse(str(self.layout)), here) == layout
        ):
            return own
        return here.carry(layout, self.size)

    def cache_bytes(self, layout: Layout) -> int:
        """Of all rows, for a layout that has this size's heads."""
        bits = None if self.cache_bits == UNQUANTISED else self.cache_bits
        packed = (replace(cost, bits=bits) for cost in costs(layout, self.size.layers))
        row = sum(cost.nbytes(self.size.context, ITEM_BYTES[self.dtype]) for cost in packed)
        return self.batch * row


def period(layout: Layout) -> int:
    """After so many layers all repeats, sharing included. No more need be built to cost it."""
    return len(layout.pattern) * math.lcm(*(s.options.get("share", 1) for s in layout.pattern))


@lru_cache(maxsize=1024)
def costs(layout: Layout, layers: int) -> list[Cost]:
    first = layer_costs(ModelConfig(1, 1, min(layers, period(layout)), **vars(layout)))
    return (first * layers)[:layers]


def shares(layout: Layout, size: Size) -> dict[str, str]:
    """What its windows and recurrent states hold, against a layer that keeps every token."""
    found = {}
    for cost in costs(layout, size.layers):
        if cost.window:
            found["window"] = cost.kept(size.context) / size.context
        elif cost.fixed and not (cost.per_token or cost.borrowed):
            full = 2 * size.heads * size.head_dim * size.context
            found["recurrent state"] = (
                cost.fixed_fp32 or cost.fixed
            ) / full  # less a convolution's
    return {name: f"{100 * share:.3g}%" for name, share in found.items()}


def scaling_note(layout: Layout, here: Size, target: Target) -> str:
    """A sentence on what was scaled in a layout of the size `here`. Empty if nothing was."""
    there, parts = shares(target.stood_for(layout, here), target.size), []
    for name, share in shares(layout, here).items():
        large = there.get(name, share)
        where = "at both sizes" if large == share else f"here, and {large} at the target"
        parts.append(f"its {name} holds {share} of what a full layer would {where}")
    if not parts or here == target.size:
        return ""
    return f"{layout.short_name} is scaled to a context of {here.context:,}: {'; '.join(parts)}."
