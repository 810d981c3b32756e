"""The attention that each tool understands. These tools read a layer's insides, so they refuse
whatever is not listed here: a new option, or a subclass, may compute something else."""

from headlab.errors import UserError
from headlab.model import ModelConfig

PRUNABLE = {"grouped", "latent", "latent_dim", "rope_dim", "window", "nope", "qk_norm", "gate"}
PRUNABLE |= {"rope_features", "qkv_bias"}
# Kinds, their options, and the fields of `ModelConfig` that change attention
KNOWN = {
    "heads": PRUNABLE | {"share", "conv", "sink", "cache_bits"},
    "prune": PRUNABLE,
    "convert --kv-heads": {"grouped", "window", "nope"},
}
NAMES = {"latent": "MLA"}


def unknown(config: ModelConfig, tool: str) -> list[str]:
    """What this model has and the tool does not know."""
    fields = "rope_features", "qkv_bias", "cache_bits", "cache_recent"
    found = {name for name in fields if getattr(config, name)}
    for spec in map(config.spec, range(config.layers)):
        found.update(
            spec.options if spec.kind in KNOWN[tool] else [NAMES.get(spec.kind, spec.kind)]
        )
    return sorted(found - KNOWN[tool])


def require_known(config: ModelConfig, tool: str) -> None:
    if config.groups and not any(config.groups):
        raise UserError("this model has no heads left. Give the one that it was pruned from")
    found = unknown(config, tool)
    if found and all(name.startswith("cache_") for name in found):
        raise UserError(f"this model's cache is quantised. Run {tool} before quantising it")
    if found:
        kinds = "MHA, GQA, MQA and MLA" if "latent" in KNOWN[tool] else "MHA and GQA"
        raise UserError(
            f"{tool} knows only the built-in {kinds}, and not this model's {', '.join(found)}. "
            "Give a model without that. evaluate, bench and convert --ratio take more kinds"
        )
