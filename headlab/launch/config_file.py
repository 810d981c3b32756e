"""Settings that come nested: in a YAML file under -cd and -cn, or as a sweep agent's dictionary."""

import ast
import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from headlab.errors import UserError
from headlab.files import user_path
from headlab.run_folder import flatten
from headlab.training.settings import SECTIONS

from .overrides import quote


def own_config(
    config_dir: str | None, name: str, typed: list[str]
) -> tuple[str, str | None, list[str]]:
    """The primary config's name, its folder if that is not conf/, and the overrides."""
    overrides = [override for word in typed for override in spelled_out(word)]
    if not config_dir:
        return name, None, overrides
    folder = user_path(config_dir).absolute()
    if not folder.is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder")
    if name:
        config = read_config(folder, name)
        if "defaults" in config:  # Hydra's own form. Its groups go before those of conf/
            ConfigStore.instance().store("own_config", config)  # Hydra would not read a .yml
            return "own_config", str(folder), ["hydra.searchpath=[pkg://headlab.conf]", *overrides]
        overrides = as_overrides(OmegaConf.to_container(config)) + overrides  # as if typed first
    return "", None, [f"hydra.searchpath=[{quote(f'file://{folder}')}]", *overrides]


def read_config(folder: Path, name: str) -> DictConfig:
    files = [folder / f"{name}{suffix}" for suffix in (".yaml", ".yml", "")]
    file = next((file for file in files if file.is_file()), None)
    if not file:
        raise UserError(f"{folder} has no {name}.yaml or {name}.yml")
    try:  # PyYAML alone would drop the first of two equal keys
        config = OmegaConf.load(io.BytesIO(file.read_bytes()))
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UserError(f"{file} cannot be read: {' '.join(str(error).split())}") from None
    if not (isinstance(config, DictConfig) and config):
        raise UserError(f"{file} holds no settings. Write them as key: value")
    return config


def spelled_out(word: str) -> list[str]:
    """`wandb agent` passes nested parameters as Python prints them: train={'lr': 0.01}."""
    key, _, value = word.partition("=")
    if key in (*SECTIONS, "attn", "target") and value.startswith("{'"):
        with suppress(ValueError, SyntaxError):
            return as_overrides({key: ast.literal_eval(value)})
    return [word]


def as_overrides(nested: Any) -> list[str]:
    return [f"{key}={as_value(value)}" for key, value in flatten(nested).items()]


def as_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(as_value, value))}]"
    if isinstance(value, str):  # ${heads} still interpolates
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)
