"""What a shape needs at a context and batch, and what fits a memory, beside the other kinds."""

from argparse import Namespace
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from typing import Any

from headlab.tools.tables import count, format_table
from headlab.tools.target import ITEM_BYTES
from headlab.wording import size

from .shape import KINDS, UNVERIFIED, Layer, Shape

Report = dict[str, Any]  # as --json prints it
ENDLESS = 2**40  # tokens


def needs(shape: Shape, flags: Namespace) -> Report:
    element, layers = ITEM_BYTES[flags.dtype], shape.layers
    params = active = flops = None
    if rest := shape.rest:
        params = rest.total + sum(layer.params.total for layer in layers)
        active = params - rest.idle
        flops = 2 * rest.multiplied
        flops += sum(2 * layer.params.multiplied + layer.flops(flags.context) for layer in layers)
    weights = params and params * element
    found = {
        "kind": shape.kind,
        "heads": head_layout(shape),
        "params": params,
        "active_params": active,
        "flops_per_token": flops,
        "bytes_read_per_token": sum(layer.bytes_read(flags.context, element) for layer in layers),
        "weight_bytes": weights,
        "kv_bytes_per_token": sum(layer.packed(layer.per_token, element) for layer in layers),
        "state_bytes_per_row": shape.cache_bytes(0, element),
        "kv_bytes": shape.cache_bytes(flags.context, element) * flags.batch,
        "indexer_bytes": shape.indexer * element * flags.context * flags.batch,
    }
    if not flags.memory:
        return found

    def row_bytes(context: int) -> int:
        return shape.cache_bytes(context, element) + shape.indexer * element * context

    free, row = flags.memory - (weights or 0), row_bytes(flags.context)
    # Windows bend the line of cache against context, and can level it off.
    longest = bisect_right(range(1, ENDLESS + 1), free // flags.batch, key=row_bytes)
    return found | {
        "fits": row * flags.batch <= free,
        "max_batch": max(0, free // row) if row else None,
        "max_context": longest if longest < ENDLESS else None,
    }


def span(layers: list[Layer], name: str) -> str:
    """A size such as "4" or "1 to 4", over the layers that have it. Empty if none does."""
    sizes = {getattr(layer, name) for layer in layers} - {0, None}
    return f"{min(sizes)} to {max(sizes)}" if len(sizes) > 1 else "".join(map(str, sizes))


def head_layout(shape: Shape) -> str:
    layers = [layer for layer in shape.layers if layer.kind != "delta"] or shape.layers
    heads = f"{span(layers, 'heads')} × {span(layers, 'head_dim')}"
    if kv_heads := span(layers, "kv_heads"):
        return f"{heads}, {kv_heads} KV"
    return f"{heads}, {cached} cached" if (cached := span(layers, "per_token")) else heads


def layout_notes(shape: Shape) -> list[str]:
    counts: Counter[str] = Counter()
    for layer in shape.layers:
        if layer.borrowed:
            counts["read an earlier layer's cache. In the other rows none do"] += 1
        elif layer.window:
            counts[f"keep only the last {layer.window:,} tokens"] += 1
        elif layer.fixed and not layer.per_token:
            counts["are linear or recurrent. Their state does not grow"] += 1
        if layer.bits and layer.vector:
            counts["are quantised, with a 16-bit scale for each 32 elements, in all rows"] += 1
    return [f"{n} of {len(shape.layers)} layers {what}." for what, n in counts.items()]


def plan(shape: Shape, flags: Namespace) -> Report:
    shapes = {kind: shape if kind == shape.kind else shape.as_kind(kind) for kind in KINDS}
    notes = layout_notes(shape) + shape.notes
    if flags.memory:
        weights = "the weights and the cache" if shape.rest else "the cache alone, not the weights"
        notes.append(f"The memory holds {weights}. Activations and the runtime come on top.")
        notes.append("Max batch is at this context, and max context is at this batch.")
    return needs(shape, flags) | {
        "layers": sum(layer.heads > 0 for layer in shape.layers),
        "context": flags.context,
        "batch": flags.batch,
        "dtype": flags.dtype,
        "memory_bytes": flags.memory,
        # With few heads a kind can turn into another, as GQA with two heads is MQA.
        "kinds": {kind: needs(made, flags) for kind, made in shapes.items() if kind in made.kind},
        "verified": not any(note.startswith(UNVERIFIED) for note in notes),
        "notes": notes,
        "layouts": [],  # these two are for a cache budget
        "command": None,
    }


def limit(value: int | None) -> str:
    return "any" if value is None else f"{value:,}"


COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Layout", "name", str),
    ("Bits", "cache_bits", lambda bits: str(bits or "")),
    ("Heads", "heads", str),
    ("Parameters", "params", lambda params: count(params).replace("G", "B")),
    ("FLOPs/token", "flops_per_token", count),
    ("Read/token", "bytes_read_per_token", size),
    ("Cache/token", "kv_bytes_per_token", size),
    ("State/row", "state_bytes_per_row", lambda state: size(state) if state else ""),
    ("Cache", "kv_bytes", size),
    ("Max batch", "max_batch", limit),
    ("Max context", "max_context", limit),
]


def as_table(rows: list[Report]) -> str:
    """With the columns that have something to show."""
    table = {
        title: [style(row[key]) for row in rows] for title, key, style in COLUMNS if key in rows[0]
    }
    return format_table({title: cells for title, cells in table.items() if any(cells)}, ["Heads"])


def as_text(found: Report) -> str:
    own, rows = found["kind"], found["kinds"]
    rows = rows if own in rows else {own: found} | rows
    named = [row | {"name": kind.upper() + " (this)" * (kind == own)} for kind, row in rows.items()]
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
    if indexer := found["indexer_bytes"]:
        lines.append(f"Indexer: {size(indexer)} more, for the keys of its sparse attention")
    if memory := found["memory_bytes"]:
        lines.append(f"Memory:  this {'fits' if found['fits'] else 'does not fit'} {size(memory)}")
    return "\n".join([*lines, "", as_table(named), "", *found["notes"]]).rstrip()
