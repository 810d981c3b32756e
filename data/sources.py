"""Where the documents come from: the user's files, a preset or the Hub."""

import os
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import cache, remote
from .config import DataConfig
from .files import find_files, note_strays
from .messages import Notes
from .readers import read_files
from .records import documents
from .spool import VAL_BYTES, Document

# Of the standard library: tests, and tables that programs wrote.
_LEFT_OUT = {
    *("test", "tests", "idle_test", "__pycache__", "encodings", "pydoc_data"),
    *("entities.py", "stringprep.py", "_casefix.py", "_opcode_metadata.py"),
}


@dataclass(frozen=True)
class _HubSet:
    id: str
    subset: str | None = None
    val_split: str | None = None
    max_tokens: int = 100_000_000  # some data sets would fill any disk
    lines: bool = False  # its rows are the lines of one text


_HUB_PRESETS = {
    "wikitext": _HubSet(
        "Salesforce/wikitext", "wikitext-2-raw-v1", "validation", 10**9, lines=True
    ),
    "tinystories": _HubSet("roneneldan/TinyStories", None, "validation", 50_000_000),
    "fineweb_edu": _HubSet("HuggingFaceFW/fineweb-edu", "sample-10BT"),
}


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    key: str  # changes whenever the documents do
    read: Callable[[Notes], Iterator[Document]]
    remarks: tuple[str, ...] = ()  # notes that the key does not cover, so never cached
    val_fraction: float | None = None  # the defaults of a preset
    max_tokens: int | None = None
    max_bytes: int | None = None  # when read for validation


def open_sources(config: DataConfig) -> tuple[Source, Source | None]:
    """The training source, and the validation source if there is a separate one."""
    val = _files(config.val_path, config) if config.val_path else None
    if config.path:
        return _files(config.path, config), val
    if not config.hub and config.name == "python":
        return _standard_library(), val
    if not config.hub and config.name == "shakespeare":
        return Source("shakespeare", remote.SHAKESPEARE_SHA256, remote.read_shakespeare), val

    preset = _HubSet(config.hub) if config.hub else _HUB_PRESETS[config.name]
    val_split = config.val_split or (None if config.val_fraction else preset.val_split)
    if val_split and not val:
        val = _hub(preset, val_split, config)
    return _hub(preset, config.split, config), val


def _files(pattern: str, config: DataConfig) -> Source:
    found = Notes()
    files = find_files(pattern, found)
    note_strays(files, found)
    key = cache.content_hash(files)
    return Source(pattern, key, partial(read_files, files, config), tuple(found.lines()))


def _hub(preset: _HubSet, split: str, config: DataConfig) -> Source:
    subset = config.subset or preset.subset
    name = os.path.expanduser(preset.id)  # noqa: PTH111 - an id is not always a path
    # `datasets` also reads a local folder, which may be edited.
    state = cache.content_hash(find_files(name, Notes())) if Path(name).is_dir() else None

    def read(notes: Notes) -> Iterator[Document]:
        rows = enumerate(remote.stream_rows(name, subset, split), 1)
        if preset.lines:
            yield (row["text"] for _, row in rows)
        else:
            yield from documents(rows, name, config.column, notes, unit="row")

    return Source(
        f"{name} ({split})",
        cache.digest(name, subset, split, state),
        read,
        max_tokens=preset.max_tokens,
        max_bytes=None if preset.lines else VAL_BYTES,
    )


def _standard_library() -> Source:
    root, files = Path(sysconfig.get_path("stdlib")), []
    for folder, folders, names in os.walk(root):
        if folder == str(root):  # leaves out site-packages, and what the build or a distro added
            folders[:] = [name for name in folders if name in sys.stdlib_module_names]
            names = [name for name in names if name[:-3] in sys.stdlib_module_names]
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        names = sorted(set(names) - _LEFT_OUT)
        files += [Path(folder, name) for name in names if name.endswith(".py")]

    def read(notes: Notes) -> Iterator[Document]:
        for file in files:
            with tokenize.open(file) as text:
                yield [text.read()]

    return Source(str(root), cache.content_hash(files), read, val_fraction=0.03)
