"""The cache folder: entries that are whole or absent, found by the content of their sources."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from .messages import DataError, say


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


def entry(name: str, build: Callable[[Path], None]) -> Path:
    """The folder `name`. If it is missing or damaged, one process builds it and the others wait."""
    folder = root() / name
    if _whole(folder):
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
        if not _whole(folder):
            for stale in (folder, scratch):
                shutil.rmtree(stale, ignore_errors=True)
            scratch.mkdir()
            build(scratch)
            sizes = {file.name: file.stat().st_size for file in scratch.iterdir()}
            (scratch / "sizes.json").write_text(json.dumps(sizes))
            for file in scratch.iterdir():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
    return folder


def _whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "sizes.json").read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def content_hash(files: Sequence[Path]) -> str:
    """A hash of the files' names and bytes. They are read again only if one was touched."""
    now = time.time()
    stats = [file.stat() for file in files]
    stamps = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]

    def compute() -> str:
        hashes = []
        for file in files:
            with file.open("rb") as handle:
                hashes.append((file.name, hashlib.file_digest(handle, "sha256").hexdigest()))
        return digest(hashes)

    def remember(folder: Path) -> None:
        (folder / "hash").write_text(compute())

    # File clocks are coarse: a file written just now could change again and keep its stamp.
    if any(abs(now - stat.st_ctime) < 2 for stat in stats):
        return compute()
    folder = entry(f"stamps/{digest(list(map(str, files)), stamps)}", remember)
    return (folder / "hash").read_text()
