"""Tokens to batches. A window is `context + 1` tokens: the inputs, and the targets one later."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Tokenizer

IGNORE = -1  # a target that does not count towards the loss
Batch = tuple[NDArray[np.int64], NDArray[np.int64]]  # inputs and targets, each (rows, length)


class Task(Protocol):
    """All that the training loop asks of its data. A corpus is one task: predict the next token."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def tokens_per_byte(self) -> float: ...

    @property
    def summary(self) -> dict[str, Any]:
        """Its part of summary.json."""

    def train_batch(self, seed: int, step: int, size: int, context: int) -> Batch:
        """A step's batch. It keeps no state, so any device can start at any step.

        It has `size` rows of `context` tokens, or more rows that are shorter.
        """

    def val_rows(self, context: int) -> int:
        """How many rows there are to validate on."""

    def val_batch(self, context: int, rows: Sequence[int]) -> Batch:
        """In a row past the last one, no target counts."""


def train_batch(tokens: NDArray[Any], seed: int, step: int, size: int, context: int) -> Batch:
    """Each pass over the tokens visits its windows once, in an order of its own."""
    # One window fewer than would fit, so that each pass can move the windows' edges.
    windows = max(1, len(tokens) // context - 1)
    offsets = len(tokens) - windows * context
    starts = []
    for row in range(step * size, (step + 1) * size):
        epoch, index = divmod(row, windows)
        # Seven random numbers for this pass.
        offset, *keys = struct.unpack("<7Q8x", hashlib.blake2b(f"{seed} {epoch}".encode()).digest())
        starts.append(offset % offsets + _permute(index, windows, keys) * context)
    return eval_windows(tokens, context, starts)


def eval_windows(tokens: NDArray[Any], context: int, starts: Sequence[int]) -> Batch:
    """The windows that begin at these offsets. Past the end, inputs are 0 and no target counts."""
    windows = np.full((len(starts), context + 1), IGNORE, np.int64)
    for row, start in zip(windows, starts, strict=True):
        window = tokens[start : start + context + 1]
        row[: len(window)] = window
    return windows[:, :-1].clip(min=0), windows[:, 1:]


def _permute(index: int, size: int, keys: list[int]) -> int:
    """A shuffle of range(size), chosen by six keys, that needs no table however large it is."""
    bits = size.bit_length()
    while True:  # each round shuffles range(2**bits); go on until back in range(size)
        for factor, term in zip(keys[:3], keys[3:], strict=True):
            index = (index * (factor | 1) + term) % 2**bits
            index ^= index >> (bits + 1) // 2
        if index < size:
            return index
