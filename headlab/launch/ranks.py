"""Run a job: in this process, or in a fresh one for each device.

Lightning's own launcher would run the command again, and in a sweep the ranks would pair up with
those of other jobs. torchrun's kills the ranks 30 seconds after a signal, even during a save.
"""

import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from headlab.errors import UserError, lasting_output, terminal
from headlab.plugins import load_plugins
from headlab.training.hardware import find_cluster, find_hardware, is_first_rank
from headlab.training.job import Job, planned_config
from headlab.training.resume import require_same_run
from headlab.wording import IN_CHECKOUT, short_path

GRACE_SECONDS = 15  # for the other ranks to end by themselves after one has failed
RANK_PROGRAM = f"from headlab.train import train; import {__name__} as ranks; ranks.serve(train)"


def stop_signals() -> list[int]:
    """Ctrl-C, a cluster's ways to end a job, and a lost terminal unless nohup said to ignore it."""
    names = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]


def exit_by(number: int) -> NoReturn:
    if signal.Signals(number).name.startswith("SIGUSR") and callable(signal.getsignal(number)):
        signal.raise_signal(number)  # now that the run is saved, submitit may requeue it
    sys.exit(128 + number)


def python_path() -> dict[str, str]:
    """What another process needs in its environment to import headlab."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))} if IN_CHECKOUT else {}


def run_job(train: Callable[[Job], object], job: Job) -> None:
    if not job.local:  # a cluster's job, now on its node
        load_plugins()
        if job.folder.holds_run():
            require_same_run(job.folder, job.settings, local=True)
        hardware = find_hardware(job.settings, planned_config(job.settings))
        job = replace(job, hardware=hardware, local=True)
    if job.sweep and job.folder.read_summary().get("status") == "finished":
        print(f"{short_path(job.folder.path)} is finished: skipped")
        return
    if job.hardware.ranks > 1 and not find_cluster():
        spawn(job)
        return
    with redirect_stderr(sys.stderr if is_first_rank() else io.StringIO()):  # notes, once
        train(job)


def spawn(job: Job) -> None:
    count = job.hardware.devices
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)), **os.environ}
    env |= python_path()
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0"}
    env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in stop_signals()}
    try:
        for index in map(str, range(count)):
            rank = subprocess.Popen(
                [sys.executable, "-P", "-c", RANK_PROGRAM],
                env=env | {"RANK": index, "LOCAL_RANK": index},
                stdin=subprocess.PIPE,
                process_group=0,  # a Ctrl-C reaches it once, through `forward`
            )
            ranks.append(rank)
            assert rank.stdin
            rank.stdin.write(pickle.dumps(job))
            rank.stdin.flush()
        failed = wait(ranks)
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if failed is not None:
        code = ranks[failed].returncode
        if (number := code - 128 if code > 0 else -code) in handlers:
            exit_by(number)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        raise UserError(f"rank {failed} of {short_path(job.folder.path)} {how}")


def wait(ranks: list[subprocess.Popen[bytes]]) -> int | None:
    """Until all ranks have ended, or soon after one has failed. Returns the first that failed."""
    failed, deadline = None, float("inf")
    while time.monotonic() < deadline:
        codes = [rank.poll() for rank in ranks]
        if failed is None and any(codes):
            failed = next(index for index, code in enumerate(codes) if code)
            deadline = time.monotonic() + (0 if failed == 0 else GRACE_SECONDS)
        if None not in codes:
            break
        time.sleep(0.1)
    return failed


def stop_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os.kill(os.getpid(), signal.SIGTERM)


def serve(train: Callable[[Job], object]) -> None:
    """A rank's whole life."""
    with terminal(), lasting_output():
        job = pickle.load(sys.stdin.buffer)
        threading.Thread(target=stop_with_parent, daemon=True).start()
        run_job(train, job)
