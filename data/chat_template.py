"""Renders a chat template, which is a stranger's program.

Jinja's sandbox keeps it from files and from Python, but not from looping for ever or filling the
memory. So it runs in a process of its own: this file as a script, with one line of JSON each way.
"""

import faulthandler
import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, NoReturn

MAX_SECONDS = 5.0  # for one conversation
MAX_MEMORY_GIB = 1
MAX_ADDED_CHARACTERS = 1_000_000  # beyond twice the conversation


class TemplateError(Exception):
    """Its message completes "The template ..."."""


class Template:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._setup = json.dumps([source, dict(variables), MAX_SECONDS])
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def render(self, messages: list[Any], add_generation_prompt: bool) -> str:
        request = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        lines = [json.dumps(request, default=str)]
        with self._lock:
            # Put back only once it has answered, so that an interrupted call leaves no stale reply.
            process, self._process = self._process, None
            if process is None:
                process, lines = self._start(), [self._setup, *lines]
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(*lines, sep="\n", file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise TemplateError(f"did not finish within the limit of {MAX_SECONDS:g} seconds")
            self._process = process
        reply = json.loads(line)
        if "error" in reply:
            raise TemplateError(reply["error"])
        return str(reply["text"])

    def _start(self) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        weakref.finalize(self, _stop, process)
        return process


def _stop(process: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


@cache
def _compile(source: str) -> Any:
    """With the settings and helpers that templates written for transformers count on."""
    from jinja2.ext import Extension, loopcontrols
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):  # marks the assistant's text, and changes none
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(f"refuses this conversation: {str(message)[:300]!r}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox.from_string(source)


def _reply(source: str, variables: dict[str, str], request: str) -> dict[str, str]:
    try:
        text = _compile(source).render(variables | json.loads(request), tools=None, documents=None)
    except TemplateError as error:
        return {"error": str(error)}
    except MemoryError:
        return {"error": f"needs more than the limit of {MAX_MEMORY_GIB} GiB of memory"}
    except Exception as error:  # a template can raise whatever Python can
        return {"error": f"is faulty ({type(error).__name__}: {str(error)[:300]!r})"}
    if len(text) > 2 * len(request) + MAX_ADDED_CHARACTERS:
        return {"error": f"adds more than the limit of {MAX_ADDED_CHARACTERS:,} characters"}
    return {"text": text} if text else {"error": "gives no text for this conversation"}


def _serve() -> None:
    with suppress(ImportError, ValueError):  # Windows and macOS have no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_GIB << 30, MAX_MEMORY_GIB << 30))
    source, variables, seconds = json.loads(input())
    with suppress(ImportError):  # _reply reports it
        import jinja2.sandbox  # noqa: F401  (a slow disk is not the template's fault)
    for request in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)  # fires even inside one long C call
        reply = _reply(source, variables, request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
