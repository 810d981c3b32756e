"""How fast text becomes tokens, and in how much memory, beside tiktoken's own batch rate.

python -m benchmarks.prepare 100 1000
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from headlab.data import DataConfig, TokenizerConfig, prepare, train_batch

T = TypeVar("T")

FILE_BYTES = 50_000
BASELINE_BYTES = 20_000_000  # tiktoken's lists of ids take too much memory to time it on more


def documents(size: int) -> Iterator[bytes]:
    """Made-up prose with Zipf's word frequencies, and no line break. No passage repeats."""
    rng = np.random.default_rng(0)
    syllables = [c + v for c in ["", *"bcdfghlmnprstvw", "th", "st"] for v in "aeioué"]
    words = ["".join(rng.choice(syllables, rng.integers(1, 5))) for _ in range(30_000)]
    words = [
        word + rng.choice([" ", ", ", ". "], p=[0.88, 0.07, 0.05])
        for word in sorted(words, key=len)
    ]
    weights = 1 / np.arange(10, len(words) + 10)
    pool = rng.choice(np.array(words, object), 1_000_000, p=weights / weights.sum())
    for _ in range(size // FILE_BYTES):  # a word and its space take 2 bytes or more
        piece = "".join(pool[rng.integers(len(pool), size=FILE_BYTES // 2)].tolist()).encode()
        yield piece[:FILE_BYTES].decode(errors="ignore").encode()


def write(path: Path, size: int, layout: str) -> None:
    if layout == "one line":
        with path.open("wb") as file:
            file.writelines(documents(size))
    else:
        path.mkdir()
        for index, document in enumerate(documents(size)):
            (path / f"{index:06}.txt").write_bytes(document)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def memory(field: str) -> float:
    """In MB. Only Linux tells private memory apart; elsewhere this is always the peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1e3


def first_run(path: Path, kind: str) -> tuple[float, float, float]:
    wall, cpu = timed(lambda: prepare(DataConfig(path=str(path)), TokenizerConfig(kind)))
    return wall, cpu, memory("VmHWM")


def cached_run(path: Path, kind: str) -> tuple[float, float]:
    start = time.perf_counter()
    corpus = prepare(DataConfig(path=str(path)), TokenizerConfig(kind))
    seconds = time.perf_counter() - start
    for step in range(1000):
        train_batch(corpus.train, 0, step, 32, 128)
    return seconds, memory("RssAnon")


def baseline(path: Path, kind: str, size: int) -> tuple[float, float]:
    """Seconds a byte for `encode_ordinary_batch` with the same vocabulary, on text in memory."""
    tokenizer: Any = prepare(DataConfig(path=str(path)), TokenizerConfig(kind)).tokenizer
    encoding = tokenizer._encoding
    size = min(size, BASELINE_BYTES)
    texts = [document.decode() for document in documents(size)]
    wall, cpu = timed(lambda: encoding.encode_ordinary_batch(texts, num_threads=os.cpu_count()))
    return wall / size, cpu / size


def alone(function: Callable[..., T], *args: object) -> T:
    """Run in a new process, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+", help="in MB; needs 3 times that on disk")
    parser.add_argument("--tokenizer", choices=["bpe", "gpt2"], default="bpe")
    args = parser.parse_args()
    print(
        "| MB | Layout | Seconds | MB/s | tiktoken MB/s | Share | Share by CPU time "
        "| Peak MB | Cached: seconds | Cached: private MB |\n" + "|---" * 10 + "|"
    )
    for megabytes in args.sizes:
        for layout in ("files", "one line"):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["HEADLAB_CACHE"] = f"{folder}/cache"
                path, size = Path(folder, "text"), megabytes * 10**6
                write(path, size, layout)
                time.sleep(2)  # the cache does not trust the stamps of files newer than this
                wall, cpu, peak = alone(first_run, path, args.tokenizer)
                start_up, private = alone(cached_run, path, args.tokenizer)
                best_wall, best_cpu = alone(baseline, path, args.tokenizer, size)
            print(
                f"| {megabytes:,} | {layout} | {wall:.1f} | {megabytes / wall:.1f} "
                f"| {1e-6 / best_wall:.1f} | {best_wall * size / wall:.0%} "
                f"| {best_cpu * size / cpu:.0%} | {peak:.0f} | {start_up:.3f} | {private:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
