"""A model's layers and weights in other tools' terms, and which of their classes fits them.

Only GGUF's export shows that none fits. That for transformers then writes our own model_type.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig
from headlab.native.source import difference
from headlab.pretrained.families import (
    DELTA,
    FULL,
    LATENT,
    LINEAR,
    WINDOW,
    Family,
    delta_sizes,
)
from headlab.pretrained.weights import links

# Any other kind or option is refused, so that a new one is never dropped in silence.
KNOWN = {"grouped": ("window", "qk_norm", "gate", "nope"), "latent": LATENT, "delta": DELTA}


class Layers:
    def __init__(self, config: ModelConfig) -> None:
        if difference():  # an edit can change the arithmetic without adding an option or a weight
            raise UserError(
                "model/ has been edited, and llama.cpp would not follow. Use --format hf, or if "
                "this model computes what it did before, run: python -m headlab.native"
            )
        specs = [config.spec(layer) for layer in range(config.layers)]
        for spec in specs:
            if spec.kind not in KNOWN:
                raise UserError(f"{spec.kind} layers cannot be exported as GGUF. Use --format hf")
            if unknown := spec.options.keys() - KNOWN[spec.kind]:
                raise UserError(f"attn.{min(unknown)} cannot be exported as GGUF. Use --format hf")
        windows = [spec.options.get("window", config.context) for spec in specs]
        self.types = [  # as in layer_types
            LINEAR if spec.kind == "delta" else WINDOW if window < config.context else FULL
            for spec, window in zip(specs, windows, strict=True)
        ]
        self.has_rope = [int(not spec.options.get("nope")) for spec in specs]
        softmax = [spec for spec in specs if spec.kind != "delta"]
        mla = alike("being MLA", (spec.kind == "latent" for spec in softmax))
        self.window = alike("the size of the window", (n for n in windows if n < config.context))
        present = {
            "gpt2": config.block == "gpt2",
            "mla": mla,
            "delta": LINEAR in self.types,
            "window": self.window,
            "full_every": self.window and FULL in self.types,
            "nope": not all(self.has_rope),
            "qkv_bias": softmax and config.qkv_bias and not config.bias,
            "rope_scaling": config.rope_scaling,
            "rope_features": config.rope_features,
        }
        for option in "qk_norm", "gate":
            # With linear layers alone, what a class does in its other layers does not matter.
            present[option] = not softmax or alike(option, (s.options.get(option) for s in softmax))
        self.features = {name for name, value in present.items() if value}
        sizes = [spec.options for spec in specs if spec.kind == ("latent" if mla else "delta")]
        if not mla:
            sizes = [delta_sizes(config.heads, config.head_dim, options) for options in sizes]
        self.sizes = alike("their sizes", sizes) or {}  # of MLA or of DeltaNet

        what = "their heads (it was pruned unevenly)" if config.groups else "their KV heads"
        groups = [config.group_sizes(n) for n, name in enumerate(self.types) if name != LINEAR]
        group = alike(what, groups) if groups else [config.heads]
        if not alike(what, group):
            raise UserError("this model has no heads left, and GGUF needs some. Use --format hf")
        # With the heads that pruning has left.
        self.config = replace(config, heads=sum(group), kv_heads=len(group), groups=None)
        if present["gpt2"] and sum(group) * config.head_dim != config.width:
            raise UserError(
                "other tools' GPT-2 needs heads × head_dim = width. This model has "
                f"{sum(group)} heads of {config.head_dim} and width {config.width}. Use --format hf"
            )

    def choose(self, offered: dict[str, Family]) -> str:
        """The first of a tool's classes that computes these layers."""
        hint = ""
        for name, family in offered.items():
            if self.features <= {*family.always, *family.optional}:
                if not (needed := set(family.always) - self.features):
                    return name
                hint = hint or f" Its {name} also needs {' and '.join(sorted(needed))}."
        raise UserError(
            f"llama.cpp has no model with {' and '.join(sorted(self.features))}.{hint} "
            "Use --format hf"
        )


def alike(what: str, values: Iterable[Any]) -> Any:
    """The one value that all layers have, or None if there are none."""
    first, *others = list(values) or [None]
    if any(value != first for value in others):
        raise UserError(f"this model's layers differ in {what}, as GGUF's cannot. Use --format hf")
    return first


def their_tensors(model: GPT, model_type: str, interleaved: bool) -> dict[str, Tensor]:
    table, ours = links(model, model_type, interleaved), model.state_dict()
    taken = {name for link in table.values() for name in (link.ours, link.gate)}
    # An edit to model/ can add weights without adding an option.
    if left := [name for name, _ in model.named_parameters() if name not in taken]:
        raise UserError(f"{left[0]} cannot be exported: other tools have no such weight")
    return {name: link.read(ours) for name, link in table.items()}


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    precision = DTYPES[dtype] if tensor.is_floating_point() else tensor.dtype
    stored = tensor.to("cpu", precision, copy=True).contiguous()  # tied weights part here
    if not stored.isfinite().all():
        raise UserError(
            f"{name} reaches {tensor.abs().max():.4g}, which overflows {dtype}. "
            "Use --dtype bf16 or fp32"
        )
    return stored
