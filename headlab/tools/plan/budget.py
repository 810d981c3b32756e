"""The layouts that fit a cache budget, and the study that chooses among the best of them."""

import math
from argparse import Namespace
from bisect import bisect_right
from dataclasses import replace

from headlab.model import Layout, ModelConfig, divisors
from headlab.tools.sizes import parse_size
from headlab.tools.tables import format_table
from headlab.tools.target import Size, Target
from headlab.wording import command_line, size

from .planner import Report

FAMILIES = ("plain", "latent", "window", "hybrid", "shared")  # a study takes the first few that fit
CANDIDATES = 4
WINDOWS_IN_CONTEXT = 8
SMALL = Size(layers=4, width=64, heads=8, head_dim=8, context=128)  # the study's model
LEAST_WINDOW, LONGEST_CONTEXT = 8, 1024  # its context grows to keep a window of that much
# The ways to shrink a softmax attention's cache: the family, the name, and the layers needed.
# What cannot look back over the whole context has no family, and is never a candidate.
VARIANTS = [
    (None, "{base}-window{window}", 1),
    ("window", "{base}-window{window}-full_every4", 4),
    ("hybrid", "3xdelta+{base}", 4),
    ("shared", "{base}-share2", 2),
    ("shared", "{base}-window{window}-full_every4-share2", 4),
]


def layouts(target: Target, window: int | None) -> dict[Layout, str | None]:
    """Each with its family, from the largest cache down."""
    shape = target.size
    window = window or shape.context // WINDOWS_IN_CONTEXT
    bases = {f"gqa-kv{kv_heads}": "plain" for kv_heads in reversed(divisors(shape.heads))}
    found: dict[str, str | None] = {}
    for base, plain in (bases | {"mla": "latent"}).items():
        found[base] = plain
        for family, name, layers in VARIANTS:
            if shape.layers >= layers and ("window" not in name or 0 < window < shape.context):
                found[name.format(base=base, window=window)] = family
    found |= {"delta": None, largest_latent(target): "latent"}
    parsed = {shape.parse(name): family for name, family in found.items()}
    return dict(sorted(parsed.items(), key=lambda item: -target.cache_bytes(item[0])))


def largest_latent(target: Target) -> str:
    """The name of the largest MLA that fits, or of the default one if none does."""
    shape = target.size
    rope_dim = shape.parse("mla").pattern[0].options["rope_dim"]
    inner = shape.heads * shape.head_dim
    step = max(1, inner // SMALL.width)  # so that the study's model can have its ratio
    totals = range((rope_dim // step + 1) * step, 2 * inner, step)
    names = [f"mla-c{total - rope_dim}" for total in totals]
    fit = bisect_right(names, target.cache_budget, key=lambda n: target.cache_bytes(shape.parse(n)))
    return names[fit - 1] if fit else "mla"


def window_of(layout: Layout) -> int:
    return int(layout.pattern[0].options.get("window", 0))


def choose(target: Target, window: int | None) -> tuple[Size, list[Layout]]:
    """The study's size, and from each family the layout with the largest cache that fits."""
    shape, room = target.size, target.cache_budget
    mha = shape.parse("mha")
    if target.cache_bytes(mha) <= room:  # the question left is whether a smaller cache is as good
        room = target.cache_bytes(shape.parse("gqa"))
    listed = layouts(replace(target, cache_budget=room), window)

    def best(small: Size) -> list[Layout]:
        found: dict[str | None, Layout] = {}
        for layout, family in listed.items():
            if target.cache_bytes(layout) <= room and family not in found:
                there = shape.carry(layout, small)
                fits = target.cache_bytes(small.carry(there, shape)) <= room  # after rounding
                if fits and window_of(there) >= min(LEAST_WINDOW, window_of(layout)):
                    found[family] = layout
        return [found[family] for family in FAMILIES if family in found][:CANDIDATES]

    # As few heads as keep every candidate's ratio of KV heads to heads.
    unit = shape.heads // math.gcd(shape.heads, *(layout.kv_heads or 0 for layout in best(shape)))
    heads = unit * math.ceil(min(shape.heads, SMALL.heads) / unit)
    head_dim = min(shape.head_dim, max(SMALL.head_dim, SMALL.width // heads // 2 * 2))
    context = LEAST_WINDOW * shape.context // window if window else 0
    context = min(shape.context, max(SMALL.context, context if context <= LONGEST_CONTEXT else 0))
    small = Size(min(shape.layers, SMALL.layers), heads * head_dim, heads, head_dim, context)
    chosen = best(small)
    return small, [mha, *(layout for layout in chosen if layout != mha)] if chosen else []


def fit(config: ModelConfig, bits: list[int | None], flags: Namespace) -> Report:
    """The study is for the fewest of `bits`."""
    shape = Size(config.layers, config.width, config.heads, config.head_dim, flags.context)
    room, rows = parse_size(flags.cache_budget), []
    targets = {count: Target(shape, room, flags.batch, flags.dtype, count) for count in bits}
    for count, target in targets.items():
        for layout in layouts(target, flags.window):
            name, needed = layout.short_name, target.cache_bytes(layout)
            rows.append(
                {"name": name, "cache_bits": count, "kv_bytes": needed, "fits": needed <= room}
            )
    target = targets[min(filter(None, bits), default=None)]
    small, chosen = choose(target, flags.window)
    command = [
        "study=budget",
        f"layout={','.join(shape.carry(layout, small).short_name for layout in chosen)}",
        f"heads={small.heads}",
        f"model.layers={small.layers}",
        f"model.width={small.width}",
        f"model.context={small.context}",
        *(f"target.{key}={value}" for key, value in vars(shape).items()),
        f"target.cache_budget={flags.cache_budget}",
    ]
    for key in "batch", "dtype", "cache_bits":
        if (value := getattr(target, key)) != getattr(Target, key):  # the default
            command.append(f"target.{key}={value}")
    return {
        "cache_budget": room,
        "layouts": rows,
        "candidates": [layout.short_name for layout in chosen[1:]],
        "command": command if chosen else None,
    }


def as_text(found: Report, typed: str) -> str:
    budget, rows = f"{typed} ({size(found['cache_budget'])})", found["layouts"]
    if not (fitting := [row for row in rows if row["fits"]]):
        least = min(rows, key=lambda row: row["kv_bytes"])
        needed = size(least["kv_bytes"])
        return f"No layout fits {budget}: the smallest, {least['name']}, needs {needed}."
    table = {
        "Layout": [row["name"] for row in fitting],
        "Bits": [str(row["cache_bits"]) for row in fitting],
        "Cache": [size(row["kv_bytes"]) for row in fitting],
    }
    if not rows[0]["cache_bits"]:
        del table["Bits"]
    advice = "None of them sees the whole context, so there is no study to suggest."
    if found["command"]:
        advice = (
            f"This compares {', '.join(found['candidates'])} with MHA,\n"
            "on a small model with the same ratios, and ends in a recommendation:\n\n"
            f"    {command_line('train', *found['command'])}"
        )
    heading = f"{len(fitting)} of {len(rows)} layouts fit a cache of {budget}:"
    return f"{heading}\n\n{format_table(table)}\n\n{advice}"
