"""What earlier releases stored, in today's form. Nothing else knows of the older formats."""

import math
from typing import Any

from headlab.model import GroupedAttention, attention_class


def model_config(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 kept the model's kind and MLA's sizes beside the pattern of its layers."""
    config = dict(old)
    kind = config.pop("attention")
    sizes = {name: config.pop(name) for name in ("latent_dim", "rope_dim")}
    pattern = config.get("pattern") or [
        {"kind": kind, "options": sizes if kind == "latent" else {}}
    ]
    period = math.lcm(len(pattern), *(spec["options"].get("full_every") or 1 for spec in pattern))
    config["pattern"] = [layer_spec(pattern[n % len(pattern)], n) for n in range(period)]
    return config


def layer_spec(old: dict[str, Any], layer: int) -> dict[str, Any]:
    """Every layer of a hybrid carried the options of the whole."""
    kind, options = attention_class(old["kind"]), dict(old["options"])
    if issubclass(kind.Options, GroupedAttention.Options):
        every = options.pop("full_every", None)
        if every and (layer + 1) % every == 0:
            options.pop("window", None)
    own = kind.layer_options()
    return {"kind": old["kind"], "options": {k: v for k, v in options.items() if k in own}}
