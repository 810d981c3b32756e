"""One run's settings, completed and checked before any long work."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path

from headlab import checkpoint
from headlab.errors import UserError
from headlab.layouts import is_layout_key
from headlab.model import ModelConfig, count_parameters
from headlab.run_folder import RunFolder, flatten
from headlab.wording import short_path

from . import resume, shape
from .hardware import Hardware, find_cluster, find_hardware, is_first_rank
from .settings import Flat, Settings, from_flat

BASE_LR = {"muon": 0.01, "adamw": 0.003}  # at width 128
VOCAB_SIZES = {"gpt2": 50_257, "bytes": 257}


@dataclass(frozen=True)
class Request:
    """What the user asked of one run."""

    flat: Flat
    overrides: list[str]
    defaults: Flat | None  # conf/config.yaml's, where the run has resume= or init=
    command: list[str]
    sweep: Path | None
    swept: Sequence[str]  # the keys that vary in the sweep
    local: bool  # it runs on this machine
    in_process: bool

    @property
    def typed(self) -> dict[str, str]:
        pairs = (word.partition("=") for word in self.overrides)
        return {key.lstrip("+"): value.strip("'") for key, _, value in pairs}

    @property
    def chosen(self) -> set[str]:
        """The keys that the user set. Naming a default counts: `model=tiny` sets all its sizes."""
        typed, defaults = self.typed, self.defaults or self.flat
        return {
            key
            for key, value in self.flat.items()
            if value != defaults.get(key)
            or {key, key.removesuffix(".kind")} & typed.keys()
            or key.partition(".")[0] in {"model", "data"} & typed.keys()
        }


@dataclass(frozen=True)
class Job:
    settings: Settings
    hardware: Hardware
    command: list[str]  # the arguments as typed
    overrides: list[str]  # this run's share of them
    sweep: Path | None  # the sweep's folder
    local: bool = True  # if not, `hardware` waits for the machine that runs the job
    swept: dict[str, str] = field(default_factory=dict)  # this run's value of each key that varies
    workers: int = 1  # runs that train at the same time

    @property
    def folder(self) -> RunFolder:
        assert self.settings.out
        return RunFolder(Path(self.settings.out))

    @property
    def may_resume(self) -> bool:
        return bool(self.settings.resume or self.sweep) or self.settings.on_existing == "resume"

    @property
    def sweep_again(self) -> list[str]:
        """The arguments that resume this job's sweep."""
        assert self.sweep
        replaced = ("out=", "hydra.sweep.dir=", "train.stop_after=")
        kept = [word for word in self.command if not word.startswith(replaced)]
        return [*kept, f"out={short_path(self.sweep)}"]

    @property
    def last_step(self) -> int:
        train = self.settings.train
        return min(train.steps, train.stop_after or train.steps)


def plan_job(request: Request) -> Job:
    flat, chosen = absolute_paths(request.flat, request.local), request.chosen
    if flat["on_existing"] == "resume" and not (flat["out"] or flat["resume"]):
        raise UserError("on_existing=resume needs out=, so that a repeat finds the same folder")
    if flat["resume"] and request.sweep:
        raise UserError("resume= takes one run. To resume a sweep, repeat it with its out=")
    if flat["resume"]:
        flat = resume.resumed_settings(flat, chosen)
    elif flat["init"]:
        flat = resume.init_settings(flat, chosen)
    settings = fill_schedule(shape.fill_heads(from_flat(flat)))
    typed_momentum = any(word.startswith("optimizer.momentum=") for word in request.command)
    if typed_momentum and settings.optimizer.kind != "muon":
        raise UserError("optimizer.momentum is Muon's. Add optimizer=muon, or set optimizer.betas")
    if settings.wandb.mode == "online":
        from .tracking import require_login

        require_login()
    config, hardware = planned_config(settings), Hardware("cpu", 1, 1, "32-true", 1)
    if request.local:
        hardware = find_hardware(settings, config, request.in_process)
    settings = place(settings, request)
    pairs = (word.partition("=") for word in request.overrides)
    swept = {key: value for key, _, value in pairs if key.lstrip("+") in request.swept}
    words = request.command, request.overrides
    return Job(settings, hardware, *words, request.sweep, request.local, swept)


def climb(requests: list[Request]) -> list[Request]:
    """A ladder: train.steps is for its smallest size, and the others' tokens follow their size."""

    def size(flat: Flat) -> float:
        """MHA's parameters, which all layouts of a size go by, over the tokens of a step."""
        keys = ("context", "layers", "width", "block", "tie_embeddings")
        vocab_size = VOCAB_SIZES.get(flat["tokenizer.kind"]) or flat["tokenizer.vocab_size"]
        config = ModelConfig(vocab_size, heads=1, **{key: flat[f"model.{key}"] for key in keys})
        return count_parameters(config) / max(1, int(flat["train.batch_size"]) * config.context)

    sizes = [size(request.flat) for request in requests]
    return [
        replace(r, flat=r.flat | {"train.steps": round(r.flat["train.steps"] * n / min(sizes))})
        for r, n in zip(requests, sizes, strict=True)
    ]


def absolute_paths(flat: Flat, local: bool) -> Flat:
    keys = [key for key in ("out", "resume", "data.path", "data.val_path") if flat[key]]
    flat = flat | {key: str(Path(flat[key]).expanduser().absolute()) for key in keys}
    for key in keys:
        if local and key.startswith("data.") and not set(flat[key]) & set("*?["):
            try:
                Path(flat[key]).stat()
            except OSError as error:
                cause = (
                    "does not exist"
                    if isinstance(error, FileNotFoundError)
                    else f"cannot be read ({error.strerror})"
                )
                raise UserError(
                    f"{key}={flat[key]} {cause}. Give a file, a folder or a glob"
                ) from None
    return flat


def fill_schedule(settings: Settings) -> Settings:
    train = settings.train
    if train.lr is None:
        lr = BASE_LR[settings.optimizer.kind] * (128 / settings.model.width) ** 0.5
        train = replace(train, lr=float(f"{lr:.2g}"))
    if train.warmup_steps is None:
        train = replace(train, warmup_steps=train.steps // 20)
    return replace(settings, train=train)


def planned_config(settings: Settings) -> ModelConfig:
    """The model's shape before the tokenizer is made. An impossible one ends here."""
    if settings.resume and (last := Path(settings.resume, "last.ckpt")).exists():
        return checkpoint.read_config(last)
    if settings.init:
        return resume.inspect_model(settings.init)[0]
    vocab_size = VOCAB_SIZES.get(settings.tokenizer.kind, settings.tokenizer.vocab_size)
    config = shape.model_config(settings, vocab_size)
    return config


def place(settings: Settings, request: Request) -> Settings:
    """Name the run's folder."""
    name, sweep = shape.head_config(settings), request.sweep
    if not sweep:
        return settings if settings.out else replace(settings, out=str(new_folder(name)))
    extras = [
        f"{key.rpartition('.')[2]}-{Path(request.typed[key]).name}"
        for key in request.swept
        if key in ("head_dim", "attn.kind", "attn.latent_dim", "attn.rope_dim")
        or not (is_layout_key(key) or key in ("layout", "seed"))
    ]
    name = re.sub(r"[^\w.-]+", "_", "-".join([name, *extras, f"seed{settings.seed}"]))
    wandb = replace(settings.wandb, group=settings.wandb.group or sweep.name)
    return replace(settings, out=str(sweep / name), wandb=wandb)


def new_folder(name: str) -> Path:
    # To the millisecond, so that runs started together get folders of their own.
    return Path("runs", f"{datetime.now().strftime('%Y%m%d-%H%M%S.%f')[:-3]}-{name}").absolute()


def sweep_folder(out: str | None, study: str | None) -> Path:
    if find_cluster():
        raise UserError("a sweep starts its own ranks: run it without torchrun or srun")
    if out:
        return Path(out).expanduser().absolute()
    return new_folder(f"study-{study}" if study else "sweep")


def check_together(jobs: list[Job]) -> list[Job]:
    """No run may overwrite another, or join runs that had other settings or other text."""
    resume.inspect_model.cache_clear()
    first = jobs[0]
    if first.sweep:
        RunFolder(first.sweep).refuse_overwrite()
    elif is_first_rank() and not first.may_resume:
        first.folder.refuse_overwrite()
    owners = {job.folder: job for job in jobs}
    for job in jobs:
        if (owner := owners[job.folder]) is not job and differs(owner.settings, job.settings):
            raise UserError(
                f"two runs would share {job.folder.path}. Give their inputs other names"
            )
        if job.may_resume and not job.settings.resume and job.folder.holds_run():
            resume.require_same_run(job.folder, job.settings, job.local)
    return list(owners.values())


def differs(a: Settings, b: Settings) -> bool:
    """Two names may spell one layout."""
    return flatten(asdict(a)) | {"layout": None} != flatten(asdict(b)) | {"layout": None}
