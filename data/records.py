"""Records to documents: which column is the text, and what becomes of records without any."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from .conversations import FIELDS, Conversation, is_chat, turns_of
from .messages import DataError, Notes
from .spool import Document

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


def names_text(names: Iterable[str], column: str | None) -> bool:
    return not ({fold(column)} if column else TEXT_NAMES).isdisjoint(map(fold, names))


def is_record(row: Mapping[str, Any], column: str | None) -> bool:
    """As against a wrapper around records, which may have a `from` and a `content` as turns do."""
    named = names_text((key for key, value in row.items() if isinstance(value, str)), column)
    chat = any(turn["role"] in ("user", "assistant") for turn in turns_of(_folded(row)))
    return named or (chat and (not column or names_text(row, column)))


def is_prose(values: Iterable[Any]) -> bool:
    """Whether these read like sentences, and not like labels, dates or ids."""
    texts = [value[:200] for value in values if isinstance(value, str) and value.strip()]
    words = sum(sum(map(str.isalpha, word)) > 1 for text in texts for word in text.split())
    unspaced = sum(ord(character) > 0xE00 for text in texts for character in text)  # Thai, CJK
    return bool(texts) and words + unspaced / 2 >= 3 * len(texts)


def documents(
    records: Iterable[Record], source: str, wanted: str | None, notes: Notes, unit: str = "line"
) -> Iterator[Document]:
    """The text or conversation of each record. Those that have none are counted in the notes."""
    name, records = Path(source).name, iter(records)
    head = list(islice(records, 20))
    rows = [row for _, row in head if isinstance(row, dict)]
    column = _choose(rows, source, wanted, notes) if rows else wanted
    for number, value in chain(head, records):
        where, row = f"{source}, {unit} {number:,}", {}
        if isinstance(value, dict):
            if column is None:
                raise DataError(f"{where}: an object among strings.")
            row = value
            value = row[column] if column in row else _folded(row).get(fold(column))
        elif isinstance(value, Number):
            raise DataError(f"{where}: a number is not a record or a text.")
        document: Document
        if isinstance(value, str) and value.strip():
            document = [value.replace("\r\n", "\n").replace("\r", "\n")]
        elif is_chat(value):
            document = Conversation(turns_of({"system": row.get("system"), "chat": value}), where)
        elif not isinstance(value, str | None) and not (isinstance(value, list) and not value):
            raise DataError(
                f"{where}: found type {type(value).__name__}, not text. "
                "Set data.column to a column of strings."
            )
        elif not (wanted or names_text(row, column)) and (turns := turns_of(_folded(row))):
            document = Conversation(turns, where)
        else:
            notes.add("skipped {n} record{s} with no text", f"{name}, {unit} {number:,}")
            continue
        try:
            "".join(document).encode()
        except UnicodeEncodeError:
            raise DataError(
                f"{where}: the text holds half of a surrogate pair, "
                "as when an emoji is cut in two. Mend or remove the record."
            ) from None
        if isinstance(document, Conversation):
            notes.add("read {n} conversation{s} or instruction{s} whole; data.column decides", name)
        yield document


def _folded(row: Mapping[str, Any]) -> dict[str, Any]:
    return {fold(key): value for key, value in reversed([*row.items()])}


def _choose(rows: Sequence[dict[str, Any]], source: str, wanted: str | None, notes: Notes) -> str:
    columns = {key: [row.get(key) for row in rows] for row in rows for key in row}
    listing = ", ".join(map(repr, islice(columns, 50))) or "none"
    if wanted is not None:
        found = [wanted] if wanted in columns else [c for c in columns if fold(c) == fold(wanted)]
        if len(found) != 1:
            raise DataError(
                f"{source} has no column {wanted!r}. Set data.column to one of {listing}."
            )
        return found[0]

    strings = [c for c, values in columns.items() if any(type(value) is str for value in values)]
    prose = [c for c in strings if is_prose(columns[c])]
    chats = [c for c, values in columns.items() if any(map(is_chat, values))]
    # A record with no column of this name is read whole.
    whole = ["text"] if any(turns_of(_folded(row)) for row in rows) else []
    found = (
        [c for c in columns if fold(c) == "text"]
        or [c for c in prose if fold(c) in TEXT_NAMES]
        or [c for c in strings if fold(c) in ("content", "body") and not prose]
        or (chats and (whole or chats))
        or (any(fold(c) in FIELDS for c in prose) and whole)
        or prose
        or whole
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
