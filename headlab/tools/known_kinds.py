"""Which models the tools that look at single heads can take."""

from dataclasses import replace

from headlab.errors import UserError
from headlab.model import ModelConfig


def require_known(config: ModelConfig, rewrites: bool = True) -> None:
    """Reading heads takes any softmax layout that is built in. Rewriting weights takes fewer."""
    if config.is_stock or (not rewrites and config.kinds <= {"grouped", "latent"}):
        return
    if rewrites and replace(config, cache_bits=()).is_stock:
        raise UserError("this model's cache is quantised. Run this command before quantising it")
    found = dict.fromkeys(
        spec.kind + "".join(f" {k}={v}" for k, v in spec.options.items() if spec.kind != "lowrank")
        for spec in map(config.spec, range(config.layers))
    )
    has = ", ".join([*found, *(n for n in config.extras if n not in ("pattern", "cache_bits"))])
    tools = "prune and convert --kv-heads know only plain"
    tools = tools if rewrites else "heads knows only the built-in"
    raise UserError(
        f"{tools} MHA, GQA, MQA and MLA, and this model has: {has}. "
        "Give a model of one of those four kinds"
    )
