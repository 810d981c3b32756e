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
    before = {n: signal.signal(n, lambda n, _: sys.exit(128 + n)) for n in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_by(number: int) -> NoReturn:
    if signal.Signals(number).name.startswith("SIGUSR") and callable(signal.getsignal(number)):
        signal.raise_signal(number)  # now that the run is saved, submitit may requeue it
    sys.exit(128 + number)
