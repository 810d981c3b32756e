"""A user's mistake ends in a message. A bug keeps its traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any

from headlab.wording import printable_lines


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the cure."""


def is_user_error(error: BaseException) -> bool:
    # model/ and data/ have error classes of their own, and importing those would load torch.
    package = type(error).__module__.partition(".")[0]
    ours = isinstance(error, ValueError) and package in ("headlab", "model", "data")
    return ours or isinstance(error, OSError)


@contextmanager
def terminal() -> Iterator[None]:
    """Wrap an entry point: any text can be printed, and mistakes exit with one message."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.stdout = None  # the reader left, as `head` does; a last flush would raise again
        sys.exit(141)
    except Exception as error:
        if not is_user_error(error):
            raise
        sys.exit(printable_lines(f"error: {error}"))


class LastingStream:
    """Once it cannot be written, as when `head` has left or a disk is full, it writes nowhere."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self.attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self.attempt(self.stream.flush)

    def attempt(self, action: Any, *text: str) -> None:
        try:
            action(*text)
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def lasting_output() -> Iterator[None]:
    """For work that is worth more than what it prints."""
    out: Any = sys.stdout and LastingStream(sys.stdout)
    err: Any = sys.stderr and LastingStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield
