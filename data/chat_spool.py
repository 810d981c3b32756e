"""A spool for a model with a chat template, which conversations must be written in."""

from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from .conversations import Conversation
from .sources import Document
from .spool import Split, Spool
from .store import Piece, encode
from .tokenizer import Tokenizer


class ChatSpool(Spool):
    """Keeps each conversation's ids too. Its plain text decides the splits, as for any model."""

    def __init__(
        self, path: Path, documents: Iterable[Document], limit: int | None, tokenizer: Tokenizer
    ) -> None:
        self.ids_path, self.offsets = path.with_suffix(".chat.spool"), array("q", [0])

        def recorded() -> Iterator[Document]:
            for document in documents:
                if isinstance(document, Conversation):
                    file.write(array("I", document.encode(tokenizer)))
                self.offsets.append(file.tell())
                yield document

        with self.ids_path.open("wb") as file:
            super().__init__(path, recorded(), limit)
        self.has_chats = self.offsets[len(self.ends)] > 0

    def encode(self, split: Split, tokenizer: Tokenizer) -> Iterator[Piece]:
        """A document at a time: a template may write end-of-text within one."""
        for number, (start, end) in enumerate(zip(split.starts, split.ends, strict=True)):
            if number:
                yield 0, 1, np.array([tokenizer.eot_id])
            index = self.ends.searchsorted(end)
            first, last = self.offsets[index : index + 2]
            if first == last:
                yield from encode(Split(self.path, np.r_[start], np.r_[end]), tokenizer)
                continue
            ids = np.fromfile(self.ids_path, np.uint32, (last - first) // 4, offset=first)
            # A conversation whose end was held out gives each split its share of the ids.
            origin, size = self.starts[index], self.ends[index] - self.starts[index]
            ids = ids[len(ids) * (start - origin) // size : len(ids) * (end - origin) // size]
            yield len(tokenizer.decode_bytes(ids)), 0, ids
