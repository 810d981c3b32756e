"""A shape, from a checkpoint, a config.json or the command's flags. No weights are read."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from headlab import checkpoint
from headlab.errors import UserError
from headlab.model import LayerSpec, Layout, ModelConfig, attention_class
from headlab.model.config import DERIVED

from .shape import Shape, from_model, with_layout

SIZES = ("layers", "width", "heads", "kv_heads", "head_dim", "latent_dim", "rope_dim")


def read_shape(model: str) -> Shape:
    path = Path(model).expanduser()
    if path.suffix.lower() == ".json":
        if not path.is_file():
            raise UserError(f"{path} does not exist. Give a config.json, or a model's folder or id")
    elif found := checkpoint.find(model):
        return from_model(checkpoint.read_config(found))
    from .configs import from_file  # only this needs transformers

    return from_file(model)


def from_flags(flags: Namespace) -> Shape:
    if not (flags.layers and flags.heads and (flags.width or flags.head_dim)):
        raise UserError(
            "give a MODEL or a config.json, or --layers, --heads and one of --width and --head-dim"
        )
    width = flags.width or flags.heads * flags.head_dim
    plain = ModelConfig(1, 1, flags.layers, width, heads=flags.heads, head_dim=flags.head_dim)
    shape = replace(rebuilt(changed_config(plain, flags)), context=None)
    if flags.width:
        return shape
    note = "Parameters and FLOPs are not counted: they need --width or a MODEL."
    return replace(shape, rest=None, notes=(note,))


def rebuilt(config: ModelConfig) -> Shape:
    """A vocabulary of 1 stands for one that is not known."""
    if config.vocab_size > 1:
        return from_model(config)
    note = "Parameters and FLOPs are those of headlab's blocks, without the embeddings."
    return replace(from_model(config, embeddings=False), notes=(note,))


def changed(shape: Shape, flags: Namespace) -> Shape:
    """A model under the flags that were given."""
    if not (flags.layout or any(getattr(flags, name) for name in SIZES)):
        return shape
    old, config = shape.config, changed_config(shape.config, flags)
    new = rebuilt(config)
    if (config.layers, config.width) == (old.layers, old.width):
        new = replace(new, rest=shape.rest, notes=())
    if from_model(with_layout(old, old.layout)).layers != shape.layers:
        note = f"The flags replace the model's layers with headlab's {config.layout.short_name}."
        new = replace(new, notes=(note, *new.notes))
    notes = shape.notes + new.notes
    return replace(new, context=shape.context, notes=notes, unverified=shape.unverified)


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
    pattern = tuple(changed_layer(spec, old, flags, layout) for spec in old.pattern)
    return with_layout(config, replace(layout, pattern=pattern))


def changed_layer(spec: LayerSpec, old: ModelConfig, flags: Namespace, asked: Layout) -> LayerSpec:
    """A layer keeps its kind and options, unless the flags ask for MLA in place of it, or back."""
    kv_heads = spec.kv_heads or old.kv_heads
    kv_heads = flags.kv_heads or (asked.heads if kv_heads == old.heads else kv_heads)
    if (flags.latent_dim and spec.kind != "delta") or (flags.kv_heads and spec.kind == "latent"):
        (new,) = asked.pattern
        known = attention_class(new.kind).layer_options()
        kept = {name: value for name, value in spec.options.items() if name in known}
        spec = LayerSpec(new.kind, kept | dict(new.options))
    return replace(spec, kv_heads=kv_heads)
