"""The `--text` of a command: its documents as one text, whole or in pieces, and never cached."""

import os
import re
from collections.abc import Generator

from .config import DataConfig
from .messages import DataError, Notes, say
from .readers.folders import find_paths, list_files, read_files
from .readers.splits import divide
from .tokenizer import Ids, Tokenizer, chunks


def read_text(path: str | os.PathLike[str], limit: int | None = None) -> str:
    """The text of a file, folder or glob, with a blank line between documents.

    With a `limit`, only that many characters of its start.
    """
    text = ""
    for piece in iter_text(path):
        text += piece
        if limit is not None and len(text) >= limit:
            break
    return text[:limit]


def iter_text(path: str | os.PathLike[str]) -> Generator[str, None, None]:
    """Pieces that join to `read_text(path)`. Notes are printed when it ends or is closed."""
    if not path:  # as from a shell variable that is not set. Path would make it this folder
        raise DataError("The text's path is empty. Give a file, folder or glob.")
    notes, started, line_end = Notes(), False, ""
    try:
        train, val = divide(list_files(find_paths(str(path), notes), None), notes)
        for document in read_files(train + val, DataConfig(), notes):
            gap = "\n\n" if started else ""  # in place of the last document's final line end
            started = True
            for piece in document:
                text = piece.removesuffix("\n")
                yield gap + text
                gap = line_end = piece[len(text) :]
        if not started:
            raise notes.no_text(str(path))
        yield line_end
    except DataError as error:
        if re.search(r"data\.(column|encoding|header|delimiter|format)", str(error)):
            raise type(error)(
                f"{error} Only training has data.* settings: for this command, save the file as "
                "UTF-8, with the text in a column called 'text' if it has columns."
            ) from None
        raise
    finally:
        if started:
            say(*notes.lines())


def iter_tokens(path: str | os.PathLike[str], tokenizer: Tokenizer) -> Generator[Ids, None, None]:
    """Arrays that join to `tokenizer.encode(read_text(path))`, each from 256 KB of text at most."""
    for index, chunk in enumerate(chunks(map(str.encode, iter_text(path)))):
        yield tokenizer.encode_chunk(chunk, continued=index > 0)
