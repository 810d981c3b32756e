"""What a shape needs at a context and batch, and what fits a memory, beside the other kinds."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.tools.target import ITEM_BYTES
from headlab.wording import size

from .shape import KINDS, Shape

ENDLESS = 2**40  # tokens


@dataclass(frozen=True)
class Load:
    context: int
    batch: int
    dtype: str
    memory: int | None


def needs(shape: Shape, load: Load) -> dict[str, Any]:
    element = ITEM_BYTES[load.dtype]
    weights = shape.params and shape.params * element
    row = shape.cache_bytes(load.context, element)
    found = {
        "kind": shape.kind,
        "heads": head_layout(shape),
        "params": shape.params,
        "active_params": shape.params and shape.rest and shape.params - shape.rest.idle,
        "flops_per_token": shape.flops_per_token(load.context),
        "weight_bytes": weights,
        "kv_bytes_per_token": sum(a.cost.packed(a.cost.per_token, element) for a in shape.layers),
        "state_bytes_per_row": shape.cache_bytes(0, element),
        "kv_bytes": row * load.batch,
    }
    if load.memory is None:
        return found
    free = load.memory - (weights or 0)
    # Windows bend the line of cache against context, and can level it off.
    longest = bisect_right(
        range(1, ENDLESS + 1), free, key=lambda n: shape.cache_bytes(n, element) * load.batch
    )
    return found | {
        "fits": row * load.batch <= free,
        "max_batch": max(0, free // row) if row else None,
        "max_context": longest if longest < ENDLESS else None,
    }


def span(values: Iterable[int | None]) -> str:
    """As in "4" or "1 to 4", over the layers that have any."""
    found = sorted(set(filter(None, values)) or {0})
    return f"{found[0]} to {found[-1]}" if len(found) > 1 else str(found[0])


def head_layout(shape: Shape) -> str:
    layers = [layer for layer in shape.layers if layer.heads]
    layers = [layer for layer in layers if layer.kind != "delta"] or layers
    heads = f"{span(layer.heads for layer in layers)} × {span(layer.head_dim for layer in layers)}"
    if any(layer.kv_heads for layer in layers):
        return f"{heads}, {span(layer.kv_heads for layer in layers)} KV"
    if not any(layer.cost.per_token for layer in layers):
        return heads
    return f"{heads}, {span(layer.cost.per_token for layer in layers)} cached"


def layout_notes(shape: Shape) -> list[str]:
    counts: Counter[str] = Counter()
    for cost in (layer.cost for layer in shape.layers):
        if cost.borrowed:
            counts["read an earlier layer's cache. In the other rows none do"] += 1
        elif cost.window:
            counts[f"keep only the last {cost.window:,} tokens"] += 1
        elif cost.fixed and not cost.per_token:
            counts["are linear or recurrent. Their state does not grow"] += 1
    return [f"{n} of {len(shape.layers)} layers {what}." for what, n in counts.items()]


def plan(shape: Shape, load: Load) -> dict[str, Any]:
    shapes = {kind: shape if kind == shape.kind else shape.as_kind(kind) for kind in KINDS}
    notes = [*layout_notes(shape), *shape.notes]
    if shape.unverified:
        notes.insert(0, f"Warning: not verified, since {shape.unverified}.")
    if missing := [kind.upper() for kind, found in shapes.items() if not found]:
        heads = span(layer.heads for layer in shape.layers)
        notes.append(f"With a head count of {heads}, no layout is {' or '.join(missing)}.")
    if shape.context and load.context > shape.context:
        notes.append(f"The model was made for a context of {shape.context:,}.")
    if load.memory is not None:
        weights = "the weights and the cache" if shape.rest else "the cache alone, not the weights"
        notes.append(f"The memory holds {weights}. Activations and the runtime come on top.")
        notes.append("Max batch is at this context, and max context is at this batch.")
    return needs(shape, load) | {
        "layers": sum(layer.heads > 0 for layer in shape.layers),
        "context": load.context,
        "batch": load.batch,
        "dtype": load.dtype,
        "memory_bytes": load.memory,
        "kinds": {kind: needs(found, load) for kind, found in shapes.items() if found},
        "verified": not shape.unverified,
        "notes": notes,
    }


def as_text(found: dict[str, Any]) -> str:
    own, rows = found["kind"], found["kinds"]
    rows = rows if own in rows else {own: found} | rows

    def limit(value: int | None) -> str:
        return "any" if value is None else f"{value:,}"

    table: Table = {"Kind": [kind.upper() + " (this)" * (kind == own) for kind in rows]}
    for title, key, style in (
        ("Heads", "heads", str),
        ("Parameters", "params", lambda params: count(params).replace("G", "B")),
        ("FLOPs/token", "flops_per_token", count),
        ("Cache/token", "kv_bytes_per_token", size),
        ("State/row", "state_bytes_per_row", lambda state: size(state) if state else ""),
        ("Cache", "kv_bytes", size),
        ("Max batch", "max_batch", limit),
        ("Max context", "max_context", limit),
    ):
        if key in found and any(cells := [style(row[key]) for row in rows.values()]):
            table[title] = cells

    lines = [f"{own.upper()}, {found['layers']} attention layers, {found['dtype']}"]
    if params := found["params"]:
        active = found["active_params"]
        each = f" ({active:,} per token)" if active != params else ""
        lines.append(f"Weights: {size(found['weight_bytes'])}, {params:,} parameters{each}")
    state = found["state_bytes_per_row"]
    fixed = f", and a fixed state of {size(state)} per row" if state else ""
    lines.append(
        f"Cache:   {size(found['kv_bytes'])} for a batch of {found['batch']:,} at a context of "
        f"{found['context']:,} ({found['kv_bytes_per_token']:,} bytes per token{fixed})"
    )
    if memory := found["memory_bytes"]:
        fit = f"this {'fits' if found['fits'] else 'does not fit'} {size(memory)}"
        if (found["weight_bytes"] or 0) > memory:
            fit = f"the weights alone do not fit {size(memory)}"
        lines.append(f"Memory:  {fit}")
    return "\n\n".join(
        filter(None, ["\n".join(lines), format_table(table, ["Heads"]), "\n".join(found["notes"])])
    )
