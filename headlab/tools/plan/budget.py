"""The layouts that fit a cache budget, and the study that sets the best beside the model's own."""

import math
import re
from argparse import Namespace
from bisect import bisect_right
from dataclasses import replace

from headlab.model import Layout, divisors
from headlab.model.softmax import LEAST_WINDOW
from headlab.tools.controls import taps, with_controls
from headlab.tools.sizes import parse_size
from headlab.tools.target import Size, Target, period
from headlab.wording import command_line, size

from .duration import MINUTES, fit_time
from .planner import Report, as_table, needs
from .shape import Shape, from_model, with_layout

FAMILIES = ("plain", "latent", "window", "hybrid", "shared")  # a study takes the first few that fit
PLAIN = r"(mha|mqa|gqa-kv\d+)(-(qk_norm|gate|sink|conv\d+))*"
CANDIDATES = 4
WINDOWS_IN_CONTEXT = 8
SMALL = Size(layers=4, width=64, heads=8, head_dim=8, context=128)  # the study's model
# Twice the heads keep finer ratios of KV heads, but leave time for proper runs only with an hour.
MINUTES_FOR_MORE_HEADS = 60
LONGEST_CONTEXT = 1024  # its context grows so far to keep a window of LEAST_WINDOW
# The ways to shrink a softmax attention's cache: the family, the name, and the layers needed.
# What cannot look back over the whole context has no family, and is never a candidate.
VARIANTS = [
    (None, "{base}-window{window}", 1),
    ("window", "{base}-window{window}-full_every{every}", 4),
    ("hybrid", "{others}x{delta}+{base}", 4),
    ("shared", "{base}-share2", 2),
    ("shared", "{base}-window{window}-full_every{every}-share2", 4),
]


def layouts(
    target: Target, here: Size, window: int, options: str = "", every: int = 4
) -> dict[Layout, str | None]:
    """Each of the size `here` with its family, from the largest cache at the target down."""

    def cache(name: str) -> int:
        return target.cache_bytes(here.carry(here.parse(name), target.size))

    delta = target.size.carry(target.size.parse("delta"), here).short_name
    words = {"window": window, "every": every, "others": every - 1, "delta": delta}
    bases = {f"gqa-kv{kv_heads}{options}": "plain" for kv_heads in divisors(here.heads)}
    found: dict[str, str | None] = {delta: None}
    for base, plain in (bases | {f"mla{options}": "latent"}).items():
        found[base] = plain
        for family, name, layers in VARIANTS:
            if here.layers >= layers and ("window" not in name or 0 < window < here.context):
                found[name.format(base=base, **words)] = family
    inner = here.heads * here.head_dim
    step = max(1, inner // SMALL.width)
    latents = [f"mla-c{latent}{options}" for latent in range(step, 2 * inner, step)]
    if fitting := bisect_right(latents, target.cache_budget, key=cache):
        found[latents[fitting - 1]] = "latent"  # the largest MLA that fits
    return {here.parse(name): found[name] for name in sorted(found, key=cache, reverse=True)}


def candidates(target: Target, own: Layout, small: Size, window: int) -> dict[str, Layout]:
    """From each family, the small layout with the largest cache that fits, other than `own`."""
    shape, conv = target.size, taps(own)
    # They take what the model has that is no matter of cache, so that it does not count as a gap.
    kept = [name for name in ("qk_norm", "gate", "sink") if own.pattern[-1].options.get(name)]
    options = "".join(f"-{name}" for name in kept) + f"-conv{conv}" * (conv > 1)
    if target.cache_bytes(shape.parse("mha")) <= target.cache_budget:
        # The question left is whether a smaller cache is as good.
        usual = target.cache_bytes(shape.parse(f"gqa{options}"))
        target = replace(target, cache_budget=min(usual, target.cache_budget))
    scaled = round(window * small.context / shape.context)
    scaled = scaled if scaled >= min(window, LEAST_WINDOW) else 0
    every = small.layers if small.layers <= 8 else 4
    found: dict[str, Layout] = {}
    for layout, family in layouts(target, small, scaled, options, every).items():
        fits = target.cache_bytes(small.carry(layout, shape)) <= target.cache_budget
        if family and fits and layout != shape.carry(own, small):
            found.setdefault(family, layout)
    if conv == 1:
        found.pop("hybrid", None)  # it would bring a convolution that the others have no room for
    return found


def choose(target: Target, own: Layout, window: int, minutes: int) -> tuple[Size, list[Layout]]:
    """The study's size, and its candidates at that size."""
    shape = target.size
    layers = min(shape.layers, period(own) * math.ceil(SMALL.layers / period(own)))
    context = LEAST_WINDOW * shape.context // max(1, window)
    context = min(shape.context, max(SMALL.context, context if context <= LONGEST_CONTEXT else 0))
    convolved = with_controls([own, shape.parse("delta")])[0]
    # Fewer heads are faster, and more can keep finer ratios of KV heads to heads.
    unit = shape.heads // math.gcd(shape.heads, own.kv_heads or 0)
    counts = [n for n in divisors(shape.heads) if n % unit == 0 and n >= min(6, shape.heads)]
    studies: dict[Size, dict[str, Layout]] = {}
    most = SMALL.heads * (2 if minutes >= MINUTES_FOR_MORE_HEADS else 1)
    for heads in counts:
        if heads > most and any(studies.values()):
            break
        head_dim = min(shape.head_dim, max(SMALL.head_dim, SMALL.width // heads // 2 * 2))
        small = Size(layers, heads * head_dim, heads, head_dim, context)
        found = candidates(target, convolved, small, window)
        studies[small] = found if "hybrid" in found else candidates(target, own, small, window)

    def merit(small: Size) -> list[float]:
        """The families that it has, with as many KV heads as fit."""
        found = studies[small]
        return [
            (found[f].kv_heads or small.heads) / small.heads if f in found else 0 for f in FAMILIES
        ]

    small = max(studies, key=merit)
    return small, [studies[small][f] for f in FAMILIES if f in studies[small]][:CANDIDATES]


def typed_name(layout: Layout) -> str:
    """A short name that has been cut cannot be parsed."""
    return layout.name if "-pattern" in layout.short_name else layout.short_name


def fit(model: Shape, bits: list[int | None], flags: Namespace) -> Report:
    """The study is for the fewest of `bits`."""
    config, room = model.config, parse_size(flags.cache_budget)
    shape = Size(config.layers, config.width, config.heads, config.head_dim, flags.context)
    window = flags.window or shape.context // WINDOWS_IN_CONTEXT

    def row(layout: Layout, count: int | None) -> Report:
        first = replace(config, layers=period(layout), groups=None, cache_bits=())
        layers = from_model(with_layout(first, layout)).layers * shape.layers
        made = replace(model, layers=layers[: shape.layers])
        made.set_bits(count)
        found = needs(made, flags)
        fits = found["kv_bytes"] <= room
        return {"name": typed_name(layout), "cache_bits": count, "fits": fits} | {
            key: found[key] for key in ("flops_per_token", "bytes_read_per_token", "kv_bytes")
        }

    target = Target(shape, room, flags.batch, flags.dtype, min(filter(None, bits), default=None))
    rows = [
        row(layout, count)
        for count in bits
        for layout in layouts(replace(target, cache_bits=count), shape, window)
    ]
    found: Report = {"cache_budget": room, "layouts": rows, "candidates": []}
    small, chosen = choose(target, config.layout, window, flags.minutes or MINUTES)
    if not chosen:
        return found

    own = with_controls([config.layout, *(small.carry(layout, shape) for layout in chosen)])[0]
    trained = [shape.carry(own, small), *chosen]
    if small.carry(trained[0], shape) != own:
        target = replace(target, layout=typed_name(own))
    names = list(map(typed_name, trained))
    sized, minutes, usual = fit_time(small, trained, flags.minutes)
    command = [
        "study=budget",
        f"layout={','.join(names)}",
        f"baseline={names[0]}",
        *sized,
        f"heads={small.heads}",
        *(f"model.{key}={getattr(small, key)}" for key in ("layers", "width", "context")),
        *(f"target.{key}={value}" for key, value in vars(shape).items()),
        f"target.cache_budget={flags.cache_budget}",
    ]
    for key in "batch", "dtype", "cache_bits", "layout":
        if (value := getattr(target, key)) != getattr(Target, key):  # the default
            command.append(f"target.{key}={value}")
    study = [row(target.stood_for(layout, small), target.cache_bits) for layout in trained]
    rows += [each for each in study if each not in rows]
    rows.sort(key=lambda each: (bits.index(each["cache_bits"]), -each["kv_bytes"]))
    found |= {"study": study, "candidates": [each["name"] for each in study[1:]]}
    return found | {"command": command, "minutes": minutes, "usual_minutes": usual}


def as_text(found: Report, flags: Namespace) -> str:
    budget, rows = f"{flags.cache_budget} ({size(found['cache_budget'])})", found["layouts"]
    if not (fitting := [row for row in rows if row["fits"]]):
        least = min(rows, key=lambda row: row["kv_bytes"])
        needed = size(least["kv_bytes"])
        return f"No layout fits {budget}: the smallest, {least['name']}, needs {needed}."
    parts = [f"{len(fitting)} of {len(rows)} layouts fit a cache of {budget}:", as_table(fitting)]
    if not found["command"]:
        parts.append("No other that fits sees the whole context, so there is no study to suggest.")
        return "\n\n".join(parts)
    own, *others = found["study"]
    note = "yours" if own["fits"] else "yours, too large"
    minutes, usual, allowed = found["minutes"], found["usual_minutes"], flags.minutes or MINUTES
    time = f"It takes at most about {minutes} minutes on this machine."
    if minutes > allowed:
        time = f"It cannot be done in {allowed} min here: the least study takes up to {minutes}."
    if minutes < usual:
        time += (
            f"\nIts runs are cut short, and so say less. --minutes {usual} gives the usual ones."
        )
    plain = next((row["name"] for row in fitting if re.fullmatch(PLAIN, row["name"])), None)
    if plain and not any(re.fullmatch(PLAIN, row["name"]) for row in found["study"] if row["fits"]):
        time += f"\nIt leaves out {plain}, which fits too, but not at the study's size."
        if allowed < MINUTES_FOR_MORE_HEADS:
            time += f" --minutes {MINUTES_FOR_MORE_HEADS} allows more heads."
    parts += [
        "A study can set these beside your layout. If one has a convolution, all get it,\n"
        "and it counts against the budget:",
        as_table([own | {"name": f"{own['name']} ({note})"}, *others]),
        f"It trains a small model with the same ratios, and ends in a recommendation.\n{time}",
        f"    {command_line('train', *found['command'])}",
    ]
    return "\n\n".join(parts)
