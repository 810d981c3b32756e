"""Where the documents come from: the user's files, a preset or the Hub."""

import os
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import cache
from .config import DataConfig
from .messages import DataError, Notes
from .spool import Document

# Tests, and tables that programs wrote.
_NOT_PYTHON_PROSE = {
    *("test", "tests", "idle_test", "__pycache__", "encodings", "pydoc_data"),
    *("entities.py", "stringprep.py", "_casefix.py", "_opcode_metadata.py"),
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
    if config.name == "python":
        return _standard_library(), val
    raise DataError(f"data={config.name} cannot be read. Use data=python or data.path.")


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file, folder or glob, with a blank line between documents."""
    return Path(path).expanduser().read_text("utf-8-sig")


def _files(pattern: str, config: DataConfig) -> Source:
    path = Path(pattern).expanduser()
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check data.path.")
    return Source(pattern, cache.content_hash([path]), lambda notes: iter([[read_text(path)]]))


def _standard_library() -> Source:
    root, files = Path(sysconfig.get_path("stdlib")), []
    for folder, folders, names in os.walk(root):
        if folder == str(root):  # leaves out site-packages, and what the build or a distro added
            folders[:] = [name for name in folders if name in sys.stdlib_module_names]
            names = [name for name in names if name[:-3] in sys.stdlib_module_names]
        folders[:] = sorted(set(folders) - _NOT_PYTHON_PROSE)
        names = sorted(set(names) - _NOT_PYTHON_PROSE)
        files += [Path(folder, name) for name in names if name.endswith(".py")]

    def read(notes: Notes) -> Iterator[Document]:
        for file in files:
            with tokenize.open(file) as text:
                yield [text.read()]

    return Source(str(root), cache.content_hash(files), read, val_fraction=0.03)
