"""JSON Lines and JSON arrays, read one record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ..config import DataConfig
from ..conversations import is_chat, turns_of
from ..messages import DataError, Notes
from .file import File
from .records import RECORD_LIMIT, Float, Record, folded, names_text
from .text import decode

UNIT = "line"
NESTING_LIMIT = 500
GAP = re.compile(r"[\s\ufeff,]*")  # between records; joined files keep their byte-order marks
DECODER = json.JSONDecoder(parse_float=Float, parse_constant=lambda _: None)


def has_records(file: File) -> bool:
    """Tells a data set from the package.json of a source tree."""
    try:
        head = [row for _, row in islice(records(file, "json", DataConfig(), Notes()), 2)]
    except DataError:
        return False
    first = head[0] if head and isinstance(head[0], dict) else {}
    return len(head) > 1 or names_text(first, None) or any(map(is_chat, first.values()))


def records(file: File, kind: str, config: DataConfig, notes: Notes) -> Iterator[Record]:
    """The file's values, or those of the one list of records in `{"data": [...]}`."""
    rest = values(file, notes)
    head = list(islice(rest, 2))
    if len(head) == 1 and is_wrapper(outer := head[0][1], config.column):
        keys = [k for k, v in outer.items() if v and isinstance(v, list) and isinstance(v[0], dict)]
        if len(keys) == 1:
            notes.add(f"read the records under {keys[0]!r}", file.path.name)
            head = [(head[0][0], record) for record in outer[keys[0]]]
    return chain(head, rest)


def is_wrapper(value: Any, column: str | None) -> bool:
    """As against one record. The records within may have a `from` and a `content`, as turns do."""
    if not isinstance(value, dict):
        return False
    named = names_text((key for key in value if isinstance(value[key], str)), column)
    chat = any(turn["role"] in ("user", "assistant") for turn in turns_of(folded(value)))
    return not (named or (chat and (not column or names_text(value, column))))


def values(file: File, notes: Notes) -> Iterator[Record]:
    """A window slides over the file, so that only one record has to fit in memory."""
    pieces = decode(file, notes)
    text, at, line = next(pieces, ""), 0, 1
    # The content decides between an array and a row of values: both go by either extension.
    closing = "]" if text.lstrip().startswith("[") else ""
    text = text.replace("[", "", len(closing))
    while True:
        start = GAP.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = DECODER.raw_decode(text, start)
            if at - start > RECORD_LIMIT or (at - start > 2 * NESTING_LIMIT and too_deep(value)):
                raise ValueError("over a limit")
        except (ValueError, RecursionError) as error:
            text, at = text[start:], 0
            may_go_on = isinstance(error, json.JSONDecodeError) and len(text) <= RECORD_LIMIT
            if may_go_on and (more := next(pieces, "")):
                text += more
            elif text.strip() == closing:
                return
            else:
                raise DataError(
                    f"{file.path}, line {line:,}: malformed JSON at {text[:20]!r} "
                    f"({getattr(error, 'msg', error)}). Is it truncated, or is the record over "
                    f"{RECORD_LIMIT:,} characters or nested over {NESTING_LIMIT} levels? "
                    "Mend it, or set data.format=text."
                ) from None
        else:
            yield line, value
            line += text.count("\n", start, at)


def too_deep(value: Any, level: int = 1) -> bool:
    if isinstance(value, dict | list):
        if level > NESTING_LIMIT:
            return True
        for item in value.values() if isinstance(value, dict) else value:
            if too_deep(item, level + 1):
                return True
    return False
