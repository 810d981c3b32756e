"""What the user is told: errors, notes and progress."""

import sys
from collections import Counter
from typing import Any

from tqdm import tqdm


class DataError(ValueError):
    """Something the user can put right. The message names the file, the cause and the cure."""


class Notes:
    """Every guess made and everything left out: one line a kind, however many files share it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, str] = {}
        self.encodings: set[str] = set()  # all but UTF-8, for the run's summary

    def add(self, message: str, where: str = "", count: int = 1) -> None:
        """`{n}` in the message stands for the sum of the counts, and `{s}` for its plural."""
        if count:
            self.counts[message] += count
            self.places.setdefault(message, where and f" (first: {where})")

    def lines(self) -> list[str]:
        return [
            message.replace("{n}", f"{n:,}").replace("{s}", "s" * (n > 1)) + self.places[message]
            for message, n in self.counts.items()
        ]

    def no_text(self, name: str) -> DataError:
        why = "; ".join([f"{name} is empty, or holds no text", *self.lines()])
        return DataError(f"{why}. Give a path that has some.")


def say(*lines: str) -> None:
    for line in lines:  # a file's name may hold a terminal's escape codes
        print("data:", line if line.isprintable() else repr(line), file=sys.stderr)


def progress(label: str, total: int | None = None) -> Any:
    """A bar that counts bytes. It shows once the work has taken a while, and seldom in a log."""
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
