"""What to tell the user when a command cannot run."""

import difflib

from hydra.errors import MissingConfigException, OverrideParseException

from .overrides import KEYS

# What other tools call a setting
ALIASES = {"ckpt_path": "resume", "ckpt": "resume", "checkpoint": "resume", "n_head": "heads"}
ALIASES |= {"max_steps": "train.steps", "max_iters": "train.steps", "learning_rate": "train.lr"}
ALIASES |= {"n_layer": "model.layers", "n_embd": "model.width", "block_size": "model.context"}


def unknown_key(key: str) -> str:
    last = key.rpartition(".")[2]
    near = [k for k in KEYS if last == k.rpartition(".")[2] or ALIASES.get(last) == k]
    near = [k for k in near if k.startswith("target") == key.startswith("target")]
    near = near or difflib.get_close_matches(key, KEYS, n=3, cutoff=0.5)
    hint = f"Did you mean {' or '.join(near)}? " if near else ""
    return f"there is no setting {key}. {hint}--help lists them all"


def hydra_error(error: Exception) -> str:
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


def out_of_memory(rows: int) -> str:
    smaller = f"train.micro_batch_size={rows // 2}, which gives the same result"
    return (
        f"out of memory with {rows} sequence(s) on a device at once. "
        f"Try {smaller if rows > 1 else 'a shorter model.context (train.micro_batch_size is 1)'}; "
        "or train.activation_checkpointing=true; or trainer.strategy=fsdp on several devices"
    )
