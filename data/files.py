"""The files that a path or a glob stands for, and what their names say of them."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from .messages import DataError, Notes, no_text

FILE_LIMIT = 5_000_000
DEPTH_LIMIT = 200

_FORMATS = {name: name for name in ("json", "jsonl", "csv", "tsv", "parquet", "arrow", "zip")}
_FORMATS |= {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "feather": "arrow"}
_PACKED = r"\.(gz|gzip|bz2|xz|zstd?|lz4|lzma|br|7z|rar|tar|tgz)$"
_SPLIT = r"(?i)(^|[\W_])({})([\W_\d]|$)"
ABOUT = re.compile(r"(?i)(readme|licen[cs]e|copying|citation)(\.\w+)?$")  # about a corpus


def format_of(path: Path) -> str:
    return _FORMATS.get(Path(re.sub(_PACKED, "", path.name.lower())).suffix[1:], "text")


def find_files(pattern: str, notes: Notes) -> list[Path]:
    """Each file once, however many links lead to it, in an order that no file system changes."""
    path = Path(os.path.expanduser(pattern)).absolute()  # noqa: PTH111 - Path's raises on ~name
    # The longest part that exists is no glob, so a name with brackets is taken as it stands.
    base = next(part for part in (path, *path.parents) if os.path.lexists(part))
    glob = path.relative_to(base).parts
    if not base.exists():
        raise DataError(f"{base} is a broken link, or a loop of links. Mend it.")
    files: dict[str, Path] = {}  # by real path
    seen, dotted = set(), any(part.startswith(".") for part in glob)

    def visit(folder: Path, parts: tuple[str, ...]) -> None:
        """`parts` is what is left of the glob. With none left, everything matches."""
        if (real := folder.resolve(), parts) in seen:
            return
        seen.add((real, parts))
        if len(files) > FILE_LIMIT or len(folder.parts) > DEPTH_LIMIT:
            raise DataError(
                f"{pattern} is over the limit of {FILE_LIMIT:,} files or {DEPTH_LIMIT} levels."
            )
        if deep := parts[:1] == ("**",):
            visit(folder, parts[1:])
        for child in sorted(os.scandir(folder), key=lambda child: child.name):
            item, link = folder / child.name, child.is_symlink()
            kind = item if link else child  # the listing knows, which saves a `stat` for each file
            if parts and not (fnmatch(child.name, parts[0]) and (kind.is_dir() or not parts[1:])):
                continue
            if child.name.startswith(".") and not (dotted and parts):
                notes.add("passed over {n} hidden file{s} or folder{s}", child.name)
            elif kind.is_dir():
                if not (link and real.is_relative_to(item.resolve())):  # a link back up is a loop
                    visit(item, parts if deep else parts[1:])
            elif kind.is_file():
                files.setdefault(str(item.resolve() if link else real / child.name), item)
            elif link and (format_of(item) != "text" or re.search(_PACKED, child.name)):
                raise DataError(f"{item} is a broken link, or a loop of links. Mend or remove it.")
            else:
                notes.add("passed over {n} broken link{s}, loop{s} or special file{s}", child.name)

    if base.is_file() and not glob:
        return [base]
    if base.is_dir():
        visit(base, glob)
    if not files and glob and not notes.lines():
        raise DataError(f"{pattern}: no file or folder has or matches this name.")
    if not files:
        raise no_text(pattern, notes)
    return sorted(files.values(), key=lambda file: file.parts)


def note_strays(files: list[Path], notes: Notes) -> None:
    """A data set as it is downloaded has a README, and its splits side by side."""
    cure = "a glob in data.path, such as '**/train*', leaves it out"
    about = [file for file in files if ABOUT.match(file.name)]
    if sum(format_of(file) != "text" for file in files) > (len(files) - len(about)) / 2:
        for file in about:
            notes.add(f"joins the text of the records; {cure}", file.name)
    root = len(os.path.commonpath(files)) + 1 if files else 0
    names = [str(file)[root:] for file in files]
    if any(map(re.compile(_SPLIT.format("train|training")).search, names)):
        for name in filter(
            re.compile(_SPLIT.format("test|val|valid|validation|dev")).search, names
        ):
            notes.add(f"joins the training text; {cure}, and data.val_path validates on it", name)
