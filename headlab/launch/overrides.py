"""The command line made fit for Hydra, and Hydra's errors made fit for people."""

import difflib
import re
import sys
from dataclasses import fields
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, open_dict

from headlab.errors import UserError
from headlab.plugins import load_plugins
from headlab.training.settings import SECTIONS, Settings

TARGET = "layers width heads head_dim context cache_budget batch dtype cache_bits"
# These belong to a whole sweep, and no run carries them.
SWEEP_DEFAULTS = {"max_seeds": None, "margin": 0.02, "workers": "auto"}
SWEEP_DEFAULTS |= {f"target.{key}": None for key in TARGET.split()}
KEYS = [f"{name}.{f.name}" for name, section in SECTIONS.items() for f in fields(section)]
KEYS += [*(f.name for f in fields(Settings)), "experiment"]
PATH_KEYS = ("data.path", "data.val_path", "init")
TEXT_KEYS = (
    *(*PATH_KEYS, "out", "resume", "data.column", "data.delimiter"),
    *("wandb.project", "wandb.group", "wandb.name"),
)
# What other tools call a setting
ALIASES = {"ckpt_path": "resume", "ckpt": "resume", "checkpoint": "resume", "n_head": "heads"}
ALIASES |= {"max_steps": "train.steps", "max_iters": "train.steps", "learning_rate": "train.lr"}
ALIASES |= {"n_layer": "model.layers", "n_embd": "model.width", "block_size": "model.context"}


def register_schema() -> None:
    schema: DictConfig = OmegaConf.structured(Settings)
    OmegaConf.set_readonly(schema, False)  # frozen dataclasses would refuse every override
    for name, section in SECTIONS.items():
        schema[name] = OmegaConf.structured(section)
        OmegaConf.set_readonly(schema[name], False)
    schema.attn = dict.fromkeys(["kind", "latent_dim", "rope_dim"])
    OmegaConf.set_struct(schema.attn, False)  # Layout checks these against the kind's Options
    with open_dict(schema):
        for key, value in SWEEP_DEFAULTS.items():
            OmegaConf.update(schema, key, value)
    ConfigStore.instance().store(name="schema", node=schema)
    load_plugins()
    if kinds := sys.modules.get("headlab.model.kinds") or sys.modules.get("model.kinds"):
        for kind in kinds.KINDS.keys() - set(kinds.FILES):
            ConfigStore.instance().store(group="attn", name=kind, node={"kind": kind})


def quote(text: str) -> str:
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # OmegaConf interpolates even inside quotes
    return QuotedString(escaped, Quote.single).with_quotes()


def literal(override: str, sweeping: bool) -> str:
    """Paths and names are taken as typed. In a sweep, commas may separate paths that exist."""
    key, _, value = override.partition("=")
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if key == "wandb.tags" and not value.startswith("["):
        tags = (value[1:-1] if quoted else value).split(",")
        return f"{key}=[{','.join(quote(tag) for tag in tags if tag not in ('', 'null'))}]"
    if key.lstrip("+") not in TEXT_KEYS or value == "null" or quoted or value.startswith("choice("):
        return override
    values = value.split(",")
    if not (sweeping and key in PATH_KEYS and all(Path(v).expanduser().exists() for v in values)):
        values = [value]
    return f"{key}={','.join(map(quote, values))}"


def require_known(key: str) -> None:
    if key in (*KEYS, *SWEEP_DEFAULTS) or key.startswith(("attn.", "hydra")):
        return
    last = key.rpartition(".")[2]
    near = [k for k in KEYS if last == k.rpartition(".")[2] or ALIASES.get(last) == k]
    near = near or difflib.get_close_matches(key, [*KEYS, *SWEEP_DEFAULTS], n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    raise UserError(f"there is no setting {key}. {hint}--help lists them all")


def explain(error: Exception) -> str:
    """One of Hydra's or OmegaConf's errors, without their internals."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        own = ", or a kind in a file that HEADLAB_PLUGINS names" if group == "attn" else ""
        return f"{group}={choice} must be one of {', '.join(dict.fromkeys(error.options))}{own}"
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}. Write settings as key=value"
    if "Ambiguous value" in str(error):
        return f"{str(error).splitlines()[0]}. To sweep over the values, add -m"
    lines = [str(cause).splitlines()[0] for cause in (error, error.__cause__) if cause]
    return ": ".join(lines)
