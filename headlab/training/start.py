"""Where a run starts: its own last checkpoint, the model that init= names, or nothing."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from headlab import checkpoint
from headlab.data import Corpus, Tokenizer
from headlab.errors import UserError
from headlab.model import GPT
from headlab.plugins import load_plugins
from headlab.run_folder import flatten

from .job import Job
from .resume import fixed_keys, refuse_changes, require_same_data


@dataclass(frozen=True)
class Start:
    job: Job
    resuming: bool
    model: GPT | None = None
    tokenizer: Tokenizer | None = None
    saved: dict[str, Any] = field(default_factory=dict)  # the `training` part of last.ckpt
    stamp: int | None = None  # of last.ckpt, before it was read

    @property
    def step(self) -> int:
        return int(self.saved["progress"]["step"]) if self.saved else 0

    def require_current(self) -> None:
        """Under the folder's lock, which is taken only once the data is ready."""
        folder, last = self.job.folder, self.job.folder.path / "last.ckpt"
        if not self.resuming:
            folder.refuse_overwrite()
        if self.stamp != (last.stat().st_mtime_ns if last.exists() else None):
            raise UserError(f"another process has just saved to {folder.path}. Repeat the command")

    def check(self, corpus: Corpus) -> None:
        settings, folder = self.job.settings, self.job.folder.path
        if self.saved:
            require_same_data(settings, corpus, self.saved["data_hash"], folder, "use init=")
        corpus.require(settings.model.context)


def find_start(job: Job) -> Start:
    settings, last = job.settings, job.folder.path / "last.ckpt"
    resuming = job.may_resume and job.folder.holds_run()
    load_plugins()
    if resuming and last.exists():
        return last_checkpoint(job, last)
    if resuming:
        before = job.folder.read_summary()
        was_saved = before.get("steps", 0) > settings.train.save_every
        if was_saved or before.get("status") in ("finished", "paused"):
            raise UserError(
                f"{last} is gone. Restore it, or start a new run with init= on best.ckpt"
            )
    if not settings.init:
        return Start(job, resuming)
    model, tokenizer = checkpoint.load(settings.init)
    context = max(model.config.context, settings.model.context)
    config = replace(model.config, dropout=settings.model.dropout, context=context)
    return Start(job, resuming, GPT.from_weights(config, model.state_dict()), tokenizer)


def last_checkpoint(job: Job, last: Path) -> Start:
    stamp, contents = last.stat().st_mtime_ns, checkpoint.read(last)
    model, tokenizer = checkpoint.unpack(contents, last)
    if not (saved := contents.get("training")):
        raise UserError(f"{last} holds weights alone. Start a new run from it with init=")
    before, now = flatten(saved["settings"]), flatten(asdict(job.settings))
    keys = [key for key in fixed_keys(before, now) if key != "train.steps"]
    refuse_changes(str(last), before, now, keys, "Restore config.yaml")
    start = Start(job, True, model, tokenizer, saved, stamp)
    if job.last_step < start.step + (not saved["progress"].get("val_is_final")):
        raise UserError(
            f"{job.folder.path} is already at step {start.step}: "
            "train.steps and train.stop_after must be above that"
        )
    return start
