"""What a shape needs at a context and batch, and what fits a memory, beside the other kinds."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, count_parameters, divisors, forward_flops
from headlab.pretrained.source import Source, read_json
from headlab.tables import Table, count, format_table
from headlab.wording import size

from .configs import from_config
from .shape import Layer, Parameters, Shape, grouped, latent

KINDS = ("mha", "gqa", "mqa", "mla")
DTYPES = {"fp32": 4, "fp16": 2, "bf16": 2}
ENDLESS = 2**40  # tokens


@dataclass(frozen=True)
class Load:
    context: int
    batch: int
    dtype: str
    memory: int | None


def read_shape(model: str) -> Shape:
    """MODEL, or a config.json. No weights are read."""
    path = Path(model).expanduser()
    if path.suffix.lower() == ".json":
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give a config.json, or a model's folder or id")
        return from_config(read_json(path), model)
    if found := checkpoint.find(model):
        return from_checkpoint(found)
    return from_config(read_json(Source(model).need("config.json")), model)


def from_checkpoint(path: Path) -> Shape:
    """Read off the real modules, so that pruned layers and new kinds come out right."""
    # Under a fake mode torch reads the tensors' descriptions and skips their bytes.
    with torch._subclasses.FakeTensorMode():
        saved = checkpoint.read(path)
    try:
        config = ModelConfig(**saved["config"])
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: its config cannot be read ({error})") from error
    with torch.device("meta"):
        model = GPT(config, seed=None)
    layers = []
    for attention in model.attentions:
        inner = [p for name, p in attention.named_parameters() if name != "out.bias"]
        layers.append(
            Layer(
                config.kind,
                attention.heads,
                config.kv_heads and len(attention.groups),
                attention.head_dim,
                cached=math.prod(attention.cache_shape()),
                mixing=attention.heads * (attention.key_dim + attention.head_dim),
                weights=sum(p.numel() for p in inner if p.ndim == 2),
                vectors=sum(p.numel() for p in inner if p.ndim == 1),
            )
        )
    non_attention = Parameters(
        count_parameters(config) - sum(layer.weights + layer.vectors for layer in layers),
        forward_flops(config, 1) // 2 - sum(layer.weights + layer.mixing for layer in layers),
    )
    return Shape(tuple(layers), config.width, config.bias, config.context, non_attention)


def from_flags(
    layers: int,
    heads: int,
    kv_heads: int | None,
    head_dim: int,
    latent_dim: int | None,
    rope_dim: int | None,
) -> Shape:
    if latent_dim or rope_dim:
        if kv_heads or not (latent_dim and rope_dim):
            raise UserError("MLA takes both --latent-dim and --rope-dim, and no --kv-heads")
        layer = latent(0, heads, head_dim, latent_dim, rope_dim)
    elif heads % (kv_heads or 1):
        raise UserError(
            f"--kv-heads {kv_heads} does not divide --heads {heads}: use one of {divisors(heads)}"
        )
    else:
        layer = grouped(0, heads, kv_heads or heads, head_dim, bias=False)
    note = "Parameters and FLOPs are not counted: they need a MODEL or a config.json."
    return Shape((layer,) * layers, notes=(note,))


def needs(shape: Shape, load: Load) -> dict[str, Any]:
    element = DTYPES[load.dtype]
    weights = shape.params and shape.params * element
    row = shape.cache_elements(load.context) * element
    found = {
        "kind": shape.kind,
        "heads": head_layout(shape),
        "params": shape.params,
        "active_params": shape.params
        and shape.non_attention
        and shape.params - shape.non_attention.idle,
        "flops_per_token": shape.flops_per_token(load.context),
        "weight_bytes": weights,
        "kv_bytes_per_token": shape.cache_elements(1) * element,
        "kv_bytes": row * load.batch,
    }
    if load.memory is None:
        return found
    free = load.memory - (weights or 0)
    # Windows bend the line of cache against context, and can level it off.
    longest = bisect_right(
        range(1, ENDLESS + 1), free, key=lambda n: shape.cache_elements(n) * element * load.batch
    )
    return found | {
        "fits": row * load.batch <= free,
        "max_batch": max(0, free // row) if row else None,
        "max_context": longest if longest < ENDLESS else None,
    }


def across_layers(shape: Shape, field: str) -> str:
    found = sorted({getattr(layer, field) or 0 for layer in shape.layers if layer.heads} or {0})
    return f"{found[0]} to {found[-1]}" if len(found) > 1 else str(found[0])


def head_layout(shape: Shape) -> str:
    values = partial(across_layers, shape)
    shared = f"{values('cached')} cached" if shape.kind == "mla" else f"{values('kv_heads')} KV"
    return f"{values('heads')} × {values('head_dim')}, {shared}"


def plan(shape: Shape, load: Load) -> dict[str, Any]:
    shapes = {kind: shape if kind == shape.kind else shape.as_kind(kind) for kind in KINDS}
    notes = list(shape.notes)
    if shape.unverified:
        notes.insert(
            0,
            f"Warning: not verified. No test holds {shape.unverified} to the cache that a real "
            "model allocates, so these figures may be wrong.",
        )
    if missing := [kind.upper() for kind, found in shapes.items() if not found]:
        heads = across_layers(shape, "heads")
        notes.append(f"With a head count of {heads}, no layout is {' or '.join(missing)}.")
    if shape.context and load.context > shape.context:
        notes.append(f"The model was made for a context of {shape.context:,}.")
    if load.memory is not None:
        weights = (
            "the weights and the cache"
            if shape.non_attention
            else "the cache alone, not the weights"
        )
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
    lines.append(
        f"Cache:   {size(found['kv_bytes'])} for a batch of {found['batch']:,} at a context of "
        f"{found['context']:,} ({found['kv_bytes_per_token']:,} bytes per token)"
    )
    if memory := found["memory_bytes"]:
        fit = f"this {'fits' if found['fits'] else 'does not fit'} {size(memory)}"
        if (found["weight_bytes"] or 0) > memory:
            fit = f"the weights alone do not fit {size(memory)}"
        lines.append(f"Memory:  {fit}")
    return "\n\n".join(
        filter(None, ["\n".join(lines), format_table(table, ["Heads"]), "\n".join(found["notes"])])
    )
