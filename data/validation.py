"""Validation text that is not whole documents held out: a document's end, or a source's own."""

import numpy as np
from numpy.typing import NDArray

from .messages import DataError, Notes
from .spool import COPIES, Split, Spool


def with_tail(
    spool: Spool, kept: NDArray[np.bool_], held: NDArray[np.bool_], room: float, share: float
) -> tuple[Split, Split]:
    """Holds out the end of the largest document too: `room` bytes, or `share` of a lone one."""
    sizes = spool.ends - spool.starts
    index = np.argmax(sizes * kept)
    copies = spool.hashes == spool.hashes[index]
    if not copies.all():
        share = room / sizes[index]

    # The share is of the characters, so that the cut is never within one.
    document = spool.select(slice(index, index + 1))
    left, head = int((1 - share) * sum(len(chunk.decode()) for chunk in document.chunks())), 0
    for chunk in document.chunks():
        text = chunk.decode()[:left]
        left, head = left - len(text), head + len(text.encode())

    cuts = spool.starts + head * copies
    held[index] = True
    train = Split(spool.path, spool.starts[kept], np.where(copies, cuts, spool.ends)[kept])
    return train, Split(spool.path, cuts[held], spool.ends[held])


def without_copies(train: Spool, val: Spool, notes: Notes) -> tuple[Split, Split]:
    copies = np.isin(train.hashes, val.hashes)
    if copies.all():
        raise DataError(
            "Every training document is also in the validation text. "
            "Give other validation text, or none."
        )
    notes.add(COPIES, count=int(copies.sum()))
    return train.select(~copies), val.select()
