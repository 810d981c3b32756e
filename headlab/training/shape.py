"""From the head settings that a user types to a model's shape, and back."""

import sys
import zlib
from dataclasses import asdict, fields, replace
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from headlab.errors import UserError
from headlab.layouts import LETTERS, layout_name, parse_layout
from headlab.model import (
    ModelConfig,
    attention_class,
    default_kv_heads,
    default_latent_sizes,
    divisors,
    match_mha_parameters,
    skeleton,
    with_attention,
)

from .settings import Flat, Settings

SHARED_KEYS = ("layers", "width", "block", "tie_embeddings", "rope_base", "norm_eps")
CLASSES = {"mha": "grouped", "gqa": "grouped", "mqa": "grouped", "mla": "latent"}
LATENT_SIZES = ("latent_dim", "rope_dim")  # MLA's, which `ModelConfig` holds itself


def option_defaults(kind: str) -> dict[str, Any]:
    options = attention_class(CLASSES.get(kind, kind)).Options
    defaults = {option.name: option.default for option in fields(options)}
    if taken := defaults.keys() & {"kind", *LETTERS.values()}:
        raise UserError(f"attn={kind} has an option {taken.pop()!r}, which names use. Rename it")
    return defaults


def typed_options(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    """The kind's options with its defaults filled in, less those that are simply off."""
    defaults = option_defaults(kind)
    if unknown := [name for name in given if name not in defaults]:
        cure = f"Its own are {', '.join(defaults)}" if defaults else "It has none"
        cure = "That needs attn=mla" if unknown[0] in LATENT_SIZES else cure
        raise UserError(f"attn={kind} has no setting attn.{unknown[0]}. {cure}")
    try:
        schema = OmegaConf.structured(attention_class(CLASSES.get(kind, kind)).Options)
        values: Any = OmegaConf.to_container(OmegaConf.merge(schema, given), throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"attn.{error.key}: {str(error).splitlines()[0]}") from None
    off = [k for k, v in values.items() if v is defaults[k] and (v is None or v is False)]
    return {name: value for name, value in values.items() if name not in off}


def layout_settings(name: str) -> Flat:
    """What layout=NAME stands for."""
    spelled = parse_layout(name, option_defaults)
    kind = spelled["attn.kind"]
    given = {k: spelled[f"attn.{k}"] for k in option_defaults(kind) if f"attn.{k}" in spelled}
    typed = typed_options(kind, given)
    return spelled | {f"attn.{option}": typed.get(option) for option in given}


def options_of(settings: Settings) -> dict[str, Any]:
    """The `attn.*` settings that belong to the kind's class."""
    kind = settings.attn["kind"]
    others, own = ("kind", *LATENT_SIZES) if kind == "mla" else ("kind",), option_defaults(kind)
    nullable = own.keys() - LATENT_SIZES  # elsewhere null says that the key is not meant
    return {
        k: v
        for k, v in settings.attn.items()
        if k not in others and (v is not None or k in nullable)
    }


def fill_heads(settings: Settings) -> Settings:
    """Derive the head settings that were left null, and refuse those that clash."""
    kind, heads, width = settings.attn["kind"], settings.heads, settings.model.width
    if settings.head_dim is None and width % heads:
        raise UserError(
            f"heads={heads} does not divide model.width={width}. "
            f"Use one of {divisors(width)[:-1]}, or give a head size as well, "
            f"such as head_dim={max(2, width // heads // 2 * 2)}"
        )
    head_dim = settings.head_dim or width // heads
    usual = settings.kv_heads or default_kv_heads(heads)
    kv_heads = {"mha": heads, "mqa": 1, "mla": None}.get(kind, usual)
    if settings.kv_heads not in (None, kv_heads):
        raise UserError(
            f"attn={kind} has kv_heads={kv_heads or 'null'}, not {settings.kv_heads}. "
            f"Leave kv_heads out, or use attn=gqa with kv_heads one of {divisors(heads)}. "
            "To sweep unlike kinds, name them: layout=gqa-kv4,gqa-kv2,mla"
        )
    attn = {
        "kind": kind,
        **dict.fromkeys(LATENT_SIZES),
        **typed_options(kind, options_of(settings)),
    }
    if kind == "mla":
        latent_dim, rope_dim = (settings.attn.get(name) for name in LATENT_SIZES)
        if not all(size is None or type(size) is int for size in (latent_dim, rope_dim)):
            raise UserError("attn.latent_dim and attn.rope_dim must be whole numbers")
        usual_latent, attn["rope_dim"] = default_latent_sizes(heads, head_dim, rope_dim)
        attn["latent_dim"] = usual_latent if latent_dim is None else latent_dim
    return replace(settings, attn=attn, kv_heads=kv_heads, head_dim=head_dim)


def head_config(settings: Settings, config: ModelConfig | None = None) -> str:
    """The name that runs are grouped by, such as gqa-h8-kv2. What is unusual is added to it."""
    kind, heads, head_dim = settings.attn["kind"], settings.heads, settings.head_dim or 0
    spelled: Flat = {"heads": heads} | ({"kv_heads": settings.kv_heads} if kind != "mla" else {})
    if heads * head_dim != settings.model.width:
        spelled["head_dim"] = head_dim
    sizes = {f"attn.{name}": settings.attn[name] for name in LATENT_SIZES}
    if kind == "mla" and tuple(sizes.values()) != default_latent_sizes(heads, head_dim):
        spelled |= sizes
    defaults = option_defaults(kind)
    spelled |= {f"attn.{k}": v for k, v in options_of(settings).items() if v != defaults[k]}
    name = layout_name(kind, spelled)
    # The settings cannot tell which heads were pruned, or the pattern and bits of an init=.
    if config and (pruned := sum(config.heads - sum(sizes) for sizes in config.groups or ())):
        name += f"-pruned{pruned}-{digest(config.groups)}"
    if config and config.pattern != model_config(settings, config.vocab_size).pattern:
        name += f"-pattern{digest([asdict(spec) for spec in config.pattern])}"
    if config and config.cache_bits:
        name += f"-bits{digest(config.cache_bits)}"
    return name


def digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def model_config(settings: Settings, vocab_size: int) -> ModelConfig:
    model, kind = settings.model, settings.attn["kind"]
    sizes: dict[str, Any] = {"mlp_width": model.mlp_width, "head_dim": settings.head_dim}
    if kind == "mla":
        sizes |= {"attention": "latent"} | {name: settings.attn[name] for name in LATENT_SIZES}
    config = ModelConfig(
        **{key: getattr(model, key) for key in (*SHARED_KEYS, "context", "dropout")},
        vocab_size=vocab_size,
        heads=settings.heads,
        kv_heads=settings.kv_heads,
        **sizes,
    )
    if (settings.attn.get("full_every") or 0) > model.layers:
        raise UserError(f"attn.full_every leaves no full layer among model.layers={model.layers}")
    config = with_attention(config, CLASSES.get(kind, kind), **options_of(settings))
    return match_mha_parameters(config) if settings.match == "params" else config


def check_costs(config: ModelConfig) -> None:
    """`plan` and `compare` believe `cost()`, so say when a new kind's is not what it allocates."""
    for attention in skeleton(config).attentions[: len(config.pattern) or 1]:
        held = sum(tensor.numel() for tensor in attention.new_state(1, config.context).tensors)
        if held != (claimed := attention.cost().elements(config.context)):
            print(
                f"warning: attn={attention.kind} allocates {held:,} elements per row and layer, "
                f"and its cost() says {claimed:,}",
                file=sys.stderr,
            )


def settings_of(config: ModelConfig) -> Flat:
    """The settings that an existing model fixes."""
    own = [spec.options for spec in config.pattern if spec.kind == config.attention]
    attn = {"kind": config.kind, "latent_dim": config.latent_dim, "rope_dim": config.rope_dim}
    return {
        **{f"model.{key}": getattr(config, key) for key in (*SHARED_KEYS, "mlp_width")},
        **{f"attn.{key}": value for key, value in (attn | dict(*own[:1])).items()},
        **{key: getattr(config, key) for key in ("heads", "kv_heads", "head_dim")},
        "match": "none",
    }
