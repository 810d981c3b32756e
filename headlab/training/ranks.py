"""Run a job: in this process, or in a fresh one for each device.

Lightning's own launcher would run the command again, and in a sweep the ranks would pair up with
those of other jobs.
"""

import gc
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
from contextlib import ExitStack, redirect_stderr
from functools import cache

from headlab.errors import UserError, terminal
from headlab.model import keep_freed_memory
from headlab.wording import short_path

from .hardware import find_cluster, is_first_rank
from .job import Job
from .start import starting_point

GRACE_SECONDS = 15  # for the other ranks to end by themselves after one has failed
STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def run(job: Job) -> None:
    if job.sweep and job.folder.read_summary().get("status") == "finished":
        print(f"{short_path(job.folder.path)} is finished: skipped")
    elif job.hardware.ranks > 1 and not find_cluster():
        spawn(job)
    else:
        run_rank(job)


def run_rank(job: Job) -> None:
    first, folder = is_first_rank(), job.folder
    going_on = bool(job.settings.resume or job.sweep) and folder.holds_run()
    with ExitStack() as held:
        if first and going_on:
            held.enter_context(folder.lock())
        with redirect_stderr(sys.stderr if first else io.StringIO()):  # notes on the data, once
            start = starting_point(job, going_on)
        if first and not going_on:  # only now, so that bad data leaves no folder behind
            held.enter_context(folder.lock())
            folder.refuse_overwrite()
        fit = import_fit()
        keep_freed_memory()
        fit(job, *start)


@cache
def import_fit() -> Callable[..., None]:
    """Lightning takes seconds to import, so it waits until all checks have passed."""
    gc.disable()  # the import makes many objects and no garbage
    from .fit import fit

    gc.freeze()
    gc.enable()
    return fit


def spawn(job: Job) -> None:
    count = job.hardware.devices
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)), **os.environ}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0"}
    env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {
        number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        for index in map(str, range(count)):
            rank = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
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
        if code in STOP_CODES or -code in handlers:
            sys.exit(code if code > 0 else 128 - code)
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


if __name__ == "__main__":
    with terminal():
        given = pickle.load(sys.stdin.buffer)
        threading.Thread(target=stop_with_parent, daemon=True).start()
        run(given)
