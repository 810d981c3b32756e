"""One file to documents. The reader for a format is imported only when such a file is met."""

from collections.abc import Iterator
from itertools import chain

from ..config import DataConfig
from ..documents import Document
from ..messages import Notes
from .file import File
from .text import decode


def read_file(file: File, kind: str, config: DataConfig, notes: Notes) -> Iterator[Document]:
    """A text file is one document, and so is each record of any other."""
    if kind in ("text", "zip"):  # a zip within a zip may hold itself, so it counts as binary
        pieces = decode(file, notes)
        if first := next(pieces, ""):
            yield chain([first], pieces)
        return
    from .records import documents

    if kind in ("json", "jsonl"):
        from . import json_records

        records, unit = json_records.records(file, config.column, notes), "line"
    elif kind in ("csv", "tsv"):
        from . import csv_records

        records, unit = csv_records.records(file, kind, config, notes), "line"
    else:
        from . import arrow_records

        records, unit = enumerate(arrow_records.rows(file, kind), 1), "row"
    yield from documents(records, str(file.path), config.column, notes, unit)
