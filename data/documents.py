"""What every source of documents offers to `prepare`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .messages import Notes

Document = Iterable[str]  # in pieces, so that none has to fit in memory
VAL_BYTES = 1_000_000  # by default, of many documents: a run evaluates all of it, several times


class Source(NamedTuple):
    name: str  # for messages
    key: str  # changes whenever the documents do
    read: Callable[[Notes], Iterator[Document]]
    files: Sequence[Any] = ()  # the user's files that `read` reads
    val: "Source | None" = None  # its own validation split
    remarks: Sequence[str] = ()  # notes that the key does not cover, so they are never cached
    revision: str | None = None  # of a Hub data set
    # What applies when the settings do not say.
    val_fraction: float | None = None
    max_tokens: int | None = None
    val_bytes: int | None = None  # the most that is read of it for validation
