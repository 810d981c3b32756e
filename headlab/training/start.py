"""Where a run starts: its own last checkpoint, the model that init= names, or nothing."""

from typing import Any, NamedTuple

from headlab.data import Task
from headlab.model import GPT

from .job import Job


class Start(NamedTuple):
    model: GPT | None = None
    task: Task | None = None  # in that model's tokens
    saved: dict[str, Any] = {}  # noqa: RUF012  # the `training` part of last.ckpt


def find_start(job: Job) -> Start:
    if job.may_resume and job.folder.holds_run():
        from .resume import last_checkpoint

        if found := last_checkpoint(job):
            return Start(*found)
    if job.settings.init:
        from .finetune import first_weights

        return Start(*first_weights(job))
    return Start()
