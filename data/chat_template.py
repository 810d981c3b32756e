"""Has transformers render a chat template, which is a stranger's program.

Jinja's sandbox keeps it from files and from Python, but not from looping for ever or filling the
memory. So it runs in a process of its own: this file as a script, with one line of JSON each way.
"""

import faulthandler
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

MAX_SECONDS = 5.0  # for one conversation
MAX_MEMORY = 1 << 30
MAX_ADDED_CHARACTERS = 1_000_000  # beyond twice the conversation

_lock = threading.Lock()


def render(**arguments: Any) -> list[str]:
    """The text that `apply_chat_template` gives for these arguments; or "", and the reason."""
    with _lock:
        process = start()
        try:
            print(json.dumps([MAX_SECONDS, arguments], default=str), file=process.stdin, flush=True)
            return list(json.loads(process.stdout.readline()))
        except BaseException as failure:  # after Ctrl-C too, the next reply would be a stale one
            start.cache_clear()
            with suppress(BrokenPipeError), process:
                process.kill()
            if isinstance(failure, Exception):
                return ["", f"did not finish within {MAX_SECONDS:g} seconds"]
            raise


@cache
def start() -> Any:
    """The process takes a second to import transformers, so a caller may start it early."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves memory
    )


def _serve() -> None:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    apply = PreTrainedTokenizerBase().apply_chat_template
    with suppress(ImportError, ValueError):  # Windows and macOS have no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    for request in sys.stdin:  # ends when the parent does
        seconds, arguments = json.loads(request)
        faulthandler.dump_traceback_later(seconds, exit=True)  # fires even inside one long C call
        try:
            text, problem = apply(tokenize=False, **arguments), ""
        except Exception as error:  # a template can raise whatever Python can
            text, problem = "", f"fails ({type(error).__name__}: {str(error)!r:.300})"
        if len(text) > 2 * len(request) + MAX_ADDED_CHARACTERS:
            text, problem = "", f"adds over {MAX_ADDED_CHARACTERS:,} characters"
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([text, problem]), flush=True)


if __name__ == "__main__":
    _serve()
