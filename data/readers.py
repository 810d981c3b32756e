"""Files to documents: each goes to the reader for its format, and none is left out unsaid."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .archives import BLOCK, File
from .charset import BinaryFile, decode
from .config import DataConfig
from .conversations import is_chat
from .csv_records import csv_records
from .files import ABOUT, format_of, note_strays
from .json_records import json_records
from .messages import DataError, Notes
from .records import Record, documents, names_text
from .spool import Document

# What `save_to_disk` and `map` leave beside the rows.
_ARROW_EXTRAS = re.compile(r"(state|dataset_info|dataset_dict)\.json$|cache-\w+\.arrow$")
_NEVER_TEXT = re.compile(
    r"(?i)\.(png|jpe?g|gif|webp|ico|bmp|tiff?|mp[34]|wav|ogg|flac|mov|webm|[ot]tf|woff2?"
    r"|py[cod]|s?o|a|dll|dylib|exe|class|jar|wasm)$"
)


def read_files(paths: Sequence[Path], config: DataConfig, notes: Notes) -> Iterator[Document]:
    """A text file is one document, and so is each record of any other."""
    return _read_all([File.at(path) for path in paths], config, notes)


def _read_all(files: list[File], config: DataConfig, notes: Notes) -> Iterator[Document]:
    rest = [file for file in files if not _ARROW_EXTRAS.match(file.path.name)]
    files = rest if any(file.path.name.endswith(".arrow") for file in rest) else files
    named = [format_of(file.path) for file in files]
    formats = [kind if kind == "zip" else config.format or kind for kind in named]
    source_tree = formats.count("text") > len(files) / 2 and not config.column
    if config.column and set(formats) == {"text"}:
        raise DataError(
            f"{files[0].path} is read as plain text, which has no columns. "
            "Leave out data.column, or set data.format to csv, tsv, json or parquet."
        )
    read, unread = 0, []
    for file, kind in zip(files, formats, strict=True):
        if kind == "json" and source_tree and not _has_records(file, config):
            notes.add("read {n} JSON file{s} with no documents as plain text", file.path.name)
            kind = "text"
        try:
            found = _read(file, kind, config, notes)
            if (first := next(found, None)) is None:
                notes.add("passed over {n} empty file{s}", file.path.name)
            else:
                yield from chain([first], found)
                read += 0 if ABOUT.match(file.path.name) else file.size
        except BinaryFile as error:
            if kind not in ("text", "zip"):
                raise DataError(str(error)) from None
            if len(files) == 1:
                raise
            notes.add("passed over {n} binary file{s}", file.path.name)
            unread += [] if _NEVER_TEXT.search(file.path.name) else [(file.size, str(error))]
    if sum(size for size, _ in unread) > read:
        raise BinaryFile(
            f"{max(unread)[1]} What cannot be read outweighs the text beside it, so it may be the "
            "corpus. If it is not, give a glob that leaves it out."
        )


def _read(file: File, kind: str, config: DataConfig, notes: Notes) -> Iterator[Document]:
    if kind == "zip" and file.path.is_file():  # not one within another, which may hold itself
        with file.members() as members:
            note_strays([member.path for member in members], notes)
            yield from _read_all(members, config, notes)
    elif kind in ("text", "zip"):
        pieces = decode(file, config.encoding, notes)
        if first := next(pieces, ""):
            yield chain([first], pieces)
    elif kind in ("parquet", "arrow"):
        yield from documents(_rows(file, kind), str(file.path), config.column, notes, "row")
    else:
        records = (csv_records if kind in ("csv", "tsv") else json_records)(file, config, notes)
        yield from documents(records, str(file.path), config.column, notes)


def _has_records(file: File, config: DataConfig) -> bool:
    """Tells a data set from the package.json of a source tree."""
    try:
        head = [row for _, row in islice(json_records(file, config, Notes()), 2)]
    except DataError:
        return False
    first = head[0] if head and isinstance(head[0], dict) else {}
    return len(head) > 1 or names_text(first, None) or any(map(is_chat, first.values()))


def _rows(file: File, kind: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    with file.open() as source, tempfile.TemporaryFile() as copy:
        if not (file.path.is_file() and source.read(4) in (b"PAR1", b"ARRO", b"\xff" * 4)):
            copy.writelines(file.blocks())  # unpacked, since these formats are read out of order
            source = copy
        source.seek(0)
        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                file.check_size(sum(group.total_byte_size for group in groups))
                batches = table.iter_batches(batch_size=128, use_threads=False)
            else:  # Arrow's file format is its stream format after eight bytes
                source.seek(8 if source.read(6) == b"ARROW1" else 0)
                batches = pyarrow.ipc.open_stream(source)
            yield from enumerate(chain.from_iterable(map(_checked_rows, batches)), 1)
        except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError) as error:
            raise DataError(f"{file.path} is empty, truncated or not {kind}: {error}") from None


def _checked_rows(batch: Any) -> Iterator[Any]:
    batch.validate(full=True)  # damaged offsets would crash the process
    for start in range(0, len(batch), 128):
        yield from batch.slice(start, 128).to_pylist()
