"""What the user is told: errors, notes and progress."""

import sys
from typing import Any


class DataError(ValueError):
    """Something the user can put right. The message names the file, the cause and the cure."""


class Notes:
    """Every guess made and everything left out: one line a kind, however many files share it."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, int]] = {}

    def add(self, message: str, where: str = "", count: int = 1) -> None:
        """`{n}` in the message stands for the sum of the counts, and `{s}` for its plural."""
        if count:
            first, total = self._seen.get(message, (where, 0))
            self._seen[message] = first, total + count

    def lines(self) -> list[str]:
        lines = []
        for message, (first, total) in self._seen.items():
            if "{n}" in message:
                line = message.replace("{n}", f"{total:,}").replace("{s}", "s" * (total > 1))
                lines.append(f"{line} (first: {first})" if first else line)
            else:
                more = f" and {total - 1:,} more" if total > 1 else ""
                lines.append(f"{first}{more}: {message}" if first else message)
        return lines


def no_text(name: str, notes: Notes) -> DataError:
    why = "".join(f"; {line}" for line in notes.lines())
    return DataError(f"{name} is empty, or holds no text{why}. Give a path that has some.")


def say(*lines: str) -> None:
    for line in lines:
        print(f"data: {line}", file=sys.stderr)


def progress(label: str, total: int | None = None) -> Any:
    """A bar that counts bytes. It shows once the work has taken a while, and seldom in a log."""
    from tqdm import tqdm

    wait = 0.5 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        delay=wait,
        mininterval=wait,
        leave=False,
    )
