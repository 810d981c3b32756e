"""From the head settings that a user types to a model's shape, and back."""

from dataclasses import replace
from typing import Any

from headlab.errors import UserError
from headlab.model import ModelConfig, default_kv_heads, divisors, match_mha_parameters

from .settings import Settings

SHARED_KEYS = ("layers", "width", "block", "tie_embeddings", "rope_base", "norm_eps")


def fill_heads(settings: Settings) -> Settings:
    """Derive the head settings that were left null, and refuse those that clash."""
    attn, heads, width = settings.attn, settings.heads, settings.model.width
    if settings.head_dim is None and width % heads:
        raise UserError(
            f"heads={heads} does not divide model.width={width}. "
            f"Use one of {divisors(width)[:-1]}, or give a head size as well, "
            f"such as head_dim={max(2, width // heads // 2 * 2)}"
        )
    head_dim = settings.head_dim or width // heads
    kv_heads = settings.kv_heads or default_kv_heads(heads)
    # Any other kind keeps its own name, and is looked up in model/gpt.py.
    fixed = {"mha": heads, "mqa": 1, "mla": None}.get(attn.kind, kv_heads)
    if settings.kv_heads not in (None, fixed):
        raise UserError(
            f"attn={attn.kind} has kv_heads={fixed or 'null'}, not {settings.kv_heads}. "
            f"Leave kv_heads out, or use attn=gqa with kv_heads one of {divisors(heads)}"
        )
    if attn.kind == "mla":
        rope_dim = max(2, head_dim // 4 * 2) if attn.rope_dim is None else attn.rope_dim
        latent_dim = 2 * kv_heads * head_dim - rope_dim
        latent_dim = latent_dim if attn.latent_dim is None else attn.latent_dim
        attn = replace(attn, rope_dim=rope_dim, latent_dim=latent_dim)
    elif attn.latent_dim is not None or attn.rope_dim is not None:
        raise UserError(f"attn.latent_dim and attn.rope_dim need attn=mla, not attn={attn.kind}")
    return replace(settings, attn=attn, kv_heads=fixed, head_dim=head_dim)


def head_config(settings: Settings) -> str:
    """The name that runs are grouped by, such as gqa-h8-kv2. Unusual sizes are added to it."""
    name = f"{settings.attn.kind}-h{settings.heads}"
    if settings.kv_heads:
        name += f"-kv{settings.kv_heads}"
    if settings.heads * (settings.head_dim or 0) != settings.model.width:
        name += f"-d{settings.head_dim}"
    unset = replace(settings.attn, latent_dim=None, rope_dim=None)
    if settings.attn != fill_heads(replace(settings, attn=unset)).attn:
        name += f"-c{settings.attn.latent_dim}-r{settings.attn.rope_dim}"
    return name


def model_config(settings: Settings, vocab_size: int) -> ModelConfig:
    model, kind = settings.model, settings.attn.kind
    assert settings.head_dim
    usual_mlp = 4 * model.width if model.block == "gpt2" else -(-model.width // 12) * 32
    config = ModelConfig(
        **{key: getattr(model, key) for key in SHARED_KEYS},
        vocab_size=vocab_size,
        context=model.context,
        dropout=model.dropout,
        mlp_width=model.mlp_width or usual_mlp,
        heads=settings.heads,
        kv_heads=settings.kv_heads,
        head_dim=settings.head_dim,
        attention="grouped" if kind in ("mha", "gqa", "mqa") else {"mla": "latent"}.get(kind, kind),
        latent_dim=settings.attn.latent_dim,
        rope_dim=settings.attn.rope_dim,
    )
    return match_mha_parameters(config) if settings.match == "params" else config


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """The flat settings that an existing model fixes."""
    return {f"model.{key}": getattr(config, key) for key in (*SHARED_KEYS, "mlp_width")} | {
        "attn.kind": config.kind,
        "attn.latent_dim": config.latent_dim,
        "attn.rope_dim": config.rope_dim,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "match": "none",
    }
