"""Runs side by side, each in a process with one GPU or a share of the cores.

A library's pool cannot give a worker a GPU of its own, and when one worker dies it kills the
others, whose runs would not be saved.
"""

import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from math import inf
from multiprocessing import get_context, parent_process
from multiprocessing.connection import Connection, wait
from typing import Any

import joblib
import torch

from headlab import devices
from headlab.errors import UserError
from headlab.model import count_parameters
from headlab.training.gpus import activation_bytes
from headlab.training.job import Job
from headlab.training.signals import exit_on_signals
from headlab.wording import note

MOST_WORKERS = 1024
PROCESS_BYTES = 2**30  # torch and Lightning, before any model


def count_workers(jobs: list[Job], asked: Any, is_study: bool, has_launcher: bool) -> int:
    trainers = [job.settings.trainer for job in jobs]
    spread = any(t.devices not in ("auto", "1") or t.strategy == "fsdp" for t in trainers)
    if asked == "auto":
        asked = room_for(jobs) if is_study and not (spread or has_launcher) else 1
    if not (type(asked) is int and 1 <= asked <= MOST_WORKERS):
        raise UserError(f"workers={asked} must be auto, or a count from 1 to {MOST_WORKERS:,}")
    if asked > 1 and has_launcher:
        raise UserError("with a launcher or callbacks, Hydra starts the runs: leave out workers")
    if asked > 1 and spread:
        raise UserError(
            f"workers={asked} gives each run one device. Use workers=1 with trainer.devices or FSDP"
        )
    return min(asked, len(jobs))


def room_for(jobs: list[Job]) -> int:
    job = max(jobs, key=lambda job: job.config.width * job.config.layers)
    if job.hardware.accelerator != "cpu":
        return devices.cuda_cards() if job.hardware.accelerator == "cuda" else 1
    rows = job.settings.train.batch_size / job.hardware.accumulation
    each = PROCESS_BYTES + 16 * count_parameters(job.config)
    each += int(rows * activation_bytes(job.settings, job.config, job.hardware.precision))
    memory = devices.memory_bytes(torch.device("cpu")) or 8 * PROCESS_BYTES  # or a container's
    return max(1, min(cores(), int(0.75 * memory / each)))


def cores() -> int:
    # torch knows OMP_NUM_THREADS and the physical cores, and joblib a container's quota.
    return min(torch.get_num_threads(), int(joblib.cpu_count()))


def card_for(job: Job, worker: int) -> str | None:
    """As CUDA_VISIBLE_DEVICES names it."""
    if job.hardware.accelerator != "cuda":
        return None
    index, visible = worker % devices.cuda_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


class Workers:
    """They start when they are first needed, and last until `close`."""

    def __init__(self, attempt: Callable[[Job], bool], again: str) -> None:
        self.attempt, self.again = attempt, again
        self.processes: dict[Any, Any] = {}  # by our end of the pipe to each
        self.seconds: dict[object, float] = {}  # of each model's last run

    def run(self, jobs: list[Job]) -> Iterator[tuple[Job, bool]]:
        waiting, busy = list(jobs), dict[Any, Job]()
        while len(self.processes) < min(len(jobs), jobs[0].workers):
            self.start(jobs[0])
        while waiting or busy:
            for pipe in self.processes.keys() - busy.keys():
                if waiting:
                    # The slowest go first, so that no worker ends long after the others.
                    busy[pipe] = max(waiting, key=lambda job: self.seconds.get(job.config, inf))
                    waiting.remove(busy[pipe])
                    with suppress(OSError):  # it has died, which `recv` tells
                        pipe.send(busy[pipe])
            ready: list[Any] = wait(busy)
            for pipe in ready:
                job = busy.pop(pipe)
                try:
                    succeeded, errors = pipe.recv()
                except (EOFError, OSError):
                    raise UserError(
                        f"the worker of {job.folder.path.name} was killed, as when memory runs "
                        f"out (fewer workers= need less). To go on: {self.again}"
                    ) from None
                self.seconds[job.config] = job.folder.read_summary().get("train_seconds", 0)
                if errors:
                    note(f"{job.folder.path.name}: {errors}")
                yield job, succeeded

    def start(self, job: Job) -> None:
        context = get_context("spawn")
        ours, theirs = context.Pipe()
        share = max(1, cores() // job.workers), card_for(job, len(self.processes))
        process = context.Process(target=serve, args=(self.attempt, theirs, *share))
        process.start()
        self.processes[ours] = process
        theirs.close()  # so that its death closes the pipe

    def close(self) -> None:
        for process in self.processes.values():
            process.terminate()  # one that is training saves first
        for process in self.processes.values():
            process.join()


def serve(attempt: Callable[[Job], bool], pipe: Connection, threads: int, card: str | None) -> None:
    """A worker's whole life. Several at once would garble the terminal, so only errors show."""
    if card:
        os.environ["CUDA_VISIBLE_DEVICES"] = card
    torch.set_num_threads(threads)
    threading.Thread(target=end_with_parent, daemon=True).start()
    with exit_on_signals():
        while True:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
                succeeded = attempt(pipe.recv())
            # The notes on the data were shown when it was prepared.
            pipe.send((succeeded, re.sub(r"(?m)^data: .*\n", "", errors.getvalue()).strip()))


def end_with_parent() -> None:
    """If the sweep is killed, its repeat must find the runs' folders free."""
    parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
