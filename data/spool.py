"""Documents of any source, written once to a scratch file and divided into two splits."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .messages import DataError, Notes, progress
from .sources import VAL_BYTES, Document
from .tokenizer import CHUNK, chunks

SEPARATOR = b"\xff"  # between documents; UTF-8 never uses this byte
COPIES = "left {n} duplicate{s} of validation documents out of training"


class Split(NamedTuple):
    """Byte ranges of a spool, with a separator implied between them."""

    path: Path
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @property
    def size(self) -> int:
        return int((self.ends + 1 - self.starts).sum()) - 1

    def chunks(self) -> Iterator[bytes]:
        return chunks(self.blocks())

    def sample(self, size: int, piece: int = 4096) -> Iterator[str]:
        """About `size` bytes, in short pieces spread evenly over the split."""
        stride, at = max(piece, self.size * piece // size), 0
        for chunk in self.chunks():
            while at < len(chunk):
                for text in chunk[at : at + piece].split(SEPARATOR):
                    yield text.decode(errors="ignore")  # a piece may start within a character
                at += stride
            at -= len(chunk)

    def blocks(self) -> Iterator[bytes]:
        # Neighbouring documents are read as one range: the spool has the separator between them.
        gaps = self.starts[1:] != self.ends[:-1] + 1
        ranges = zip(self.starts[np.r_[True, gaps]], self.ends[np.r_[gaps, True]], strict=True)
        with self.path.open("rb") as file:
            for index, (start, end) in enumerate(ranges):
                if index:
                    yield SEPARATOR
                file.seek(start)
                for at in range(start, end, CHUNK):
                    yield file.read(min(CHUNK, end - at))


class Spool:
    """The documents' UTF-8 on disk. Only each one's place and hash stay in memory."""

    has_chats = False  # see ChatSpool

    def __init__(self, path: Path, documents: Iterable[Document], limit: int | None) -> None:
        """Reading stops once `limit` bytes are in."""
        self.path, self.cut_short = path, False
        ends, hashes, size = array("q"), bytearray(), 0
        with path.open("wb") as file, progress("reading") as bar:
            for document in documents:
                start, digest = size, hashlib.sha256()
                for data in map(str.encode, document):
                    if limit and size + len(data) > limit:
                        data = data[: max(0, limit - size)].decode(errors="ignore").encode()
                        self.cut_short = True
                    digest.update(data)
                    size += file.write(data)
                    bar.update(len(data))
                    if self.cut_short:
                        break
                # A cut document would not be known for a copy, so keep it only if it is the bulk.
                if size > start and not (self.cut_short and start > size - start):
                    ends.append(size)
                    hashes += digest.digest()[:8]
                    size += file.write(SEPARATOR)
                if self.cut_short:
                    break
        self.ends = np.array(ends)
        self.starts = np.r_[0, self.ends + 1][:-1]
        self.hashes = np.frombuffer(hashes, "<u8")

    def select(self, documents: NDArray[np.bool_] | slice = slice(None)) -> Split:
        return Split(self.path, self.starts[documents], self.ends[documents])

    def hold_out(self, fraction: float | None, notes: Notes) -> tuple[Split, Split]:
        """Training and validation splits. A document's hash decides, so copies go together."""
        sizes, share = self.ends - self.starts, fraction or 0.1
        distinct = np.unique(self.hashes, return_index=True)[1]  # in the order of their hashes
        wanted = sizes[distinct].sum() * share
        if fraction is None and len(distinct) > 1:
            wanted = min(wanted, VAL_BYTES)

        held, room = np.zeros(len(sizes), bool), wanted
        for index in distinct:
            if sizes[index] <= room:
                held[index] = True
                room -= sizes[index]
                if room < wanted / 100:
                    break
        kept = ~np.isin(self.hashes, self.hashes[held])
        notes.add(COPIES, count=int(np.sum(~kept & ~held)))
        if room <= wanted / 2:
            return self.select(kept), self.select(held)

        # Too few documents are small enough, so the end of the largest is held out too.
        largest = int(np.argmax(sizes * kept))
        copies = self.hashes == self.hashes[largest]
        if not copies.all():
            share = room / sizes[largest]
        cuts = self.starts + self.head_bytes(largest, 1 - share) * copies
        held[largest] = True
        train = Split(self.path, self.starts[kept], np.where(copies, cuts, self.ends)[kept])
        return train, Split(self.path, cuts[held], self.ends[held])

    def head_bytes(self, index: int, share: float) -> int:
        """The size of a document's first characters, so that no cut falls within one."""
        document = self.select(slice(index, index + 1))
        left, head = int(share * sum(len(chunk.decode()) for chunk in document.chunks())), 0
        for chunk in document.chunks():
            text = chunk.decode()[:left]
            left, head = left - len(text), head + len(text.encode())
        return head

    def without_copies(self, val: "Spool", notes: Notes) -> Split:
        """The training split, where the source has validation text of its own."""
        copies = np.isin(self.hashes, val.hashes)
        if copies.all():
            raise DataError(
                "Every training document is also in the validation text. "
                "Give other validation text, or none."
            )
        notes.add(COPIES, count=int(copies.sum()))
        return self.select(~copies)
