"""Records to documents: which column is the text, and what becomes of records without any."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..conversations import FIELDS, conversation_of, is_chat, turns_of
from ..messages import DataError, Notes
from ..sources import Document

Record = tuple[int, Any]  # its line or row, and a mapping or a bare string

RECORD_LIMIT = 1 << 24  # characters of CSV or JSON; stops an unclosed quote from filling memory
TEXT_NAMES = {"text", "content", "body", "document", "article", "story", "sentence", "code"}


class Float(float):
    """A JSON number that keeps its spelling."""

    def __init__(self, text: str) -> None:
        self.text = text


def fold(name: str) -> str:
    return name.strip().casefold()


def folded(row: dict[str, Any]) -> dict[str, Any]:
    return {fold(key): row[key] for key in reversed(row)}


def names_text(names: Iterable[str], column: str | None) -> bool:
    return not ({fold(column)} if column else TEXT_NAMES).isdisjoint(map(fold, names))


def is_prose(values: Iterable[Any]) -> bool:
    """Whether these read like sentences, and not like labels, dates or ids."""
    texts = [value[:200] for value in values if isinstance(value, str) and value.strip()]
    # A word is two letters or more between spaces, or two characters of Thai, Chinese and the like.
    words = re.findall(r"[\u0e01-\U0010ffff]{2}|[^\W\d_]\S*[^\W\d_]", " ".join(texts))
    return len(words) >= 3 * len(texts) > 0


def documents(
    records: Iterator[Record], source: str, wanted: str | None, notes: Notes, unit: str
) -> Iterator[Document]:
    """The text or conversation of each record. Those that have none are counted in the notes."""
    name, head = Path(source).name, list(islice(records, 20))
    rows = [row for _, row in head if isinstance(row, dict)]
    column = choose_column(rows, source, wanted) if rows else wanted or "text"
    if not wanted and fold(column) != "text":
        notes.add(f"took the text from column {column!r}; data.column decides", name)
    for number, value in chain(head, records):
        where, row = f"{source}, {unit} {number:,}", {}
        if isinstance(value, dict):
            row = value
            value = row[column] if column in row else folded(row).get(fold(column))
            if unit == "line" and type(value) in (int, Float):  # JSON leaves a number unquoted
                value = getattr(value, "text", str(value))
        document: Document | None = None
        if isinstance(value, str) and value.strip():
            document = [value.replace("\r\n", "\n").replace("\r", "\n")]
        elif is_chat(value):
            fields = {"system": row.get("system"), "tools": row.get("tools"), "messages": value}
            document = conversation_of(fields, where)
        elif not isinstance(value, str | None) and value != []:
            raise DataError(
                f"{where}: found type {type(value).__name__}, not text. "
                "Set data.column to a column of strings."
            )
        elif not (wanted or names_text(row, column)):
            document = conversation_of(folded(row), where)
        if document is None:
            notes.add("skipped {n} record{s} with no text", f"{name}, {unit} {number:,}")
            continue
        try:
            "".join(document).encode()
        except UnicodeEncodeError:
            raise DataError(
                f"{where}: the text holds half of a surrogate pair, "
                "as when an emoji is cut in two. Mend or remove the record."
            ) from None
        if not isinstance(document, list):
            notes.add("read {n} conversation{s} or instruction{s} whole; data.column decides", name)
        yield document


def choose_column(rows: list[dict[str, Any]], source: str, wanted: str | None) -> str:
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row}
    found = (
        [wanted] if wanted in columns else [c for c in columns if fold(c) == fold(wanted or "text")]
    )
    if not (found or wanted):
        strings = [c for c in columns if str in map(type, columns[c])]
        prose = [c for c in strings if is_prose(columns[c])]
        chats = [c for c in columns if any(map(is_chat, columns[c]))]
        # A conversation or an instruction is read whole, under a name that no column has.
        whole = ["text"] if any(turns_of(folded(row)) for row in rows) else []
        found = (
            [c for c in prose if fold(c) in TEXT_NAMES]
            or [c for c in strings if fold(c) in ("content", "body") and not prose]
            or (chats and (whole or chats))
            or (any(fold(c) in FIELDS for c in prose) and whole)
            or prose
            or whole
            or [c for c in strings if fold(c) in TEXT_NAMES or len(columns) == 1]
        )
    if len(found) != 1:
        problem = f"no column {wanted!r}" if wanted else "cannot tell which column is the text"
        raise DataError(
            f"{source}: {problem}. Set data.column to one of {[*columns][:50]}, "
            "or read the file as it stands with data.format=text."
        )
    return str(found[0])
