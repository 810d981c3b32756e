"""The cache folder: entries that are whole or absent, found by the content of their sources."""

import errno
import hashlib
import json
import os
import random
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from .messages import DataError, say

BLOCK = 1 << 22  # bytes under one checksum
SAMPLED_BLOCKS = 16  # of a file that was not touched, checked at each start


def root() -> Path:
    try:
        if chosen := os.environ.get("HEADLAB_CACHE"):
            return Path(chosen).expanduser()
        import platformdirs

        return platformdirs.user_cache_path("headlab")
    except RuntimeError as error:  # no home folder, as in some containers
        raise DataError(f"Cannot find the cache: {error} Set HEADLAB_CACHE to a folder.") from None


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def cache_entry(name: str, build: Callable[[Path], None]) -> Path:
    """The folder `name`. If it is missing or damaged, one process builds it and the others wait."""
    folder = root() / name
    if _intact(folder):
        return folder
    from filelock import FileLock, Timeout

    lock = FileLock(f"{folder}.lock")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)
    except Timeout:
        say("waiting for another job that is preparing the same data")
        lock.acquire()
    except OSError as error:
        raise DataError(
            f"Cannot write the cache: {error}. Set HEADLAB_CACHE to a folder."
        ) from None
    scratch = Path(f"{folder}.partial")
    try:
        if not _intact(folder):
            if (folder / "checksums.json").exists():
                say(f"{folder} is damaged, so it is built again")
            for stale in (folder, scratch):
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir()
            build(scratch)
            sums = {
                file.name: [file.stat().st_size, _checksums(file)]
                for file in list(scratch.iterdir())
            }
            (scratch / "checksums.json").write_text(json.dumps(sums))
            (scratch / "stamps").write_text(digest([_stamp(scratch / name) for name in sums]))
            for file in scratch.iterdir():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
            scratch.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise DataError(
            f"Cannot write the cache in {root()}: {error.strerror}. "
            "Free some space, or set HEADLAB_CACHE to a folder on another disk."
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
    return folder


def _intact(folder: Path) -> bool:
    """Files that were touched are checked in full. Of the rest, a new sample of blocks is."""
    try:
        sums = json.loads((folder / "checksums.json").read_text())
        stamps = digest([_stamp(folder / name) for name in sums])
        touched = (folder / "stamps").read_bytes() != stamps.encode()
        for name, (size, expected) in sums.items():
            count = len(expected) if touched else min(len(expected), SAMPLED_BLOCKS)
            blocks = sorted(random.SystemRandom().sample(range(len(expected)), count))
            same = _checksums(folder / name, blocks) == [expected[block] for block in blocks]
            if not same or (folder / name).stat().st_size != size:
                (folder / "stamps").unlink()  # or the next sample could miss the damage
                return False
    except (OSError, ValueError, TypeError, AttributeError):  # the list itself may be damaged
        return False
    if touched:
        with suppress(OSError):  # a read-only cache is checked in full each time
            (folder / "stamps").write_text(stamps)
    return True


def _checksums(file: Path, blocks: Sequence[int] | None = None) -> list[int]:
    sums = []
    with file.open("rb") as handle:
        for block in range(-(-file.stat().st_size // BLOCK)) if blocks is None else blocks:
            handle.seek(block * BLOCK)
            sums.append(zlib.crc32(handle.read(BLOCK)))
    return sums


def _stamp(file: Path) -> tuple[int, int, int, int]:
    stat = file.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def content_hash(files: Sequence[Path]) -> str:
    """A hash of the files' names and bytes. They are read again only if one was touched."""
    now = time.time()
    stamps = [_stamp(file) for file in files]

    def compute() -> str:
        hashes = []
        for file in files:
            with file.open("rb") as handle:
                hashes.append((file.name, hashlib.file_digest(handle, "sha256").hexdigest()))
        return digest(hashes)

    def remember(folder: Path) -> None:
        (folder / "hash").write_text(compute())

    # File clocks are coarse: a file written just now could change again and keep its stamp.
    if any(abs(now - changed / 1e9) < 2 for *_, changed in stamps):
        return compute()
    folder = cache_entry(f"stamps/{digest(list(map(str, files)), stamps)}", remember)
    return (folder / "hash").read_text()
