"""Bytes to text, a block at a time. chardet names the encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, pairwise

import chardet

from ..messages import DataError, Notes
from .file import File

MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark overrules data.encoding


class BinaryFile(DataError):
    """An error for a file that was named. In a folder it may be passed over."""


def decode(file: File, notes: Notes) -> Iterator[str]:
    """The text in pieces, none of them empty. Every kind of line end becomes a line feed."""
    settled, line = False, 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for number, (block, ahead) in enumerate(pairwise(chain(file.blocks(), [b""]))):
            # ASCII is alike in most encodings, so the first block with anything else settles it.
            if number == 0 or not (settled or block.isascii()):
                settled = not block.isascii()
                encoding = encoding_of(file, block + ahead if settled else block, notes)
                decoder = codecs.getincrementaldecoder(encoding)()
            if text := newlines.decode(decoder.decode(block, not ahead), not ahead):
                line += text.count("\n")
                yield text
    except UnicodeDecodeError as error:
        *lines, before = error.object[: error.start].split(b"\n")
        raise DataError(
            f"{file.path}, line {line + len(lines):,}, after {before[-30:]!r}: byte "
            f"0x{error.object[error.start]:02X} does not fit ({error.encoding}). The file is "
            "damaged, is truncated or mixes encodings: mend it, or set data.encoding."
        ) from None
    except UnicodeError as error:  # utf-16 or utf-32, with no mark to give the byte order
        raise DataError(f"{file.path}: {error}. Add -le or -be to data.encoding.") from None


def encoding_of(file: File, data: bytes, notes: Notes) -> str:
    # chardet weighs the start of what it is given, so that is where the evidence must be:
    # the first byte beyond ASCII, or ISO-2022's first escape.
    first = re.search(rb"[\x80-\xff]|\x1b\$", data)
    sample = data[max(0, first.start() - 200) // 4 * 4 if first else 0 :][:32_000]
    found = chardet.detect(
        sample,
        encoding_era=~chardet.EncodingEra.MAINFRAME,
        # Source code can pass for the first two, and the others would garble a later curly quote.
        exclude_encodings=["hz", "utf-7", "latin1", "latin9", "latin10"],
        compat_names=False,
    )["encoding"]
    encoding = found if found in MARKED else file.encoding or found or "utf-8"

    # Control characters, bytes that do not fit, or the spaces of UTF-16 read back to front.
    text = sample[:4096].decode(encoding, "replace")
    if len(re.findall("[\0-\x08\x0e-\x1a\u2000\ufffd]", text)) > 1 + len(text) / 25:
        raise BinaryFile(
            f"{file.path} is binary, or text that was not recognised. Unpack it if it is an "
            "archive, save it as UTF-8, or set data.encoding."
        )
    if not file.encoding and found not in MARKED:
        refuse_damaged_utf8(data)
    if text != sample[:4096].decode("utf-8", "replace") and encoding != "utf-8-sig":
        notes.add(f"read {{n}} file{{s}} as {encoding}; data.encoding decides", file.path.name)
        notes.encodings.add(encoding)
    return encoding


def refuse_damaged_utf8(data: bytes) -> None:
    """chardet takes UTF-8 with a few damaged bytes for another encoding, and garbles it all."""
    marked, sound = (codecs.utf_8_decode(data, errors)[0] for errors in ("replace", "ignore"))
    damaged, accented = len(marked) - len(sound), len(sound) - len(sound.encode("ascii", "ignore"))
    if damaged <= accented:
        codecs.utf_8_decode(data)  # raises at the first damaged byte, if there is one
