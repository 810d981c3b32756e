"""The keys that Hydra takes, and typed values made fit for its grammar."""

import re
import sys
from dataclasses import fields

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, open_dict

from headlab.files import user_path
from headlab.plugins import load_plugins
from headlab.training.settings import SECTIONS, Settings

TARGET = "layers width heads head_dim context cache_budget batch dtype cache_bits layout"
# These belong to a whole sweep, and no run carries them.
SWEEP_DEFAULTS = {"max_seeds": None, "margin": 0.02, "workers": "auto", "baseline": None}
SWEEP_DEFAULTS |= {"first_seed": 0, "recall_seeds": 0, "longer": 4}
SWEEP_DEFAULTS |= {f"target.{key}": None for key in TARGET.split()}
KEYS = [f"{name}.{f.name}" for name, section in SECTIONS.items() for f in fields(section)]
KEYS += [*(f.name for f in fields(Settings)), *SWEEP_DEFAULTS, "experiment"]
PATH_KEYS = ("data.path", "data.val_path", "init")
TEXT_KEYS = [*PATH_KEYS, "out", "resume", "data.column", "data.delimiter"]
TEXT_KEYS += ["wandb.project", "wandb.group", "wandb.name"]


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
    store = ConfigStore.instance().store
    store("schema", schema)
    # conf/config.yaml by another name, under which it is found from a user's folder too
    store("usual", {"defaults": ["config"]})
    load_plugins()
    if kinds := sys.modules.get("headlab.model.kinds") or sys.modules.get("model.kinds"):
        for kind in kinds.KINDS.keys() - set(kinds.FILES):
            store(kind, {"kind": kind}, group="attn")


def by_key(overrides: list[str]) -> dict[str, str]:
    """The last value of each key, as text."""
    return {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in overrides)}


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
    if key in ("study", "experiment"):  # Hydra's word for no choice of a group is []
        return re.sub(r"(?<=[=,])null(?=,|$)", "[]", override)
    if key in (*SECTIONS, "attn") and (value == "null" or value.isdecimal()):
        return f"{key}={quote(value)}"  # as a name, so that Hydra answers with the choices
    if key.lstrip("+") not in TEXT_KEYS or value == "null" or quoted or value.startswith("choice("):
        return override
    values = value.split(",")
    if not (sweeping and key in PATH_KEYS and all(user_path(v).exists() for v in values)):
        values = [value]
    return f"{key}={','.join(map(quote, values))}"
