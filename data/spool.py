"""Documents of any source, written once to a scratch file and divided into two splits."""

import hashlib
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .conversations import Conversation
from .messages import Notes, progress
from .tokenizer import CHUNK, Ids, Tokenizer, chunks

Document = Iterable[str]  # in pieces, so that none has to fit in memory

SEPARATOR = b"\xff"  # between documents; UTF-8 never uses this byte
VAL_FRACTION = 0.1
VAL_BYTES = 1_000_000  # by default, of many documents: a run evaluates all of it, several times
_MARKER = re.compile(r"<(\|(endoftext|end_of_text|im_end|eot_id)\||/s|eos)>")
_COPIES = "left {n} duplicate{s} of validation documents out of training"


@dataclass(frozen=True)
class Split:
    """Byte ranges of a spool, with a separator implied between them."""

    path: Path
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    @property
    def size(self) -> int:
        return int((self.ends - self.starts).sum()) + max(0, len(self.starts) - 1)

    def chunks(self) -> Iterator[bytes]:
        return chunks(self._read())

    def sample(self, size: int, piece: int = 4096) -> Iterator[str]:
        """About `size` bytes, in short pieces spread evenly over the split."""
        stride, at = max(piece, self.size * piece // size), 0
        for chunk in self.chunks():
            while at < len(chunk):
                for text in chunk[at : at + piece].split(SEPARATOR):
                    yield text.decode(errors="ignore")  # a piece may start within a character
                at += stride
            at -= len(chunk)

    def _read(self) -> Iterator[bytes]:
        # Neighbouring documents are read as one range: the spool has the separator between them.
        gaps = np.flatnonzero(self.starts[1:] != self.ends[:-1] + 1)
        starts, ends = (
            np.r_[self.starts[:1], self.starts[gaps + 1]],
            np.r_[self.ends[gaps], self.ends[-1:]],
        )
        with self.path.open("rb") as file:
            for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
                if index:
                    yield SEPARATOR
                file.seek(start)
                for at in range(start, end, CHUNK):
                    yield file.read(min(CHUNK, end - at))


class Spool:
    """The documents' UTF-8 on disk. Only each one's place and hash stay in memory."""

    def __init__(
        self, path: Path, documents: Iterable[Document], limit: int | None, chat: Tokenizer | None
    ) -> None:
        """Reading stops once `limit` bytes are in.

        Conversations are also kept as ids in the template of `chat`. Their plain text still
        decides the splits, so that all tokenizers share them.
        """
        self.path, self.cut_short, self.markers = path, False, 0
        ends, hashes, size = array("q"), bytearray(), 0
        self._chat_path, self._chat_ends = path.with_suffix(".chat.spool"), array("q", [0])
        with (
            path.open("wb", buffering=1 << 20) as file,
            self._chat_path.open("wb") as chat_file,
            progress("reading") as bar,
        ):
            for document in documents:
                start, digest = size, hashlib.sha256()
                for text in document:
                    data = text.encode()
                    self.markers += len(_MARKER.findall(text))
                    if limit is not None and size + len(data) > limit:
                        data = data[: max(0, limit - size)].decode(errors="ignore").encode()
                        self.cut_short = True
                    digest.update(data)
                    size += file.write(data)
                    if size - bar.n > CHUNK:
                        bar.update(size - bar.n)
                    if self.cut_short:
                        break
                # A cut document would not be known for a copy, so keep it only if it is the bulk.
                if size > start and not (self.cut_short and start > size - start):
                    ends.append(size)
                    hashes += digest.digest()[:8]
                    size += file.write(SEPARATOR)
                    if chat:
                        written = chat_file.write(_chat_ids(document, chat))
                        self._chat_ends.append(self._chat_ends[-1] + written)
                if self.cut_short:
                    break
        self.ends = np.array(ends, np.int64)
        self.starts = np.r_[0, self.ends + 1][:-1]
        self.hashes = np.frombuffer(hashes, "<u8")

    @property
    def has_chats(self) -> bool:
        return self._chat_ends[-1] > 0

    def chat_ids(self, start: int, end: int) -> Ids | None:
        """The ids of a range, if it is a conversation. A part of one gets its share of them."""
        index = int(np.searchsorted(self.starts, start, "right")) - 1
        first, last = self._chat_ends[index : index + 2]
        if first == last:
            return None
        ids = np.fromfile(self._chat_path, np.uint32, (last - first) // 4, offset=first)
        origin, size = self.starts[index], self.ends[index] - self.starts[index]
        return ids[len(ids) * (start - origin) // size : len(ids) * (end - origin) // size]

    def whole(self) -> Split:
        return Split(self.path, self.starts, self.ends)

    def without(self, val: "Spool", notes: Notes) -> Split:
        keep = ~np.isin(self.hashes, val.hashes)
        notes.add(_COPIES, count=int((~keep).sum()))
        return Split(self.path, self.starts[keep], self.ends[keep])

    def hold_out(self, fraction: float | None, notes: Notes) -> tuple[Split, Split]:
        """Training and validation splits. A document's hash decides, so copies go together."""
        sizes = self.ends - self.starts
        distinct = np.unique(self.hashes, return_index=True)[1]  # in the order of their hashes
        wanted = sizes[distinct].sum() * (fraction or VAL_FRACTION)
        if fraction is None and len(distinct) > 1:
            wanted = min(wanted, VAL_BYTES)

        held, room = np.zeros(len(sizes), bool), wanted
        for index in distinct:
            if sizes[index] <= room:
                held[index] = True
                room -= sizes[index]
                if room < wanted / 100:
                    break
        keep = ~np.isin(self.hashes, self.hashes[held])
        notes.add(_COPIES, count=int((~keep & ~held).sum()))

        train_ends, val_starts = self.ends.copy(), self.starts.copy()
        if room > wanted / 2:  # too few small documents: take the end of the largest
            index = np.argmax(sizes * keep)
            share = room / sizes[index] if len(distinct) > 1 else fraction or VAL_FRACTION
            head = self._head_bytes(int(index), 1 - share)
            copies = self.hashes == self.hashes[index]
            train_ends[copies] = self.starts[copies] + head
            val_starts[index] += head
            held[index] = True
        train = Split(self.path, self.starts[keep], train_ends[keep])
        return train, Split(self.path, val_starts[held], self.ends[held])

    def _head_bytes(self, index: int, share: float) -> int:
        """The bytes in this share of a document's characters."""
        document = Split(self.path, self.starts[index : index + 1], self.ends[index : index + 1])
        sizes = [(len(chunk), len(chunk.decode())) for chunk in document.chunks()]
        left, head = int(sum(characters for _, characters in sizes) * share), 0
        for size, characters in sizes:
            if left <= characters:
                break
            left, head = left - characters, head + size
        with self.path.open("rb") as file:
            file.seek(self.starts[index] + head)
            return head + len(file.read(size).decode()[:left].encode())


def _chat_ids(document: Document, tokenizer: Tokenizer) -> bytes:
    if not isinstance(document, Conversation):
        return b""
    return np.array(document.encode(tokenizer), np.uint32).tobytes()
