"""The cache folder: entries that are whole or absent."""

import errno
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from .messages import DataError, say

CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def root() -> Path:
    try:
        chosen = os.environ.get("HEADLAB_CACHE")
        return Path(chosen or platformdirs.user_cache_dir("headlab")).expanduser()
    except RuntimeError as error:  # no home folder, as in some containers
        raise DataError(f"Cannot find the cache: {error} Set HEADLAB_CACHE to a folder.") from None


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def cache_entry(name: str, build: Callable[[Path], object]) -> Path:
    """The folder `name`. If it is missing or damaged, one process builds it and the others wait."""
    folder = root() / name
    if is_intact(folder):
        return folder
    lock = FileLock(f"{folder}.lock")
    try:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            say("waiting for another job that is preparing the same data")
            lock.acquire()
        if not is_intact(folder):
            rebuild(folder, build)
    except OSError as error:
        if lock.is_locked and error.errno not in CANNOT_WRITE:  # it is about the source
            raise
        raise DataError(
            f"Cannot write the cache in {root()}: {error.strerror}. "
            "Free some space, or set HEADLAB_CACHE to another folder."
        ) from None
    finally:
        lock.release()
    return folder


def rebuild(folder: Path, build: Callable[[Path], object]) -> None:
    """The checksum is written last, so nothing that a crash leaves half written is ever used."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        build(folder)
        (folder / "checksum").write_bytes(checksum(folder))
    except BaseException:
        shutil.rmtree(folder)
        raise


def is_intact(folder: Path) -> bool:
    try:
        return (folder / "checksum").read_bytes() == checksum(folder)
    except OSError:
        return False


def checksum(folder: Path) -> bytes:
    """Of all the entry's files. A CRC is about as fast as reading them."""
    crc = 0
    for file in sorted(set(folder.iterdir()) - {folder / "checksum"}):
        with file.open("rb") as handle:
            while block := handle.read(1 << 20):
                crc = zlib.crc32(block, crc)
    return crc.to_bytes(4)
