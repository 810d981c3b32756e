"""Tokens to batches. A window is `context + 1` tokens: the inputs, and the targets one later."""

import hashlib
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .messages import DataError


def train_batch(
    tokens: NDArray[Any],
    seed: int,
    step: int,
    batch_size: int,
    context: int,
    rows: slice = slice(None),
) -> NDArray[np.int64]:
    """These rows of batch `step`. Each pass visits its windows once, in an order of its own."""
    if len(tokens) <= context:
        raise DataError(f"A context of {context} needs {context + 1} tokens, not {len(tokens)}.")
    # One window fewer than would fit, so that each pass can move the windows' edges.
    windows = max(1, len(tokens) // context - 1)
    offsets = len(tokens) - windows * context
    starts = []
    for row in range(batch_size)[rows]:
        epoch, index = divmod(step * batch_size + row, windows)
        offset, keys = _keys(seed, epoch)
        starts.append(offset % offsets + _permute(index, windows, keys) * context)
    positions = np.array(starts, np.int64)[:, None] + np.arange(context + 1)
    return np.asarray(tokens).take(positions).astype(np.int64)


def eval_windows(
    tokens: NDArray[Any], context: int, starts: Sequence[int] | NDArray[Any]
) -> NDArray[np.int64]:
    """The windows that begin at these offsets, padded with -1 past the end."""
    batch = np.full((len(starts), context + 1), -1, np.int64)
    for row, start in zip(batch, map(int, starts), strict=True):
        window = tokens[start : start + context + 1]
        row[: len(window)] = window
    return batch


@lru_cache(maxsize=16)
def _keys(seed: int, epoch: int) -> tuple[int, tuple[tuple[int, int], ...]]:
    offset, *keys = struct.unpack("<7Q8x", hashlib.blake2b(f"{seed} {epoch}".encode()).digest())
    return offset, tuple((a | 1, b) for a, b in zip(keys[:3], keys[3:], strict=True))


def _permute(index: int, size: int, keys: tuple[tuple[int, int], ...]) -> int:
    """A keyed permutation of range(size) that needs no table, whatever the corpus's size."""
    bits = size.bit_length()
    mask, shift = (1 << bits) - 1, (bits + 1) // 2
    while True:  # each round permutes range(2**bits); walk on until back in range(size)
        for odd, add in keys:
            index = (index * odd + add) & mask
            index ^= index >> shift
        if index < size:
            return index
