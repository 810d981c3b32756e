"""Bytes to text, a block at a time. chardet names the encoding of whatever is not plain UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise

from .archives import File
from .messages import DataError, Notes

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark overrules data.encoding


class BinaryFile(DataError):
    """An error for a file that was named. In a folder it may be passed over."""


def decode(file: File, chosen: str | None, notes: Notes) -> Iterator[str]:
    """The text in pieces, none of them empty. Every kind of line end becomes a line feed."""
    encoding, line = "", 1
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for block, ahead in pairwise(chain(file.blocks(), [b""])):
        # ASCII says nothing of the encoding, so the first block with anything else settles it.
        if not encoding or (encoding == "ascii" and not block.isascii()):
            encoding = _encoding(file, block, ahead, chosen, notes)
            characters = codecs.getincrementaldecoder(encoding)()
        try:
            text = newlines.decode(characters.decode(block, not ahead), not ahead)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            where = f"{file.path}, line {line:,}"
            if re.search("end of data|truncated|incomplete", error.reason):
                raise DataError(f"{where}: the file is truncated within a character.") from None
            raise DataError(
                f"{where}: byte 0x{error.object[error.start]:02X} is not {encoding}. The file "
                "mixes encodings, is damaged or has another: mend it, or set data.encoding."
            ) from None
        except UnicodeError as error:  # utf-16 or utf-32, with no mark to give the byte order
            raise DataError(f"{file.path}: {error}. Add -le or -be to data.encoding.") from None
        line += text.count("\n")
        if text:
            yield text


def _encoding(file: File, block: bytes, ahead: bytes, chosen: str | None, notes: Notes) -> str:
    found = _detect(block, ahead)
    text = found or b"\0" not in block  # the setting does not make text of an image
    if chosen and found not in _MARKED and (text or "a".encode(chosen) != b"a"):
        if found == "utf-8" != codecs.lookup(chosen).name:
            notes.add(f"looks like UTF-8, but is read as data.encoding={chosen}", file.path.name)
        return chosen
    if not found:
        raise BinaryFile(
            f"{file.path} is binary, or text that was not recognised. Unpack it if it is an "
            "archive, or save it as UTF-8 text, JSON, CSV or Parquet."
        )
    if not found.startswith(("ascii", "utf-8")):
        guess = "" if found in _MARKED else ", a guess; data.encoding decides"
        notes.add(f"read as {found.replace('cp125', 'Windows-125')}{guess}", file.path.name)
    return found


def _detect(block: bytes, ahead: bytes) -> str | None:
    """None if it is binary."""
    data, head = block + ahead, block[:8192]
    # What starts as UTF-8 is UTF-8. chardet takes "BMW…" for a bitmap and a coloured log for
    # binary, and garbles a whole file over one bad byte. UTF-16, ISO-2022 and PDF go to it anyway.
    few_nuls = head.count(0) <= 1 + len(head) * (0.01 if block.isascii() else 0.04)
    if few_nuls and b"\x1b$" not in block and not block.startswith(b"%PDF-"):
        if block.isascii():
            return "ascii"
        start = len(block) - len(block.lstrip(bytes(range(128))))
        with suppress(UnicodeError):
            if codecs.utf_8_decode(data[start : start + 40].splitlines(keepends=True)[0])[0]:
                return "utf-8-sig" if block.startswith(codecs.BOM_UTF8) else "utf-8"
        data = data[max(0, start - 200) :]  # chardet weighs only 16 KB, and ASCII tells it nothing
    import chardet

    found = chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        exclude_encodings=("latin1", "latin9", "latin10"),  # they would garble a later curly quote
        max_bytes=len(data),
        compat_names=False,
    )["encoding"]
    # chardet finds UTF-16 in some images and arrays, and gives Indian scripts the wrong byte
    # order, in which a space is U+2000.
    if found and found.endswith(("-le", "-be")):
        return None if re.search("[\0-\x08\u2000]", head.decode(found, "ignore")) else found
    return found
