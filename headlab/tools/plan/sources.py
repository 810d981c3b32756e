"""A shape, from a checkpoint, a config.json or the command's flags. No weights are read."""

from argparse import Namespace
from dataclasses import replace

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import LayerSpec, Layout, ModelConfig, attention_class
from headlab.model.config import DERIVED

from .shape import Shape, from_model, with_layout

SIZES = ("layers", "width", "heads", "kv_heads", "head_dim", "latent_dim", "rope_dim")


def read_shape(flags: Namespace) -> Shape:
    shape = from_name(flags.model) if flags.model else from_sizes(flags)
    if not (flags.layout or any(getattr(flags, name) for name in SIZES)):
        return shape
    old, config = shape.config, changed_config(shape.config, flags)
    new, name = from_model(config), config.layout.short_name
    if (config.layers, config.width) == (old.layers, old.width):
        new.rest, new.notes = shape.rest, []
    if from_model(with_layout(old, old.layout)).layers != shape.layers or shape.indexer:
        shape.notes.append(f"The flags replace the model's layers with headlab's {name}.")
    if flags.kv_heads and flags.kv_heads not in (layer.kv_heads for layer in new.layers):
        new.notes.append(f"--kv-heads is ignored: no layer of {name} has that many KV heads.")
    return replace(new, context=shape.context, notes=shape.notes + new.notes)


def from_name(model: str) -> Shape:
    if not model.lower().endswith(".json") and (path := checkpoint.find(model)):
        return from_model(checkpoint.describe(path)[0])
    from .configs import from_file  # only this needs transformers

    return from_file(model)


def from_sizes(flags: Namespace) -> Shape:
    """Plain MHA, which the other flags then change."""
    if not (flags.layers and flags.heads and (flags.width or flags.head_dim)):
        raise UserError(
            "give a MODEL or a config.json, or --layers, --heads and one of --width and --head-dim"
        )
    width = flags.width or flags.heads * flags.head_dim
    config = ModelConfig(1, 1, flags.layers, width, heads=flags.heads, head_dim=flags.head_dim)
    shape = from_model(config)
    if not flags.width:
        shape.rest, shape.notes = None, ["Parameters and FLOPs need --width or a MODEL."]
    return shape


def changed_config(old: ModelConfig, flags: Namespace) -> ModelConfig:
    width, heads, head_dim = flags.width or old.width, flags.heads or old.heads, flags.head_dim
    if not head_dim and old.heads * old.head_dim != old.width:
        head_dim = old.head_dim  # otherwise it follows the width and the heads
    sizes = {"latent_dim": flags.latent_dim, "rope_dim": flags.rope_dim}
    if not flags.layout and any(sizes.values()) and (flags.kv_heads or not all(sizes.values())):
        raise UserError("MLA takes both --latent-dim and --rope-dim, and no --kv-heads")
    name = flags.layout or ("mla" if flags.latent_dim else "gqa" if flags.kv_heads else "mha")
    layout = Layout.parse(name, width, heads, flags.kv_heads, head_dim, **sizes)
    config = replace(old, layers=flags.layers or old.layers, groups=None)
    if width != old.width:
        config = replace(config, width=width, mlp_width=DERIVED)
    if flags.layout:
        return with_layout(config, layout).with_layout(layout)
    # A layer keeps its kind and options, unless the flags ask for MLA in place of it, or back.
    pattern, asked = [], layout.pattern[0]
    known = attention_class(asked.kind).layer_options()
    for spec in old.pattern:
        kv_heads = spec.kv_heads or old.kv_heads
        kv_heads = flags.kv_heads or (heads if kv_heads == old.heads else kv_heads)
        to_mla = flags.latent_dim and spec.kind != "delta"
        if to_mla or (flags.kv_heads and spec.kind == "latent"):
            kept = {name: value for name, value in spec.options.items() if name in known}
            spec = LayerSpec(asked.kind, {**kept, **asked.options})
        pattern.append(replace(spec, kv_heads=kv_heads))
    return with_layout(config, replace(layout, pattern=tuple(pattern)))
