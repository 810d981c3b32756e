"""The layouts that fit a cache budget, and the study that chooses among the best of them."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from headlab.model import default_kv_heads, default_latent_sizes, divisors
from headlab.tools.tables import Table, format_table
from headlab.tools.target import Layout, Size, Target
from headlab.wording import command_line, size

FULL_EVERY, SHARE, WINDOWS_IN_CONTEXT = 4, 2, 8
FAMILIES = ("plain", "latent", "window", "hybrid", "shared")  # a study takes the first few that fit
CANDIDATES = 4
SMALL = Size(layers=4, width=64, heads=8, head_dim=8, context=128)  # the study's model
LEAST_WINDOW, LONGEST_CONTEXT = 8, 1024  # its context grows to keep a window of that much


def layouts(target: Target, window: int | None) -> Iterator[tuple[str | None, Layout]]:
    """Each with its family. Those that cannot look back over the whole context have none."""
    shape = target.size
    window = window or shape.context // WINDOWS_IN_CONTEXT
    mixed = {"attn.full_every": FULL_EVERY}
    for kv_heads in reversed(divisors(shape.heads)):
        plain: Layout = {"attn.kind": "gqa", "kv_heads": kv_heads}
        yield "plain", plain
        if 0 < window < shape.context:
            yield None, plain | {"attn.window": window}
        if 0 < window < shape.context and shape.layers >= FULL_EVERY:
            yield "window", plain | {"attn.window": window} | mixed
        if shape.layers >= FULL_EVERY:
            yield "hybrid", plain | {"attn.kind": "delta"} | mixed
        if shape.layers >= SHARE:
            yield "shared", plain | {"attn.share": SHARE}
    yield None, {"attn.kind": "delta", "kv_heads": shape.heads}
    yield from (("latent", layout) for layout in latents(target))


def latents(target: Target) -> Iterator[Layout]:
    """MLA with training's default cache, and with the largest that fits."""
    heads, head_dim = target.size.heads, target.size.head_dim
    usual, rope_dim = default_latent_sizes(heads, head_dim)

    def mla(cached: int) -> Layout:
        return {"attn.kind": "mla", "attn.latent_dim": cached - rope_dim, "attn.rope_dim": rope_dim}

    step = max(1, heads * head_dim // SMALL.width)  # so that the study's model can have its ratio
    totals = range((rope_dim // step + 1) * step, 2 * heads * head_dim, step)
    fit = bisect_right(totals, target.cache_budget, key=lambda n: target.cache_bytes(mla(n)))
    yield from map(mla, sorted({*totals[max(0, fit - 1) : fit], max(1, usual) + rope_dim}))


def choose(target: Target, window: int | None) -> tuple[Size, list[Layout]]:
    """The study's size, and from each family the layout with the largest cache that fits."""
    shape, room = target.size, target.cache_budget
    mha = {"attn.kind": "gqa", "kv_heads": shape.heads}
    if target.cache_bytes(mha) <= room:  # the question left is whether a smaller cache is as good
        room = target.cache_bytes(mha | {"kv_heads": default_kv_heads(shape.heads)})
    listed = layouts(replace(target, cache_budget=room), window)
    sized = [(target.cache_bytes(layout), family, layout) for family, layout in listed]
    sized.sort(key=lambda entry: -entry[0])

    def best(small: Size) -> list[Layout]:
        found: dict[str | None, Layout] = {}
        for needed, family, layout in sized:
            if needed <= room and family not in found:
                there = shape.carry(layout, small)
                least = min(LEAST_WINDOW, layout.get("attn.window", 0))
                fits = target.cache_bytes(small.carry(there, shape)) <= room  # after rounding
                found |= {family: layout} if fits and there.get("attn.window", 0) >= least else {}
        return [found[family] for family in FAMILIES if family in found][:CANDIDATES]

    # As few heads as keep every candidate's ratio of KV heads to heads.
    kv_heads = (layout.get("kv_heads") or shape.heads for layout in best(shape))
    unit = shape.heads // math.gcd(shape.heads, *kv_heads)
    heads = unit * -(-min(shape.heads, SMALL.heads) // unit)
    head_dim = min(shape.head_dim, max(SMALL.head_dim, SMALL.width // heads // 2 * 2))
    context = LEAST_WINDOW * shape.context // window if window else 0
    context = min(shape.context, max(SMALL.context, context * (context <= LONGEST_CONTEXT)))
    small = Size(min(shape.layers, SMALL.layers), heads * head_dim, heads, head_dim, context)
    chosen = best(small)
    return small, [mha, *(layout for layout in chosen if layout != mha)] if chosen else []


def fit(
    target: Target, bits: Sequence[int | None], window: int | None, typed: str
) -> dict[str, Any]:
    """The study is for the fewest of `bits`. `typed` is the budget as the user wrote it."""
    shape, rows = target.size, []
    for at in (replace(target, cache_bits=n) for n in bits):
        found = [(at.cache_bytes(layout), shape.name(layout)) for _, layout in layouts(at, window)]
        rows += [
            {"name": name, "cache_bits": at.cache_bits, "kv_bytes": n, "fits": n <= at.cache_budget}
            for n, name in sorted(found, key=lambda entry: -entry[0])
        ]
    target = replace(target, cache_bits=min(filter(None, bits), default=None))
    small, chosen = choose(target, window)
    names = [small.name(shape.carry(layout, small)) for layout in chosen]
    settings = {"layout": ",".join(names), "heads": small.heads}
    settings |= {f"model.{key}": getattr(small, key) for key in ("layers", "width", "context")}
    remembered = vars(shape) | {"cache_budget": typed}
    remembered |= {k: v for k, v in vars(target).items() if v != getattr(Target, k, v)}
    settings |= {f"target.{key}": value for key, value in remembered.items()}
    return {
        "cache_budget": target.cache_budget,
        "layouts": rows,
        "candidates": [shape.name(layout) for layout in chosen[1:]],
        "command": ["study=budget", *(f"{k}={v}" for k, v in settings.items())] if chosen else None,
    }


def as_text(found: dict[str, Any], typed: str) -> str:
    budget, rows = f"{typed} ({size(found['cache_budget'])})", found["layouts"]
    if not (fitting := [row for row in rows if row["fits"]]):
        least = min(rows, key=lambda row: row["kv_bytes"])
        needed = size(least["kv_bytes"])
        return f"No layout fits {budget}: the smallest, {least['name']}, needs {needed}."
    table: Table = {"Layout": [row["name"] for row in fitting]}
    if any(row["cache_bits"] for row in rows):
        table["Bits"] = [str(row["cache_bits"]) for row in fitting]
    table["Cache"] = [size(row["kv_bytes"]) for row in fitting]
    parts = [f"{len(fitting)} of {len(rows)} layouts fit a cache of {budget}:", format_table(table)]
    if not found["command"]:
        parts.append("None of them sees the whole context, so there is no study to suggest.")
    else:
        parts.append(
            f"This compares {', '.join(found['candidates'])} with MHA,\n"
            "on a small model with the same ratios, and ends in a recommendation:"
        )
        parts.append(f"    {command_line('train', *found['command'])}")
    return "\n\n".join(parts)
