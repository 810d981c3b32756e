"""A model's config as plain values, the same in a checkpoint and in an export's config.json."""

from collections.abc import Mapping
from typing import Any

from headlab.errors import UserError
from headlab.model import ModelConfig
from headlab.plugins import load_plugins

FORMAT_VERSION = 3


def pack_config(config: ModelConfig) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "config": config.to_dict()}


def config_of(saved: Mapping[str, Any], path: object) -> ModelConfig:
    load_plugins()  # a checkpoint names its kinds of attention, and never imports them
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {saved['format_version']}, and this headlab reads up "
                f"to {FORMAT_VERSION}. Upgrade headlab"
            )
        if saved["format_version"] < FORMAT_VERSION:
            from headlab import migrate

            return ModelConfig(**migrate.model_config(saved["config"]))
        return ModelConfig(**saved["config"])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: its config cannot be read ({error})") from error
