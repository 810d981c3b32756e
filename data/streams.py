"""The `--text` of a command: its documents as one text, whole or in pieces, and never cached."""

import os
import re
from collections.abc import Generator
from contextlib import closing

from .config import DataConfig
from .files import find_files
from .messages import DataError, Notes, no_text, say
from .readers import read_files
from .tokenizer import Ids, Tokenizer, chunks


def read_text(path: str | os.PathLike[str], limit: int | None = None) -> str:
    """The text of a file, folder or glob, with a blank line between documents.

    With a `limit`, only that many characters of its start.
    """
    parts, size = [], 0
    with closing(iter_text(path)) as pieces:
        for piece in pieces:
            parts.append(piece)
            if limit is not None and (size := size + len(piece)) >= limit:
                break
    return "".join(parts)[:limit]


def iter_text(path: str | os.PathLike[str]) -> Generator[str, None, None]:
    """Pieces that join to `read_text(path)`. Notes are printed when it ends or is closed."""
    notes, started, line_end = Notes(), False, ""
    try:
        for document in read_files(find_files(os.fspath(path), notes), DataConfig(), notes):
            gap = "\n\n" if started else ""  # in place of the last document's final line end
            started = True
            for piece in document:
                text = piece.removesuffix("\n")
                yield gap + text
                gap = line_end = piece[len(text) :]
        if not started:
            raise no_text(os.fspath(path), notes)
        yield line_end
    except DataError as error:
        if not re.search(r"data\.(column|encoding|header|delimiter|format)", str(error)):
            raise
        raise DataError(
            f"{error} Only training has data.* settings: for this command, save the file as "
            "UTF-8, with the text in a column called 'text' if it has columns."
        ) from None
    finally:
        if started:
            say(*notes.lines())


def iter_tokens(path: str | os.PathLike[str], tokenizer: Tokenizer) -> Generator[Ids, None, None]:
    """Arrays that join to `tokenizer.encode(read_text(path))`, each from 256 KB of text at most."""
    with closing(iter_text(path)) as pieces:
        for index, chunk in enumerate(chunks(piece.encode() for piece in pieces)):
            yield tokenizer.encode_chunk(chunk, continued=index > 0)
