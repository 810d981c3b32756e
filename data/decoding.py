"""A file's bytes to text, however it was saved: gzip, byte-order marks, encodings, line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from .messages import DataError, Notes

BLOCK = 1 << 20

_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY_STARTS = (
    b"%PDF-",
    b"PK\x03\x04",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"\x7fELF",
    b"\x28\xb5/\xfd",
)
_CONTROLS = bytes([*range(8), *range(14, 26), *range(28, 32)])
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3}")
# What other encodings look like in Windows-1252.
_NOT_WESTERN = re.compile(
    r"""[À-ÿ]{4}  # another alphabet
    | [A-Za-zÀ-ÿ] [¡-¬¯-³¶¸¹¼-¿×÷ƒ†‡ˆ‰˜]+ [A-Za-zÀ-ÿ]  # a symbol within a word
    | [ðþýÐÞÝ] | ì[a-z] | ø[íá] | õ[^e]  # Turkish, Czech, Hungarian
    | [ÂÃ][\xa0-¿] | â€  # UTF-8
    """,
    re.VERBOSE,
)


class BinaryFile(DataError):
    """An error for a file that was named, and passed over in a folder."""


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"
        yield cast("IO[bytes]", gzip.GzipFile(fileobj=file)) if zipped else file


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Every kind of line end is read as a line feed."""
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding) as text:
        yield text


def find_encoding(path: Path, chosen: str | None, notes: Notes) -> str:
    """An encoding in which all of the file is valid."""
    with open_bytes(path) as file:
        head = file.read(8192)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    wide = chosen if "a".encode(chosen or "utf-8") != b"a" else None
    if not (marked or wide) and (wide := _unmarked_utf16(head)):
        notes.add(f"read as {wide}, a guess; data.encoding decides", path.name)
    if not (marked or wide) and _is_binary(head):
        raise BinaryFile(f"{path} is binary, not text. Save it as text, JSON, CSV or Parquet.")

    encoding = marked or wide or chosen or "utf-8"
    if not (fault := _first_fault(path, encoding)):
        if encoding == chosen and codecs.lookup(chosen).name != "utf-8" and _has_utf8(head):
            notes.add(f"looks like UTF-8, but is read as data.encoding={chosen}", path.name)
        return encoding
    line, error = fault
    if error.reason in ("unexpected end of data", "truncated data") and (
        encoding != "utf-8" or error.end - error.start > 1 or not _is_western(_accented(path))
    ):
        raise DataError(f"{path} is truncated: it ends within a character, on line {line:,}.")
    problem = f"{path}, line {line:,}: byte 0x{error.object[error.start]:02X} is not {encoding}"
    if marked:
        raise DataError(f"{problem}, which the file's byte-order mark names. Save it again.")
    if wide or chosen:
        raise DataError(f"{problem}. Set data.encoding to the file's encoding.")

    sample = _accented(path)
    if _is_western(sample) and not _first_fault(path, "cp1252"):
        notes.add("not UTF-8, so read as Windows-1252, a guess; data.encoding decides", path.name)
        return "cp1252"
    if _has_utf8(sample):
        raise DataError(
            f"{problem}, though other lines are: the file mixes encodings or is damaged. "
            "Mend that line, or set data.encoding."
        )
    from charset_normalizer import from_bytes

    best = from_bytes(sample).best()
    hint = f" It may be data.encoding={best.encoding}." if best else ""
    raise DataError(f"{problem}. Set data.encoding to the file's encoding.{hint}")


def _is_binary(head: bytes) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    return head.startswith(_BINARY_STARTS) or controls > max(1, len(head) / 25)


def _unmarked_utf16(head: bytes) -> str | None:
    """Read the right way round, UTF-16 has spaces or line ends, and no control characters."""
    for encoding in ("utf-16-le", "utf-16-be") if b"\0" in head else ():
        text = head.decode(encoding, "replace")[:-1]  # the head may end within a character
        spaced = len(re.findall("[ \n]", text)) > len(text) / 200 or text.isascii()
        if text and spaced and not re.search("[\0-\x08\x0e-\x1f\ufffd]", text):
            return encoding
    return None


def _first_fault(path: Path, encoding: str) -> tuple[int, UnicodeDecodeError] | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(path) as file:
        try:
            while block := file.read(BLOCK):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n"), error
        except UnicodeError as error:  # utf-16 or utf-32, with no mark to give the byte order
            raise DataError(f"{path}: {error}. Add -le or -be to data.encoding.") from None
    return None


def _accented(path: Path) -> bytes:
    """The first lines that are not ASCII: all the evidence that there is of the encoding."""
    sample = bytearray()
    with open_bytes(path) as file:
        while len(sample) < 1 << 16 and (line := file.readline(1 << 14)):
            if not line.isascii():
                sample += line
    return bytes(sample)


def _has_utf8(sample: bytes) -> bool:
    """Whether more of it is UTF-8 than chance would give."""
    high = sum(byte > 127 for byte in sample)
    return len(b"".join(_UTF8_CHARACTER.findall(sample))) > high * 0.6


def _is_western(sample: bytes) -> bool:
    """Whether Windows-1252 is a safe guess."""
    from charset_normalizer import from_bytes

    text = sample.decode("cp1252", "replace")
    high = sum(byte > 127 for byte in sample)
    if len(_NOT_WESTERN.findall(text)) > high / 50 or _has_utf8(sample):
        return False
    # The detector ranks French as Central European, so it only gets a veto, given enough text.
    return high < 100 or bool(from_bytes(sample, cp_isolation=["cp1252"], threshold=0.3))
