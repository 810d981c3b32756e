"""A split's text becomes a file of tokens, on every core and in bounded memory."""

import hashlib
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .messages import progress
from .spool import SEPARATOR, Split
from .tokenizer import Ids, Tokenizer

Piece = tuple[int, int, Ids]  # bytes of text, separators between documents, and all their ids
THREADS = min(32, os.cpu_count() or 1)


@dataclass
class Stored:
    tokens: int = 0
    bytes: int = 0
    documents: int = 1
    hash: str = ""


def dtype_of(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"


def store(
    path: Path, pieces: Iterator[Piece], total: int, tokenizer: Tokenizer, limit: int | None = None
) -> Stored:
    """Writes at most `limit` tokens. The pieces come from `total` bytes."""
    stored, digest = Stored(), hashlib.sha256()
    with path.open("wb") as file, progress("tokenizing", total) as bar:
        for size, separators, ids in pieces:
            bar.update(size)
            if limit and stored.tokens + len(ids) > limit:
                ids = ids[: limit - stored.tokens]
                size = len(tokenizer.decode_bytes(ids))
                separators = min(separators, ids.tolist().count(tokenizer.eot_id))
            stored.tokens += len(ids)
            stored.bytes += size
            stored.documents += separators
            data = ids.astype(dtype_of(tokenizer)).data
            file.write(data)
            digest.update(data)
            if stored.tokens == limit:
                break
    stored.hash = digest.hexdigest()
    return stored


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
