"""Bytes to text, a block at a time. chardet names the encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain

import chardet

from ..messages import DataError, Notes
from .file import File

MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark overrules data.encoding


class BinaryFile(DataError):
    """An error for a file that was named. In a folder it may be passed over."""


def decode(file: File, notes: Notes) -> Iterator[str]:
    """The text in pieces, none of them empty. Every kind of line end becomes a line feed."""
    blocks, line = file.blocks(), 1
    head = next(blocks, b"")
    try:
        characters = codecs.getincrementaldecoder(encoding_of(file, head, notes))()
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        for block in chain([head], blocks, [b""]):
            if text := decoder.decode(block, final=not block):
                line += text.count("\n")
                yield text
    except UnicodeDecodeError as error:
        *lines, before = error.object[: error.start].split(b"\n")
        raise DataError(
            f"{file.path}, line {line + len(lines):,}, after {before[-30:]!r}: byte "
            f"0x{error.object[error.start]:02X} does not fit ({error.encoding}). The file is "
            "damaged, is truncated or mixes encodings: mend it, or set data.encoding."
        ) from None
    except (LookupError, UnicodeError) as error:  # utf-16 needs a mark to give the byte order
        raise DataError(
            f"{file.path}: {error}. Set data.encoding to a name such as utf-8, utf-16-le, "
            "cp1252, cp1251, shift_jis or gb18030."
        ) from None


def encoding_of(file: File, head: bytes, notes: Notes) -> str:
    found = chardet.detect(
        head,
        max_bytes=len(head) + 1,
        encoding_era=~chardet.EncodingEra.MAINFRAME,
        # Source code can pass for the first two, and the others would garble a later curly quote.
        exclude_encodings=["hz", "utf-7", "latin1", "latin9", "latin10"],
        compat_names=False,
    )["encoding"]
    encoding = found if found in MARKED else file.encoding or found or "utf-8"
    encoding = encoding.replace("ascii", "utf-8")

    # Control characters, bytes that do not fit, or the spaces of UTF-16 read back to front.
    text = head[:4096].decode(encoding, "replace")
    if len(re.findall("[\0-\x08\x0e-\x1a\u2000\ufffd]", text)) > 1 + len(text) / 25:
        raise BinaryFile(
            f"{file.path} is binary, or text that was not recognised. Unpack it if it is an "
            "archive, save it as UTF-8, or set data.encoding."
        )
    if not encoding.startswith("utf-8"):
        if not file.encoding and found not in MARKED:
            refuse_damaged_utf8(head)
        notes.add(f"read {{n}} file{{s}} as {encoding}; data.encoding decides", file.path.name)
        notes.encodings.add(encoding)
    return encoding


def refuse_damaged_utf8(data: bytes) -> None:
    """chardet takes UTF-8 with a few damaged bytes, or many NULs, for another encoding."""
    marked, sound = (codecs.utf_8_decode(data, errors)[0] for errors in ("replace", "ignore"))
    damaged, accented = len(marked) - len(sound), len(sound) - len(sound.encode("ascii", "ignore"))
    if accented >= max(1, damaged):
        codecs.utf_8_decode(data)  # raises at the first damaged byte, if there is one
        raise UnicodeError("it seems to be UTF-8, but is full of NUL bytes")
