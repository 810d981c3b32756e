"""What every tokenizer offers, and the two that need no library: bytes and characters."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .messages import DataError

Ids = NDArray[np.unsignedinteger[Any]]

EOT = "<|endoftext|>"
FORMAT = 1  # of `to_dict`; checkpoints keep old formats alive, so `from_dict` must too
CHUNK = 1 << 18  # bytes encoded at a time; tiktoken's regex overflows on a million spaces

# Where to cut a long text, best first. No token spans the end of a word, so the first three
# leave the ids as they were; the last only keeps a character whole.
_CUTS = [
    re.compile(rb"(?s).*[0-9A-Za-z](?= )"),
    re.compile(rb"(?s).*(?:[!-~](?=[ \n])|\xff)"),
    re.compile(
        rb"(?s).*(?:[0-9A-Za-z](?=[!-&(-/:-@])|[\xe4-\xe9]..(?=\xe3\x80\x82|\xef\xbc\x8c)"
        rb"|(?:[\xc3-\xdf].|[\xe0\xe4-\xed]..)(?=[ \n]))"
    ),
    re.compile(rb"(?s).*(?=[^\x80-\xbf])"),
]


def chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The same UTF-8 in pieces of at most CHUNK bytes, which can be encoded one by one."""
    held = bytearray()
    for part in parts:
        held += part
        while len(held) > CHUNK:
            end = next(m.end() for cut in _CUTS if (m := cut.match(held, CHUNK // 2, CHUNK)))
            yield bytes(held[:end])
            del held[:end]
    if held:
        yield bytes(held)


def lacks(character: str, cure: str = "Remove it from the text.") -> DataError:
    return DataError(
        f"The tokenizer has no token for {character!r} (U+{ord(character):04X}). {cure}"
    )


class Stream:
    """Decodes one token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._tokenizer.decode_bytes([token]))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class Tokenizer(ABC):
    """Text to ids and back. Text never gives a special token, even where it spells one out."""

    kind: str
    vocab_size: int
    eot_id: int

    def encode(self, text: str) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise lacks(text[error.start], "The text is not valid Unicode.") from None
        ids: list[int] = []
        for index, chunk in enumerate(chunks([data])):
            ids += self.encode_chunk(chunk, continued=index > 0).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The bytes that each token stands for, joined. End-of-text has none."""
        table = self._table
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if ids and not 0 <= min(ids) <= max(ids) < len(table):
            wrong = next(i for i in ids if not 0 <= i < len(table))
            raise DataError(f"Token {wrong} is outside the vocabulary of {len(table):,}.")
        return b"".join([table[i] for i in ids])

    def stream(self) -> Stream:
        """A decoder for text that follows a prompt. Its pieces join to `decode_bytes`."""
        return Stream(self)

    def to_dict(self) -> dict[str, Any]:
        """All that `from_dict` needs, as strings and integers."""
        return {"format": FORMAT, "kind": self.kind, **self._state()}

    @staticmethod
    def from_dict(state: Mapping[str, Any]) -> "Tokenizer":
        from .bpe import BpeTokenizer

        match state:
            case {"format": 1, "kind": "bytes"}:
                return ByteTokenizer()
            case {"format": 1, "kind": "char", "alphabet": alphabet}:
                return CharTokenizer(alphabet)
            case {"format": 1, "kind": "bpe" | "gpt2" as kind, "tokens": tokens}:
                return BpeTokenizer(kind, tokens)
            case {"format": 1, "kind": "huggingface", "json": text, "eot_token": eot_token}:
                return Tokenizer.from_huggingface(text, eot_token)
        raise DataError(
            f"Cannot read a tokenizer of kind {state.get('kind')}, format {state.get('format')}. "
            "It is damaged, or needs a newer headlab."
        )

    @staticmethod
    def for_bytes() -> "Tokenizer":
        return ByteTokenizer()

    @staticmethod
    def from_huggingface(tokenizer_json: str, eot_token: str) -> "Tokenizer":
        from .imported import ImportedTokenizer

        return ImportedTokenizer(tokenizer_json, eot_token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.kind, self.vocab_size))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_dict, (self.to_dict(),)

    @abstractmethod
    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        """Encode one of `chunks`; `continued` says that text came before it. Thread-safe."""

    @abstractmethod
    def to_huggingface(self) -> str:
        """The text of a tokenizer.json that gives the same ids."""

    @abstractmethod
    def _state(self) -> dict[str, Any]: ...

    @cached_property
    @abstractmethod
    def _table(self) -> list[bytes]:
        """The bytes of each token."""


class ByteTokenizer(Tokenizer):
    kind, vocab_size, eot_id = "bytes", 257, 256

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        return np.frombuffer(data, np.uint8)

    def to_huggingface(self) -> str:
        from .bpe import byte_level_json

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
