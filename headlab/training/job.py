"""One run's settings, completed and checked before any long work."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from headlab import checkpoint
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import ModelConfig, count_parameters

from .folder import RunFolder
from .hardware import Hardware, find_hardware
from .settings import Settings, flatten, from_flat
from .shape import fill_heads, head_config, model_config, settings_of

Flat = dict[str, Any]
BASE_LR = {"muon": 0.01, "adamw": 0.003}  # at width 128

# These may change when a run goes on. Whether the data changed is decided by its hash.
MAY_CHANGE = (
    *("out", "resume", "study", "compile", "trainer.", "wandb.", "data."),
    *("train.micro_batch_size", "train.activation_checkpointing", "train.stop_after"),
    *("train.log_every", "train.eval_every", "train.save_every"),
)


@dataclass(frozen=True)
class Job:
    settings: Settings
    hardware: Hardware
    command: list[str]  # the arguments as typed
    sweep: Path | None  # the sweep's folder

    @property
    def folder(self) -> RunFolder:
        assert self.settings.out
        return RunFolder(Path(self.settings.out))


def plan_job(
    flat: Flat, chosen: set[str], command: list[str], swept: Mapping[str, str] | None, here: bool
) -> Job:
    """`chosen` are the keys that the user set. In a sweep, `swept` has this run's share of it.

    With `here` false the job will run on another machine, so this one's devices are not checked.
    """
    flat = flat | {
        key: str(Path(flat[key]).expanduser().absolute())
        for key in ("out", "resume", "data.path", "data.val_path")
        if flat[key]
    }
    for key in ("data.path", "data.val_path"):
        if here and flat[key] and not Path(flat[key]).exists() and not set(flat[key]) & set("*?["):
            raise UserError(f"{key}={flat[key]} does not exist. Give a file, a folder or a glob")
    if flat["resume"]:
        if swept is not None:
            raise UserError("resume= takes one run. To go on with a sweep, repeat it with its out=")
        flat = resumed(flat, chosen)
    elif flat["init"]:
        flat = initialised(flat, chosen)
    settings = fill_schedule(fill_heads(from_flat(flat)))
    typed_momentum = any(word.startswith("optimizer.momentum=") for word in command)
    if typed_momentum and settings.optimizer.kind != "muon":
        raise UserError("optimizer.momentum is Muon's. Add optimizer=muon, or set optimizer.betas")
    if settings.wandb.mode == "online":
        from headlab.tracking import require_login

        require_login()
    count_parameters(model_config(settings, vocab_size=1024))  # an impossible shape ends here
    hardware = find_hardware(settings) if here else Hardware("cpu", 1, 1, "32-true", 1)

    name, sweep = head_config(settings), None
    if swept is not None:
        assert settings.out
        sweep = Path(settings.out)
        extras = [f"{key.rpartition('.')[2]}-{Path(value).name}" for key, value in swept.items()]
        name = re.sub(r"[^\w.-]+", "_", "-".join([name, *extras, f"seed{settings.seed}"]))
        group = settings.wandb.group or sweep.name
        settings = replace(
            settings, out=str(sweep / name), wandb=replace(settings.wandb, group=group)
        )
    elif not settings.out:
        settings = replace(settings, out=str(new_folder(name)))
    job = Job(settings, hardware, command, sweep)
    if sweep and job.folder.holds_run():
        before, now = job.folder.read_settings(), flatten(asdict(settings))
        # A finished run is skipped unread, so here other data must be caught by its settings.
        keys = [key for key in now if key.startswith("data.") or not key.startswith(MAY_CHANGE)]
        refuse_changes(f"the run in {settings.out}", before, now, keys, "Give a new out=")
    return job


def new_folder(name: str) -> Path:
    # To the millisecond, so that runs started together get folders of their own.
    return Path("runs", f"{datetime.now().strftime('%Y%m%d-%H%M%S.%f')[:-3]}-{name}").absolute()


def fill_schedule(settings: Settings) -> Settings:
    train = settings.train
    if train.lr is None:
        lr = BASE_LR[settings.optimizer.kind] * (128 / settings.model.width) ** 0.5
        train = replace(train, lr=float(f"{lr:.2g}"))
    if train.warmup_steps is None:
        train = replace(train, warmup_steps=train.steps // 20)
    return replace(settings, train=train)


def refuse_changes(what: str, before: Flat, now: Flat, keys: list[str], cure: str) -> None:
    changed = [key for key in keys if key in before and before[key] != now[key]]
    if changed:
        differences = "; ".join(f"{key}={before[key]}, not {now[key]}" for key in changed)
        raise UserError(f"{what} has {differences}. {cure}")


def resumed(flat: Flat, chosen: set[str]) -> Flat:
    """The run's own settings, under those that the user set and that may change."""
    path = Path(flat["resume"])
    path = path.parent if path.name == "last.ckpt" else path
    if flat["out"] not in (None, str(path)):
        raise UserError("a resumed run stays in its folder. Leave out=, or start anew with init=")
    before = RunFolder(path).read_settings()
    try:
        from_flat(flat | before)
    except TypeError as error:
        raise UserError(f"{path}/config.yaml has an unknown key or a wrong type: {error}") from None
    # Among the fixed keys, null only asks for the derived value, which the run has.
    given = {k: flat[k] for k in chosen if flat[k] is not None or k.startswith(MAY_CHANGE)}
    fixed = sorted(key for key in given if not key.startswith((*MAY_CHANGE, "train.steps", "init")))
    cure = "Leave that out to resume, or start a new run from these weights with init="
    refuse_changes(f"the run in {path}", before, given, fixed, cure)
    here = {"out": str(path), "resume": str(path), "train.stop_after": flat["train.stop_after"]}
    return flat | before | given | here


@cache
def describe(model: str) -> tuple[ModelConfig, Tokenizer]:
    loaded, tokenizer = checkpoint.load(model)
    return loaded.config, tokenizer


def initialised(flat: Flat, chosen: set[str]) -> Flat:
    """The shape and tokenizer of `init`, and a gentler recipe unless the user chose one."""
    source = Path(flat["init"]).expanduser()
    init = str(source.absolute()) if source.exists() else flat["init"]
    config, tokenizer = describe(init)
    fixed = settings_of(config)
    given = sorted(key for key in chosen & fixed.keys() if flat[key] is not None)
    cure = "Leave that out; `headlab convert` changes a model's KV heads"
    refuse_changes(f"init={init}", fixed, flat, given, cure)
    own = {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
    cure = "A model keeps its tokenizer: leave that out"
    refuse_changes(f"init={init}", own, flat, sorted(chosen & own.keys()), cure)

    context = flat["model.context"] if "model.context" in chosen else min(config.context, 1024)
    if context > config.context and not config.rotary_dim:
        raise UserError(
            f"init={init} has learned positions: model.context is at most {config.context}"
        )
    gentle: Flat = {"train.micro_batch_size": max(1, 4096 // context), "optimizer.kind": "adamw"}
    gentle["train.lr"] = float(f"{0.0003 * 128 / config.width:.2g}")
    gentle["train.warmup_steps"] = min(100, flat["train.steps"] // 4)  # its moments start at 0
    gentle = {key: value for key, value in gentle.items() if key not in chosen}
    return flat | fixed | gentle | {"init": init, "model.name": "init", "model.context": context}
