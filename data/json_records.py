"""JSON Lines and JSON arrays, read one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .archives import File
from .charset import decode
from .config import DataConfig
from .messages import DataError, Notes
from .records import RECORD_LIMIT, Number, Record, is_record, too_large

NESTING_LIMIT = 500
_TOO_DEEP = f"the record is nested over the limit of {NESTING_LIMIT} levels"
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files keep their byte-order marks
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


def json_records(file: File, config: DataConfig, notes: Notes) -> Iterator[Record]:
    """The content decides between an array and a row of values: both go by either extension."""
    reader = _Reader(file.path, decode(file, config.encoding, notes))
    if reader.take("["):
        more = not reader.take("]")
        while more:
            yield reader.value()
            more = reader.take(",")
            if not (more or reader.take("]")):
                raise reader.fault("expected a comma or a closing bracket")
        if reader.peek():
            raise reader.fault("more follows the array; a record must be an object or a string")
    elif reader.peek():
        line, first = reader.value()
        if not reader.peek() and (key := _wrapped(first, config.column)):
            notes.add(f"read the records under {key!r}", file.path.name)
            yield from ((line, record) for record in first[key])
            return
        yield line, first
        while reader.peek():
            yield reader.value()


def _wrapped(value: Any, column: str | None) -> str | None:
    """The key of the one list of records in `{"data": [...]}`, unless that is itself a record."""
    if not isinstance(value, dict) or is_record(value, column):
        return None
    keys = [k for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return keys[0] if len(keys) == 1 else None


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LIMIT + 1):
        if not (level := [item for item in level if isinstance(item, (dict, list))]):
            return False
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return True


class _Reader:
    """A window that slides over the file, so that only one record has to fit in memory."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Record:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.fault(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # An error at the window's edge may only mean that the record goes on.
                cut = "Unterminated" in error.msg or error.pos > len(self._text) - 16
                if cut and len(self._text) - self._at > RECORD_LIMIT:
                    raise too_large(self._path, line) from None
                if cut and self._refill():
                    continue
                if "Unterminated" in error.msg or not self._text[error.pos :].strip():
                    self._at = len(self._text)
                else:
                    self._advance(error.pos)
                cause = error.msg.removesuffix(" at").lower()
                began = f", in the record from line {line:,}" if line != self._line else ""
                raise self.fault(cause + began) from None
            if end - self._at > RECORD_LIMIT:
                raise too_large(self._path, line)
            if end - self._at > 2 * NESTING_LIMIT and _too_deep(value):
                raise self.fault(_TOO_DEEP)
            self._advance(end)
            return line, value

    def fault(self, cause: str) -> DataError:
        where = f"{self._path}, line {self._line:,}"
        if self._at >= len(self._text):
            return DataError(f"{where}: the JSON stops short. The file is truncated.")
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        return DataError(
            f"{where}: malformed JSON at {found!r}: {cause}. Mend it, or set data.format=text."
        )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        more = next(self._pieces, "")
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
