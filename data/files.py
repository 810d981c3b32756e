"""The user's files: finding them, and handing each to the reader for its format."""

import glob
import gzip
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from .config import DataConfig
from .csv_records import csv_records
from .decoding import BLOCK, BinaryFile, find_encoding, open_bytes, open_text
from .json_records import json_records
from .messages import DataError, Notes, no_text
from .records import TEXT_NAMES, Record, fold, texts
from .spool import Document

_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_HIDDEN = "passed over {n} hidden file{s} or folder{s}"


def find_files(pattern: str, notes: Notes) -> list[Path]:
    """The files that a path or a glob stands for, in an order that no file system changes."""
    path = Path(os.path.expanduser(pattern)).absolute()  # noqa: PTH111 - Path's raises on ~name
    files, seen = [], set()

    def visit(item: Path) -> None:
        if item.is_file():
            files.append(item)
        elif not item.is_dir():
            notes.add("passed over {n} broken link{s} or special file{s}", item.name)
        elif (real := item.resolve()) not in seen:  # links can form loops
            seen.add(real)
            for child in sorted(os.scandir(item), key=lambda child: child.name):
                if child.name.startswith("."):
                    notes.add(_HIDDEN, child.name)
                elif child.is_file():  # known from the listing, which saves a `stat` a file
                    files.append(item / child.name)
                else:
                    visit(item / child.name)

    if path.exists():  # so a name with brackets in it is taken as it stands
        visit(path)
    else:
        base = next(parent for parent in path.parents if parent.exists())
        rest = path.relative_to(base)
        found = glob.glob(str(rest), root_dir=base, recursive=True, include_hidden=True)  # noqa: PTH207
        if not found:
            raise DataError(f"{pattern}: no file or folder has or matches this name.")
        for match in sorted(map(Path, found), key=lambda match: match.parts):
            if _is_hidden(match) and not _is_hidden(rest):
                notes.add(_HIDDEN, match.name)
            else:
                visit(base / match)
    if not files:
        raise no_text(pattern, notes)
    return list(dict.fromkeys(files))


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def read_files(files: Sequence[Path], config: DataConfig, notes: Notes) -> Iterator[Document]:
    """A text file is one document, and so is each record of any other."""
    formats = [config.format or _format(file) for file in files]
    source_tree = formats.count("text") > len(files) / 2 and not config.column
    if config.column and set(formats) == {"text"}:
        raise DataError(
            f"{files[0]} is read as plain text, which has no columns. "
            "Leave out data.column, or set data.format to csv, tsv, json or parquet."
        )
    for file, kind in zip(files, formats, strict=True):
        try:
            if kind == "json" and source_tree and not _has_records(file, config):
                notes.add("read {n} JSON file{s} with no documents as plain text", file.name)
                kind = "text"
            yield from _read(file, kind, config, notes)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{file} is a truncated or damaged gzip file: {error}.") from None
        except BinaryFile:
            if len(files) == 1 or kind != "text":
                raise
            notes.add("passed over {n} binary file{s}", file.name)


def _format(file: Path) -> str:
    return _FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix, "text")


def _read(file: Path, kind: str, config: DataConfig, notes: Notes) -> Iterator[Document]:
    if kind == "text":
        with open_text(file, find_encoding(file, config.encoding, notes)) as text:
            if first := text.read(BLOCK):
                yield chain([first], iter(lambda: text.read(BLOCK), ""))
    else:
        unit = "row" if kind == "parquet" else "line"
        found = texts(_records(file, kind, config, notes), str(file), config.column, notes, unit)
        if first := next(found, ""):
            yield from ([document] for document in chain([first], found))
    if not first:
        notes.add("passed over {n} empty file{s}", file.name)


def _records(file: Path, kind: str, config: DataConfig, notes: Notes) -> Iterator[Record]:
    if kind == "parquet":
        return _parquet_records(file)
    encoding = find_encoding(file, config.encoding, notes)
    if kind in ("csv", "tsv"):
        return csv_records(file, encoding, config, notes)
    return json_records(file, encoding, config.column, notes)


def _has_records(file: Path, config: DataConfig) -> bool:
    """Tells a data set from the package.json of a source tree."""
    try:
        head = [row for _, row in islice(_records(file, "json", config, Notes()), 2)]
    except DataError:
        return False
    keys = [key for row in head if isinstance(row, dict) for key in row]
    return len(head) > 1 or any(fold(key) in TEXT_NAMES for key in keys)


def _parquet_records(file: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        source = stack.enter_context(open_bytes(file))
        if isinstance(source, gzip.GzipFile):  # Parquet is read from its end
            unzipped = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, unzipped)
            source = unzipped
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)
            batches = table.iter_batches(batch_size=128, use_threads=False)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise DataError(f"{file} is empty, truncated or not Parquet: {error}") from None
