"""The kinds of tokenizer. Bytes and characters, which need no library, are defined here."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bpe import BpeTokenizer, byte_level_json
from .imported import ImportedTokenizer
from .tokenizer_base import CHUNK, EOT, Ids, Tokenizer, chunks, lacks

__all__ = ["CHUNK", "EOT", "CharTokenizer", "Ids", "Tokenizer", "chunks"]


class ByteTokenizer(Tokenizer):
    kind, vocab_size, eot_id = "bytes", 257, 256

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        return np.frombuffer(data, np.uint8)

    def to_huggingface(self) -> str:
        return byte_level_json(self._table[:-1])

    def _state(self) -> dict[str, Any]:
        return {}

    @cached_property
    def _table(self) -> list[bytes]:
        return [*(bytes([byte]) for byte in range(256)), b""]


class CharTokenizer(Tokenizer):
    kind = "char"

    def __init__(self, alphabet: str) -> None:
        self._alphabet = alphabet
        self.eot_id = len(alphabet)
        self.vocab_size = len(alphabet) + 1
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

    def to_huggingface(self) -> str:
        from tokenizers import Tokenizer, decoders, models

        tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate([*self._alphabet, EOT])}, []))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.add_special_tokens([EOT])
        return str(tokenizer.to_str())

    def _state(self) -> dict[str, Any]:
        return {"alphabet": self._alphabet}

    @cached_property
    def _table(self) -> list[bytes]:
        return [*(character.encode() for character in self._alphabet), b""]


def code_points(data: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(data.decode().encode("utf-32-le"), "<u4")


Tokenizer._readers.update(
    bytes=lambda state: ByteTokenizer(),
    char=lambda state: CharTokenizer(state["alphabet"]),
    bpe=lambda state: BpeTokenizer("bpe", state["tokens"]),
    gpt2=lambda state: BpeTokenizer("gpt2", state["tokens"]),
    huggingface=ImportedTokenizer,
)
