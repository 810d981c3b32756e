"""Bytes to text, a block at a time. chardet names the encoding of whatever is not plain UTF-8."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, pairwise

from .archives import File
from .messages import DataError, Notes

# Given all that it knows, chardet takes a short Western text for DOS Arabic or the like.
_CANDIDATES = (
    *("ascii", "utf-8", "utf-8-sig", "mac-roman", "cp850", "cp866", "cp874", "koi8-r", "koi8-u"),
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{page}" for page in range(1250, 1259)),
    *(f"iso8859-{part}" for part in (1, 2, 5, 7)),
    *("gb18030", "big5", "cp932", "euc-jp", "iso2022_jp_2", "cp949", "iso2022-kr"),
)
_SUPERSETS = {"ascii": "utf-8", "iso8859-1": "cp1252"}  # for the part that it has not seen
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark overrules data.encoding


class BinaryFile(DataError):
    """An error for a file that was named. In a folder it may be passed over."""


def decode(file: File, chosen: str | None, notes: Notes) -> Iterator[str]:
    """The text in pieces, none of them empty. Every kind of line end becomes a line feed."""
    encoding, line, settled = "utf-8", 1, False
    decoder = io.IncrementalNewlineDecoder(None, translate=True)
    characters = codecs.getincrementaldecoder(encoding)()
    for index, (block, ahead) in enumerate(pairwise(chain(file.blocks(), [b""]))):
        # ASCII says nothing of the encoding, so the first block with anything else settles it.
        # UTF-16, ISO-2022 and PDF can pass for UTF-8.
        odd = not index and (b"\0" in block[:8192] or b"\x1b$" in block or block[:5] == b"%PDF-")
        if not settled and (chosen or odd or not block.isascii()):
            encoding = _encoding(file, block + ahead, odd, chosen, notes)
            settled = bool(chosen) or encoding != "utf-8" or not block.isascii()
            characters = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(characters.decode(block, not ahead), not ahead)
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


def _encoding(file: File, data: bytes, odd: bool, chosen: str | None, notes: Notes) -> str:
    # UTF-8 needs no guess, and chardet would take a text that starts with "BMW" for a bitmap.
    # A few bad bytes among good characters are damage, which strict decoding then reports.
    text = data.decode(errors="ignore")
    utf8 = len(data) - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore"))
    if utf8 and not odd:
        found: str | None = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
    else:
        import chardet

        # It weighs only the first few KB, so they must hold what is not ASCII.
        start = 0 if odd else max(0, len(data) - len(data.lstrip(bytes(range(128)))) - 1000)
        found = chardet.detect(
            data[start:], max_bytes=len(data), include_encodings=_CANDIDATES, compat_names=False
        )["encoding"]
        found = _SUPERSETS.get(found or "", found)
        if found and odd:  # it takes the zeros of some icons and archives for those of UTF-16
            head = data[:8192].decode(found, "ignore")
            allowed = 0 if found.endswith(("-le", "-be")) else len(head) / 20
            found = found if len(re.findall("[\0-\x08]", head)) <= allowed else None
    if chosen and found not in _MARKED and (found or not odd or "a".encode(chosen) != b"a"):
        if found == "utf-8" != codecs.lookup(chosen).name and not data.isascii():
            notes.add(f"looks like UTF-8, but is read as data.encoding={chosen}", file.path.name)
        return chosen
    if not found:
        raise BinaryFile(
            f"{file.path} is binary, not text. "
            "Unpack it if it is an archive, or save it as text, JSON, CSV or Parquet."
        )
    if not found.startswith("utf-8"):
        guess = "" if found in _MARKED else ", a guess; data.encoding decides"
        notes.add(f"read as {found.replace('cp125', 'Windows-125')}{guess}", file.path.name)
    return found
