"""A file's bytes, whatever it is packed in. fsspec unpacks them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from .messages import DataError

BLOCK = 1 << 20
UNPACKED_LIMIT = 2 * 10**9  # bytes; more is allowed up to RATIO_LIMIT times the packed size
RATIO_LIMIT = 200  # prose shrinks about 4 times, and logs about 20
MEMBER_LIMIT = 1_000_000

_SIGNATURES = {  # by content, since browsers unpack a download and keep its name
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5/\xfd|P\*M\x18",
}


@dataclass(frozen=True)
class File:
    path: Path  # of a zip's member: as if the zip were a folder
    size: int  # as stored
    open: Callable[[], IO[bytes]]

    @classmethod
    def at(cls, path: Path) -> "File":
        return cls(path, path.stat().st_size, lambda: path.open("rb"))

    def blocks(self) -> Iterator[bytes]:
        try:
            with self.open() as source:
                head, size = source.read(64), 0
                source.seek(0)
                for name in (name for name, start in _SIGNATURES.items() if re.match(start, head)):
                    from fsspec.compression import compr  # type: ignore[import-untyped]

                    source = compr[name](source, mode="rb")
                while block := source.read(BLOCK):
                    if not size and block.startswith(b"version https://git-lfs.github.com/spec/"):
                        raise DataError(f"{self.path} is a Git LFS pointer. Run `git lfs pull`.")
                    self.check_size(size := size + len(block))
                    yield block
        except (DataError, PermissionError):
            raise
        except Exception as error:  # each codec has errors of its own
            raise DataError(f"{self.path} is truncated, damaged or locked: {error}.") from None

    @contextmanager
    def members(self) -> Iterator[list["File"]]:
        """The files of a zip that are not hidden, in name order."""
        from fsspec.implementations.zip import ZipFileSystem  # type: ignore[import-untyped]

        with self.open() as source:
            try:
                archive = ZipFileSystem(source)
                found = archive.find("", detail=True)
            except Exception as error:
                raise DataError(f"{self.path} is truncated or not a zip file: {error}.") from None
            if len(found) > MEMBER_LIMIT:
                raise DataError(f"{self.path} is over the limit of {MEMBER_LIMIT:,} files.")
            self.check_size(sum(info["size"] for info in found.values()))
            yield [
                File(Path(f"{self.path}/{name}"), info["size"], partial(archive.zip.open, name))
                for name, info in sorted(found.items(), key=lambda item: item[0].split("/"))
                if not re.search(r"(^|/)(\.[^./]|__MACOSX/)", name)
            ]

    def check_size(self, unpacked: int) -> None:
        if unpacked > max(UNPACKED_LIMIT, RATIO_LIMIT * self.size):
            raise DataError(
                f"{self.path} unpacks to over the limit: {UNPACKED_LIMIT:,} bytes and "
                f"{RATIO_LIMIT} times its size. If it is really text, unpack it first."
            )
