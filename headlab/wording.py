"""Sizes, paths and commands as a person reads and types them."""

import os
import re
import shlex
import sys
from pathlib import Path

from headlab import IN_CHECKOUT

# Control characters, which steer a terminal, and the bytes of a file name that are not UTF-8
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text on one line, with escapes such as \\x1b in place of control characters."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show(message: str) -> None:
    """`print`, for a message that may hold a path or another name of the user's."""
    print(printable_lines(message), flush=True)


def note(message: str) -> None:
    """As `show`, to stderr, which leaves stdout to the result."""
    print(printable_lines(message), file=sys.stderr)


def quote(word: object) -> str:
    """One word for a shell. As in `ls`, a control character is spelled $'\\x1b'."""

    def spelled(found: re.Match[str]) -> str:
        escape = ascii(os.fsencode(found[0])).removeprefix("b")
        return f"'${escape}'"  # it closes shlex's quotes, and opens them again

    return UNPRINTABLE.sub(spelled, shlex.quote(str(word)))


def command_line(command: str, *arguments: object) -> str:
    """What to type to run a command, in a checkout or where headlab is installed."""
    if not IN_CHECKOUT:
        program = ["headlab", command]
    elif command in ("train", "sample"):
        script = Path(__file__).parent.parent / f"{command}.py"
        program = ["python", short_path(script)]
    else:
        program = ["python", "-m", "headlab", command]
    return " ".join(map(quote, [*program, *arguments]))


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def offline_hint(folder: Path, *patterns: str) -> str:
    """One line on the offline runs in the W&B folders that match. Empty if there are none."""
    globs = [f"{pattern}/offline-run-*" for pattern in patterns]
    found = [glob for glob in globs if any(folder.glob(glob))]
    if not found:
        return ""
    runs = " ".join(f"{quote(short_path(folder))}/{glob}" for glob in found)
    first = short_path(min(folder.glob(found[0])))
    return f"W&B is offline. Upload: wandb sync {runs}  View: wandb leet {quote(first)}"


def size(count: float) -> str:
    """Bytes in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
