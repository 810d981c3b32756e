"""Paths as typed, and writing so that a crash leaves the old file or the new one, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def user_path(typed: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path's own method raises on ~name where there is no such user."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="surrogateescape"))
