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

    # The training text is hashed at every eighth byte only, so the sample must be at every byte.
    hashes = np.zeros(max(0, len(text) - PASSAGE + 1), np.uint64)
    for offset in range(8):
        hashes[offset::8] = passage_hashes(text[offset:])
    passages, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    possible = np.zeros(2**24, bool)  # by a hash's top bits; it spares most of them the search
    possible[passages >> 40] = True

    seen, seen_lines = np.zeros(len(passages), bool), set()
    for lines in map(squeeze, train.blocks()):
        seen_lines |= telling.intersection(lines)
        probes = passage_hashes(b"".join(lines))
        probes = np.sort(probes[possible[probes >> 40]])
        places = passages[:-1].searchsorted(probes)
        seen[places[passages[places] == probes]] = True

    hits = np.flatnonzero(seen[which])  # a copied stretch has one in any eight neighbouring bytes
    share = np.isin(first, hits[:, None] - np.arange(8)).sum() / max(1, len(first))
    if (line_bytes := sum(map(len, seen_lines))) >= PASSAGE:
        share = max(share, line_bytes / sum(map(len, set(val_lines))))
    example = text[hits[0] :] if len(hits) else min(seen_lines, default=b"")
    as_written = re.search(rb"\s*".join(rb"\x%02x" % byte for byte in example[:PASSAGE]), sample)
    return float(share), as_written[0].decode(errors="ignore") if as_written else ""


def squeeze(text: bytes) -> list[bytes]:
    """The lines, without white space."""
    return text.translate(bytes.maketrans(SEPARATOR, b"\n"), b" \t").split(b"\n")


def passage_hashes(text: bytes) -> Any:
    """A hash of the PASSAGE bytes from every eighth byte on."""
    hashes = np.frombuffer(text, np.uint64, len(text) // 8)
    for span in 1, 2, 4, 4:  # each round takes in this many more groups of eight bytes
        hashes = (hashes ^ hashes >> 29) * 0x9E3779B97F4A7C15
        hashes = hashes[:-span] * 3 + hashes[span:]
    return hashes
