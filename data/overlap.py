"""How much of the validation text is also in the training text.

A sample of the validation text is held in memory, and the training text streams past it once.
White space is ignored, so that a copy is found however it was indented, wrapped or ended.
"""

import re
from typing import Any

import numpy as np

from .spool import SEPARATOR, Split

SAMPLE_BYTES = 500_000
PASSAGE = 96  # bytes: some twenty words, which writers seldom share by chance
STRIDE = 16  # bytes between the passages of the training text that are looked up
WEIGHTS = np.random.PCG64(0).random_raw(PASSAGE // 8) | 1
SHORT_DOCUMENT = 512  # characters
# Lines of code and rows of tables recur by chance. Five words in a row, or Chinese, seldom do.
PROSE = re.compile(r"(?:[^\W\d]\S{0,20} ){4}\w|[^\0-\x7f]{12}")


def find_overlap(train: Split, val: Split) -> tuple[float, str]:
    """The share, and an example. Boilerplate that the validation text repeats counts once.

    Passages find stretches that were copied, and whole lines find records in another order.
    Each misses what the other finds, so the larger share is the answer.
    """
    pieces = list(val.sample(SAMPLE_BYTES))
    sample = "\n".join(pieces).encode()
    val_lines = squeeze(sample)
    text = b"".join(val_lines)
    telling = {
        squeeze(line.encode())[0]
        for piece in pieces
        for line in piece.split("\n")
        if len(line) >= 16 and (len(piece) < SHORT_DOCUMENT or PROSE.search(line))
    }
    # The first place of each passage. A copy may be shifted by any number of bytes.
    known, places = np.unique(hashes(text.ljust(PASSAGE), 1), return_index=True)

    copied, copied_lines = set[int](), set[bytes]()
    for lines in map(squeeze, train.blocks()):
        copied_lines |= telling.intersection(lines)
        probes = np.sort(hashes(b"".join(lines), STRIDE))  # in order, they are found faster
        nearest = known.searchsorted(probes) % len(known)
        copied.update(places[nearest[known[nearest] == probes]].tolist())

    # A stretch that was copied has a hit every STRIDE bytes. A lone hit is the edge of boilerplate.
    hits = {at // STRIDE for at in copied if copied & {at - STRIDE, at + STRIDE}}
    share = len(hits) / len(np.unique(places // STRIDE))
    if (line_bytes := sum(map(len, copied_lines))) >= PASSAGE:
        share = max(share, line_bytes / sum(map(len, set(val_lines))))
    example = text[min(copied) :] if copied else min(copied_lines, default=b"")
    as_written = re.search(rb"\s*".join(rb"\x%02x" % byte for byte in example[:PASSAGE]), sample)
    return share, as_written[0].decode(errors="ignore") if as_written else ""


def hashes(text: bytes, step: int) -> Any:
    """Of the passage at every `step` bytes: its 8-byte words, weighted and summed."""
    count = max(0, (len(text) - PASSAGE) // step + 1)
    return np.ndarray((count, len(WEIGHTS)), np.uint64, text, 0, (step, 8)) @ WEIGHTS


def squeeze(text: bytes) -> list[bytes]:
    """The lines, without white space."""
    return text.translate(bytes.maketrans(SEPARATOR, b"\n"), b" \t").split(b"\n")
