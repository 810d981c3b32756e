"""For the tools that read a layer's insides: each names the kinds and options that it knows."""

from collections.abc import Collection, Mapping

from headlab.errors import UserError
from headlab.model import ModelConfig

PLAIN = {"grouped": (), "latent": ("latent_dim", "rope_dim")}
READABLE = PLAIN | {"grouped": ("window", "share", "qk_norm", "gate")}


def unknown_parts(config: ModelConfig, known: Mapping[str, Collection[str]]) -> list[str]:
    """The model's kinds that are not keys of `known`, and options that are not under their kind."""
    found = []
    for spec in config.pattern:
        if spec.kind not in known:
            found.append(spec.kind)
        else:
            found += [f"attn.{name}" for name in spec.options if name not in known[spec.kind]]
    return list(dict.fromkeys(found))


def require_known(config: ModelConfig, rewrites: bool = True) -> None:
    """Reading heads takes more layouts than rewriting their weights does."""
    found = unknown_parts(config, PLAIN if rewrites else READABLE)
    if rewrites:
        found += [n for n in ("rope_scaling", "rope_features", "qkv_bias") if getattr(config, n)]
        found += ["KV heads that differ by layer"] * any(spec.kv_heads for spec in config.pattern)
    if found:
        tools = "prune and convert --kv-heads know only plain" if rewrites else "heads knows only"
        raise UserError(
            f"{tools} MHA, GQA, MQA and MLA, and this model has: {', '.join(found)}. "
            "Give a model of one of those four kinds"
        )
    if rewrites and config.cache_bits:
        raise UserError("this model's cache is quantised. Run this command before quantising it")
