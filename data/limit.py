"""Keeps the training tokens within `data.max_tokens`."""

from collections.abc import Iterator

from .messages import Notes
from .store import Piece
from .tokenizer import Tokenizer


def first_tokens(
    pieces: Iterator[Piece], limit: int, cut_short: bool, tokenizer: Tokenizer, notes: Notes
) -> Iterator[Piece]:
    """`cut_short` says that the reading has already stopped before the source's end."""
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
