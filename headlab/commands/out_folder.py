"""A command's `--out` folder: new or empty, unless the same command was killed there."""

import json
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from headlab.errors import UserError
from headlab.files import user_path, write_text

from .common import UNFINISHED


def unused_folder(out: str, results: Collection[str] = ()) -> Path:
    """The folder for `--out`, not yet created. Only this command, killed, may have left results."""
    path = user_path(out)
    mark = path / UNFINISHED
    repeated = mark.is_file() and mark.read_bytes() == json.dumps(sys.argv[1:]).encode()
    if path.exists() and not holds_only(path, results if repeated else ()):
        raise UserError(f"{path} already exists. Give --out a new or empty folder")
    return path


def holds_only(folder: Path, names: Collection[str]) -> bool:
    """Half-written files do not count."""
    return folder.is_dir() and all(
        file.name in names or file.match(".*.partial") for file in folder.iterdir()
    )


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Make the folder, and mark it until the work is done, so that the command can be repeated."""
    folder.mkdir(parents=True, exist_ok=True)
    write_text(folder / UNFINISHED, json.dumps(sys.argv[1:]))
    finished = False
    try:
        yield
        finished = True
    finally:
        if finished or holds_only(folder, ()):
            (folder / UNFINISHED).unlink(missing_ok=True)
