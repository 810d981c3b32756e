"""The settings choose a source of documents. Each kind is imported only by a run that reads one."""

import hashlib
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .config import DataConfig
from .messages import Notes

Document = Iterable[str]  # in pieces, so that none has to fit in memory
VAL_BYTES = 1_000_000  # by default, of many documents: a run evaluates all of it, several times
# Of the standard library: tests, and tables that programs wrote.
LEFT_OUT = {"test", "tests", "idle_test", "encodings", "pydoc_data"}
LEFT_OUT |= {"entities.py", "stringprep.py", "_casefix.py", "_opcode_metadata.py"}


class Source(NamedTuple):
    name: str  # for messages
    key: str  # changes whenever the documents do
    read: Callable[[Notes], Iterator[Document]]
    files: Sequence[Any] = ()  # the user's files that `read` reads
    val: "Source | None" = None  # its own validation split
    revision: str | None = None  # of a Hub data set
    # What applies when the settings do not say.
    val_fraction: float | None = None
    max_tokens: int | None = None


def open_source(data: DataConfig) -> Source:
    if data.from_hub:
        from .hub import open_hub

        source = open_hub(data)
    elif data.path:
        from .readers import open_path

        source = open_path(data.path, data)
    elif data.name == "shakespeare":
        from .remote import SHAKESPEARE_SHA256, read_shakespeare

        source = Source("shakespeare", SHAKESPEARE_SHA256, read_shakespeare)
    else:
        source = open_library()
    if data.val_path:
        from .readers import open_path

        given = open_path(data.val_path, data)
        return source._replace(val=given.val or given)
    return source


def open_library() -> Source:
    """The default corpus: the standard library of the Python that is running."""
    root = Path(sysconfig.get_path("stdlib"))
    # By name, which leaves out site-packages, and what the build or a distribution added.
    names = sys.stdlib_module_names
    found = [file for file in root.glob("*.py") if file.stem in names]
    found += [file for name in names for file in (root / name).rglob("*.py")]
    files = [file for file in found if LEFT_OUT.isdisjoint(file.relative_to(root).parts)]
    files.sort(key=lambda file: (file.parent.parts, file.name))

    def read(notes: Notes) -> Iterator[Document]:
        for file in files:
            with tokenize.open(file) as text:
                yield [text.read()]

    key = hashlib.sha256(b"\0".join(map(Path.read_bytes, files))).hexdigest()
    return Source(str(root), key, read, val_fraction=0.03)
