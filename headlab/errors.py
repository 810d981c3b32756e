"""A user's mistake ends in a message. A bug keeps its traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the cure."""


def is_user_error(error: BaseException) -> bool:
    # model/ and data/ have error classes of their own, and importing those would load torch.
    ours = isinstance(error, ValueError) and type(error).__module__.startswith("headlab.")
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
        sys.exit(f"error: {error}")
