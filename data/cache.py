"""The cache folder: entries that are whole or absent, found by the content of their sources."""

import errno
import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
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
    lock, scratch = FileLock(f"{folder}.lock"), Path(f"{folder}.partial")
    try:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            say("waiting for another job that is preparing the same data")
            lock.acquire()
        if not is_intact(folder):
            if (folder / "checksum").exists():
                say(f"{folder} is damaged, so it is built again")
            for stale in folder, scratch:
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir()
            build(scratch)
            # No fsync is needed: what a crash leaves half written fails its checksum.
            (scratch / "checksum").write_bytes(checksum(scratch))
            scratch.rename(folder)
    except OSError as error:
        if lock.is_locked and error.errno not in CANNOT_WRITE:
            raise
        raise DataError(
            f"Cannot write the cache in {root()}: {error.strerror}. "
            "Free some space, or set HEADLAB_CACHE to another folder."
        ) from None
    finally:
        if lock.is_locked:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
    return folder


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


def content_hash(files: Sequence[Path]) -> str:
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
