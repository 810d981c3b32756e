"""A user's files to documents. The reader for a format is imported only when such a file is met."""

import os
import re
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path

from ..config import DataConfig, require_one_of
from ..messages import DataError, Notes
from ..sources import Document, Source
from .file import File, content_hash, format_of
from .text import decode

# The module that reads each format's records.
READERS = {"jsonl": "json", "json": "json", "csv": "csv", "tsv": "csv"}
READERS |= {"parquet": "arrow", "arrow": "arrow"}
END_MARKER = re.compile(r"<(\|(endoftext|end_of_text|im_end|eot_id)\||/s|eos)>")


def open_path(pattern: str, data: DataConfig) -> Source:
    """A file that is named outright is always read. A zip is a folder."""
    require_one_of("data.format", data.format or "text", "text", *READERS)
    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 - Path's raises on ~name
    if path.is_file() and format_of(path) != "zip":
        file = File.at(path, data.encoding)
        read = partial(read_file, file, data.format or format_of(path), data)
        source = Source(pattern, content_hash([path]) + path.name, read, [file])
    else:
        from .folders import open_folder

        source = open_folder(pattern, data)
    if data.column and {data.format or format_of(file.path) for file in source.files} == {"text"}:
        raise DataError(
            f"{path} is read as plain text, which has no columns. "
            "Leave out data.column, or set data.format to csv, tsv, json or parquet."
        )
    return source


def read_file(file: File, kind: str, config: DataConfig, notes: Notes) -> Iterator[Document]:
    """A text file is one document, and so is each record of any other."""

    def noting_markers(text: str) -> str:
        notes.add(
            "read {n} spelled-out end marker{s}, such as <|endoftext|>, as ordinary text; "
            "to end documents there, save each as a file or a JSON Lines record",
            count=len(END_MARKER.findall(text)),
        )
        return text

    if kind in READERS:
        from .records import documents

        reader = import_module(f".{READERS[kind]}_records", __name__)
        records = reader.records(file, kind, config, notes)
        yield from documents(records, str(file.path), config.column, notes, reader.UNIT)
    else:  # a zip within a zip may hold itself, so it is taken for text, and found to be binary
        pieces = map(noting_markers, decode(file, notes))
        if first := next(pieces, ""):
            yield chain([first], pieces)
