"""Runs side by side, each on one GPU or a share of the cores, through Hydra's joblib launcher."""

import io
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from headlab import devices
from headlab.errors import UserError
from headlab.model import count_parameters
from headlab.plugins import load_plugins
from headlab.training.hardware import activation_bytes, find_hardware
from headlab.training.job import Job, planned_config

from .ranks import exit_by, stop_signals

PROCESS_BYTES = 2**30  # torch and Lightning, before any model
training = threading.Event()  # in a worker, while it has a run


def with_workers(jobs: list[Job], asked: int | None, at_once: int) -> list[Job]:
    """`asked` is None for as many as suit the machine. `at_once` runs are ready at the start."""
    trainers = [job.settings.trainer for job in jobs]
    spread = any(t.devices not in ("auto", "1") or t.strategy == "fsdp" for t in trainers)
    if spread and (asked or 1) > 1:
        raise UserError(
            f"workers={asked} gives each run one device. Use workers=1 with trainer.devices or FSDP"
        )
    count = 1 if spread else min(asked or room_for(jobs), at_once)
    if count == 1:
        return jobs
    return [
        replace(
            job,
            hardware=find_hardware(job.settings, planned_config(job.settings), in_process=True),
            workers=count,
        )
        for job in jobs
    ]


def room_for(jobs: list[Job]) -> int:
    largest = max(jobs, key=lambda job: job.settings.model.width * job.settings.model.layers)
    settings, hardware = largest.settings, largest.hardware
    if hardware.accelerator != "cpu":
        return devices.cuda_cards() if hardware.accelerator == "cuda" else 1
    config = planned_config(settings)
    tokens = settings.train.batch_size * settings.model.context // hardware.accumulation
    each = PROCESS_BYTES + 16 * count_parameters(config)
    each += tokens * activation_bytes(settings, config, hardware.precision)
    memory = devices.memory_bytes(torch.device("cpu")) or 8 * PROCESS_BYTES
    return max(1, min(cores(), int(0.75 * memory / each)))


def cores() -> int:
    import joblib

    # torch knows OMP_NUM_THREADS and the physical cores, and joblib a container's quota.
    return min(torch.get_num_threads(), int(joblib.cpu_count()))


@dataclass(frozen=True)
class Crew:
    """What each worker is told."""

    count: int
    threads: int
    cards: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    parent: int
    folder: Path  # holds a lock for each worker, and a file that says to stop

    @property
    def stop(self) -> Path:
        return self.folder / "stop"

    @property
    def launcher(self) -> Any:
        from hydra_plugins.hydra_joblib_launcher.config import JobLibLauncherConf

        return OmegaConf.structured(JobLibLauncherConf(n_jobs=self.count, batch_size="1"))

    def ask_to_stop(self, number: int, frame: object = None) -> None:
        with suppress(OSError), self.stop.open("x") as file:  # the first signal counts
            file.write(str(int(number)))

    def exit_if_stopped(self) -> None:
        if self.stop.exists():
            exit_by(int(self.stop.read_text() or signal.SIGTERM))


@contextmanager
def crew_for(job: Job) -> Iterator[Crew]:
    """While it lasts, a signal has every worker save its run and take no other."""
    cards = [str(index) for index in range(devices.cuda_cards())]
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(cards)).split(",")[: len(cards)]
    with tempfile.TemporaryDirectory(prefix="headlab-") as folder:
        threads = max(1, cores() // job.workers)
        on_cuda = job.hardware.accelerator == "cuda"
        crew = Crew(job.workers, threads, tuple(cards) * on_cuda, os.getpid(), Path(folder))

        def receive(number: int, frame: object) -> None:
            crew.ask_to_stop(number)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second one does not wait

        handlers = {number: signal.signal(number, receive) for number in stop_signals()}
        try:
            yield crew
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def work(crew: Crew, run: Callable[[Job], bool], job: Job) -> bool:
    """One run, in a worker. Several at once would garble the terminal, so only errors show."""
    join(crew)
    if crew.stop.exists():
        return False
    errors = io.StringIO()
    training.set()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(errors):
            succeeded = run(job)
    except SystemExit:  # it has saved after a signal
        crew.ask_to_stop(signal.SIGTERM)
        return False
    finally:
        training.clear()
    # The notes on the data were shown when it was prepared.
    if text := re.sub(r"(?m)^data: .*\n", "", errors.getvalue()).strip():
        with suppress(OSError):
            print(f"{job.folder.path.name}: {text}", file=sys.stderr, flush=True)
    return succeeded


@cache
def join(crew: Crew) -> FileLock:
    """Once in each worker. It holds a numbered lock for life, and takes that number's GPU."""
    for number in stop_signals():
        signal.signal(number, crew.ask_to_stop)
    threading.Thread(target=watch, args=(crew,), daemon=True).start()
    for place in cycle(range(crew.count)):
        with suppress(Timeout):
            (lock := FileLock(crew.folder / f"{place}.lock")).acquire(timeout=0.05)
            break
    if crew.cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = crew.cards[place % len(crew.cards)]
    torch.set_num_threads(crew.threads)
    load_plugins()
    return lock


def watch(crew: Crew) -> None:
    while os.getppid() == crew.parent:
        if crew.stop.exists() and training.is_set():  # again and again, until its steps have begun
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.25)
    os._exit(1)  # the study was killed, and its repeat must find the run's folder free
