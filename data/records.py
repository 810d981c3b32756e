"""Records to documents: which column is the text, and what becomes of records without any."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .messages import DataError, Notes

Record = tuple[int, Any]  # its line or row, and a mapping or a bare string

RECORD_LIMIT = 1 << 24  # characters of CSV or JSON; stops an unclosed quote from filling memory
TEXT_NAMES = {"text", "content", "body", "document", "article", "story", "sentence", "code"}


class Number(str):
    """A JSON number, as it was spelled."""


def too_large(path: Path, line: int) -> DataError:
    return DataError(
        f"{path}, line {line:,}: the record is over the limit of {RECORD_LIMIT:,} characters. "
        "Look for an unclosed quote, or save long documents as plain text, which has no limit."
    )


def fold(name: str) -> str:
    return name.strip().casefold()


def is_prose(values: Iterable[Any]) -> bool:
    """Whether these read like sentences, and not like labels, dates or ids."""
    texts = [value[:200] for value in values if isinstance(value, str) and value.strip()]
    words = sum(sum(map(str.isalpha, word)) > 1 for text in texts for word in text.split())
    unspaced = sum(ord(character) > 0xE00 for text in texts for character in text)  # Thai, CJK
    return bool(texts) and words + unspaced / 2 >= 3 * len(texts)


def texts(
    records: Iterable[Record], source: str, column: str | None, notes: Notes, unit: str = "line"
) -> Iterator[str]:
    """The text of each record. Those that have none are counted in the notes."""
    name, records = Path(source).name, iter(records)
    head = list(islice(records, 20))
    if rows := [row for _, row in head if isinstance(row, Mapping)]:
        column = _choose(rows, source, column, notes)
    for number, value in chain(head, records):
        if isinstance(value, dict):
            if column is None:
                raise DataError(f"{source}, {unit} {number:,}: an object among strings.")
            if column in value:
                value = value[column]
            else:
                value = next((v for key, v in value.items() if fold(key) == fold(column)), None)
        elif isinstance(value, Number):
            raise DataError(f"{source}, {unit} {number:,}: a number is not a record or a text.")
        if value is None or (isinstance(value, str) and not value.strip()):
            notes.add("skipped {n} record{s} with no text", f"{name}, {unit} {number:,}")
        elif not isinstance(value, str):
            raise DataError(
                f"{source}, {unit} {number:,}: found type {type(value).__name__}, not text. "
                "Set data.column to a column of strings."
            )
        elif not (value.isascii() or _is_unicode(value)):
            raise DataError(
                f"{source}, {unit} {number:,}: the text holds half of a surrogate pair, "
                "as when an emoji is cut in two. Mend or remove the record."
            )
        else:
            yield value.replace("\r\n", "\n").replace("\r", "\n")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _choose(
    rows: Sequence[Mapping[str, Any]], source: str, wanted: str | None, notes: Notes
) -> str:
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row}
    listing = ", ".join(map(repr, columns)) or "none"
    if wanted is not None:
        found = [wanted] if wanted in columns else [c for c in columns if fold(c) == fold(wanted)]
        if len(found) != 1:
            raise DataError(
                f"{source} has no column {wanted!r}. Set data.column to one of {listing}."
            )
        return found[0]

    strings = [c for c, values in columns.items() if any(type(value) is str for value in values)]
    prose = [c for c in strings if is_prose(columns[c])]
    found = (
        [c for c in columns if fold(c) == "text"]
        or [c for c in prose if fold(c) in TEXT_NAMES]
        or prose
        or [c for c in strings if fold(c) in TEXT_NAMES or len(columns) == 1]
    )
    if len(found) != 1:
        raise DataError(
            f"{source}: cannot tell which column is the text. Set data.column to one of {listing}, "
            "or read the file as it stands with data.format=text."
        )
    if fold(found[0]) != "text":
        notes.add(f"took the text from column {found[0]!r}; data.column decides", Path(source).name)
    return found[0]
