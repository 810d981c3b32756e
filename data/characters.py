"""A token for each character that the text has."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .tokenizer import Ids, Tokenizer, lacks


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, alphabet: str) -> None:
        super().__init__([character.encode() for character in alphabet], alphabet=alphabet)
        # By code point. The last entry stands for all higher ones; end-of-text marks a gap.
        points = code_points(alphabet.encode())
        self._ids = np.full(int(points.max(initial=0)) + 2, self.eot_id, np.uint32)
        self._ids[points] = np.arange(len(alphabet))

    @classmethod
    def train(cls, texts: Iterable[bytes]) -> "CharTokenizer":
        seen = np.zeros(0x110000, bool)
        for text in texts:
            seen[code_points(text)] = True
        return cls("".join(map(chr, np.flatnonzero(seen))))

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        points = code_points(data)
        ids = self._ids.take(points, mode="clip")
        if (unknown := ids == self.eot_id).any():
            cure = "tokenizer=char knows only the characters of the text that it was made from."
            raise lacks(chr(points[unknown.argmax()]), cure)
        return ids


def code_points(data: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(data.decode().encode("utf-32-le"), "<u4")
