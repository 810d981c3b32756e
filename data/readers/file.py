"""A file on disk or in a zip, and its bytes, whatever they are compressed with."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..cache import cache_entry, digest
from ..messages import DataError

BLOCK = 1 << 20
UNPACKED_LIMIT = 2 * 10**9  # bytes; more is allowed up to RATIO_LIMIT times the packed size
RATIO_LIMIT = 200  # prose shrinks about 4 times, and logs about 20

PACKED = r"\.(gz|gzip|bz2|xz|zstd?|lz4|lzma|br|7z|rar|tar|tgz)$"
FORMATS = re.compile(
    r"(?is).+\.(?:(?P<json>json)|(?P<jsonl>jsonl|ndjson)|(?P<csv>csv)|(?P<tsv>tsv|tab)"
    r"|(?P<parquet>parquet|pq)|(?P<arrow>arrow|feather)|(?P<zip>zip))"
)
# By content, since browsers unpack a download and keep its name. The names are fsspec's.
COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))"
    rb"|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5/\xfd|P\*M\x18)"
)


def format_of(path: Path) -> str:
    found = FORMATS.fullmatch(re.sub(PACKED, "", path.name.lower()))
    return str(found.lastgroup) if found else "text"


class File(NamedTuple):
    path: Path  # of a zip's member: as if the zip were a folder
    size: int  # as stored
    open: Callable[[], IO[bytes]]
    encoding: str | None  # None: detected

    @classmethod
    def at(cls, path: Path, encoding: str | None) -> "File":
        return cls(path, path.stat().st_size, lambda: path.open("rb"), encoding)

    def blocks(self) -> Iterator[bytes]:
        try:
            with self.open() as source:
                head, size = source.read(64), 0
                if head.startswith(b"version https://git-lfs.github.com/spec/"):
                    raise DataError(f"{self.path} is a Git LFS pointer. Run `git lfs pull`.")
                source.seek(0)
                if packed := COMPRESSION.match(head):
                    from fsspec.compression import compr  # type: ignore[import-untyped]

                    source = compr[packed.lastgroup](source, mode="rb")
                while block := source.read(BLOCK):
                    self.check_size(size := size + len(block))
                    yield block
        except (DataError, PermissionError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise DataError(f"{self.path} is truncated, damaged or locked: {error}.") from None

    def check_size(self, unpacked: int) -> None:
        if unpacked > max(UNPACKED_LIMIT, RATIO_LIMIT * self.size):
            raise DataError(
                f"{self.path} unpacks to over the limit: {UNPACKED_LIMIT:,} bytes and "
                f"{RATIO_LIMIT} times its size. If it is really text, unpack it first."
            )


def content_hash(files: list[Path]) -> str:
    """A hash of the files' bytes. They are read again only if one was touched."""

    def compute() -> str:
        hashes = []
        for file in files:
            with file.open("rb") as handle:
                hashes.append(hashlib.file_digest(handle, "sha256").hexdigest())
        return digest(hashes)

    stamps = [(s.st_ino, s.st_size, s.st_mtime, s.st_ctime) for s in map(os.stat, files)]
    # File clocks are coarse: a file written just now could change again and keep its stamp.
    if any(abs(time.time() - changed) < 2 for *_, changed in stamps):
        return compute()
    key = digest(list(map(str, files)), stamps)
    folder = cache_entry(f"stamps/{key}", lambda to: (to / "hash").write_text(compute()))
    return (folder / "hash").read_text()
