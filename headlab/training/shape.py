"""From the head settings that a user types to a model's shape, and back."""

from dataclasses import asdict, replace

from headlab.model import Layout, ModelConfig, match_mha_parameters
from headlab.run_folder import flatten

from .settings import Flat, Settings

SHARED_KEYS = ("layers", "width", "block", "tie_embeddings", "rope_base", "norm_eps")


def layout_of(settings: Settings) -> Layout:
    return Layout.from_settings(flatten(asdict(settings)))


def fill_heads(settings: Settings) -> Settings:
    """Derive the head settings that were left null, and refuse those that clash."""
    flat = layout_of(settings).settings
    attn = {"latent_dim": None, "rope_dim": None}
    attn |= {key[5:]: value for key, value in flat.items() if key.startswith("attn.")}
    sizes = {key: flat[key] for key in ("heads", "kv_heads", "head_dim")}
    return replace(settings, attn=attn, **sizes)


def head_config(settings: Settings, config: ModelConfig | None = None) -> str:
    return config.name if config else layout_of(settings).name


def model_config(settings: Settings, vocab_size: int) -> ModelConfig:
    keys = (*SHARED_KEYS, "context", "dropout", "mlp_width")
    shape = {key: getattr(settings.model, key) for key in keys}
    config = ModelConfig(vocab_size, heads=1, head_dim=2, **shape).with_layout(layout_of(settings))
    return match_mha_parameters(config) if settings.match == "params" else config


def settings_of(config: ModelConfig) -> Flat:
    """The settings that an existing model fixes."""
    shape = {f"model.{key}": getattr(config, key) for key in (*SHARED_KEYS, "mlp_width")}
    return shape | config.layout.settings | {"match": "none"}
