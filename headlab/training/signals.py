"""The signals that ask a run to stop."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, a cluster's ways to end a job, and a lost terminal unless nohup said to ignore it."""
    names = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
    numbers = [number for number in signal.Signals if number.name in names]
    return [n for n in numbers if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Outside the training steps there is nothing to save. A signal exits, with all clean-up."""
    before = {number: signal.getsignal(number) for number in stop_signals()}
    for number in before:
        if not is_submitits(number):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def is_submitits(number: int) -> bool:
    """Its handler for SIGUSR1 or SIGUSR2 puts the job back in the cluster's queue."""
    return "USR" in signal.Signals(number).name and callable(signal.getsignal(number))


def exit_by(number: int) -> NoReturn:
    if is_submitits(number):
        signal.raise_signal(number)  # now that the run is saved
    sys.exit(128 + number)
