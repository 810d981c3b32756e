"""The command line made fit for Hydra, and Hydra's errors made fit for people."""

import difflib
import re
from dataclasses import is_dataclass
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf

from .settings import Settings

PATH_KEYS = ("data.path", "data.val_path", "init")
TEXT_KEYS = (
    *PATH_KEYS,
    "out",
    "resume",
    "data.column",
    "data.delimiter",
    "wandb.project",
    "wandb.group",
)
SECTIONS = {name: kind for name, kind in Settings.__annotations__.items() if is_dataclass(kind)}
KEYS = [
    *Settings.__annotations__,
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.__annotations__),
    "experiment",
]


def register_schema() -> None:
    schema: DictConfig = OmegaConf.structured(Settings)
    OmegaConf.set_readonly(schema, False)  # frozen dataclasses would refuse every override
    for name, section in SECTIONS.items():
        schema[name] = OmegaConf.structured(section)
        OmegaConf.set_readonly(schema[name], False)
    ConfigStore.instance().store(name="schema", node=schema)


def quote(text: str) -> str:
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf interpolates even inside quotes
    return QuotedString(escaped, Quote.single).with_quotes()


def literal(override: str, sweeping: bool) -> str:
    """Paths and names are taken as typed. In a sweep, commas may separate paths that exist."""
    key, _, value = override.partition("=")
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key.lstrip("+") not in TEXT_KEYS or value == "null" or quoted:
        return override
    values = value.split(",")
    if not (sweeping and key in PATH_KEYS and all(Path(v).expanduser().exists() for v in values)):
        values = [value]
    return f"{key}={','.join(map(quote, values))}"


def unknown_key(key: str) -> str:
    near = [known for known in KEYS if known.endswith(f".{key}")]
    near = near or difflib.get_close_matches(key, KEYS, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    return f"there is no setting {key}. {hint}--help lists them all"


def explain(error: Exception) -> str:
    """One of Hydra's or OmegaConf's errors, without their internals."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={choice} must be one of {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}. Write settings as key=value"
    if "Ambiguous value" in str(error):
        return f"{str(error).splitlines()[0]}. To sweep over the values, add -m"
    lines = [str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause]
    return ": ".join(lines)
