"""A split's text becomes a file of tokens, on every core and in bounded memory."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .messages import Notes, progress
from .spool import SEPARATOR, Split
from .tokenizer import Ids, Tokenizer

Piece = tuple[int, int, Ids]  # bytes of text, separators between documents, and all their ids
THREADS = min(32, os.cpu_count() or 1)


def dtype_of(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def store(path: Path, pieces: Iterator[Piece], total: int, dtype: str) -> tuple[str, int, int]:
    """Writes the tokens of `total` bytes. Gives their hash, and the bytes and documents in them."""
    digest, text_bytes, documents = hashlib.sha256(), 0, 1
    with path.open("wb") as file, progress("tokenizing", total) as bar:
        for size, separators, ids in pieces:
            data = ids.astype(dtype).data
            file.write(data)
            digest.update(data)
            bar.update(size)
            text_bytes += size
            documents += separators
    return digest.hexdigest(), text_bytes, documents


def encode(split: Split, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Each chunk, in order. The encoders release the GIL, so threads are enough."""
    eot = np.array([tokenizer.eot_id], np.uint32)

    def encode_chunk(chunk: bytes, continued: bool) -> Piece:
        first, *others = chunk.split(SEPARATOR)
        parts = [tokenizer.encode_chunk(first, continued)]
        for document in others:
            parts += eot, tokenizer.encode_chunk(document, False)
        return len(chunk) - len(others), len(others), np.concatenate(parts)

    tokenizer.encode_chunk(b"", False)  # builds its tables once, not in every thread
    pending: deque[Future[Piece]] = deque()
    continued = False
    with ThreadPoolExecutor(THREADS) as pool:
        for chunk in split.chunks():
            pending.append(pool.submit(encode_chunk, chunk, continued))
            continued = not chunk.endswith(SEPARATOR)
            if len(pending) > 3 * THREADS:  # bounds the memory
                yield pending.popleft().result()
        yield from map(Future.result, pending)


def first_tokens(
    pieces: Iterator[Piece], limit: int, cut_short: bool, tokenizer: Tokenizer, notes: Notes
) -> Iterator[Piece]:
    """For data.max_tokens. `cut_short` says that the reading has already stopped early."""
    kept = 0
    for size, separators, ids in pieces:
        if kept + len(ids) > limit:
            ids = ids[: limit - kept]
            size = len(tokenizer.decode_bytes(ids))
            separators = min(separators, ids.tolist().count(tokenizer.eot_id))
        yield size, separators, ids
        if (kept := kept + len(ids)) == limit:
            break
    if cut_short or kept == limit:
        notes.add(f"kept the first {kept:,} training tokens; data.max_tokens decides")
