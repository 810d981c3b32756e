"""What every tokenizer offers. tokenizer.py lists the kinds."""

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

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


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise lacks(text[error.start], "The text is not valid Unicode.") from None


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

    # By kind, what makes a tokenizer of a `to_dict`. tokenizer.py fills it.
    _readers: ClassVar[dict[str, Callable[[Mapping[str, Any]], "Tokenizer"]]] = {}

    kind: str
    vocab_size: int
    eot_id: int
    # Only an imported tokenizer has these three.
    start_id: int | None = None  # what the model expects before a text; `encode` leaves it out
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = {}  # bos_token and the like, as templates know them

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends a generation, `eot_id` first."""
        return (self.eot_id,)

    @property
    def markers(self) -> Sequence[str]:
        """How the special tokens are spelled."""
        return [EOT]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, chunk in enumerate(chunks([utf8(text)])):
            ids += self.encode_chunk(chunk, continued=index > 0).tolist()
        return ids

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False
    ) -> list[int]:
        """Turns, each with a role and a content, put through the chat template. Thread-safe.

        The template writes any start token. Markers that a turn spells out stay text.
        """
        raise DataError("This model has no chat template. Give it plain text, or use a chat model.")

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
        if state.get("format") == FORMAT:
            with suppress(KeyError, TypeError, AttributeError):
                return Tokenizer._readers[state["kind"]](state)
        raise DataError(
            f"Cannot read a tokenizer of kind {state.get('kind')}, format {state.get('format')}. "
            "It is damaged, or needs a newer headlab."
        )

    @staticmethod
    def for_bytes() -> "Tokenizer":
        return Tokenizer.from_dict({"format": FORMAT, "kind": "bytes"})

    @staticmethod
    def from_huggingface(
        tokenizer_json: str,
        eot_token: str,
        *,
        end_ids: Sequence[int] = (),
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] = {},
    ) -> "Tokenizer":
        """`end_ids` are the end tokens other than `eot_token`."""
        state = {"format": FORMAT, "kind": "huggingface", "json": tokenizer_json}
        extras = {"end_ids": " ".join(map(str, end_ids)), "chat_template": chat_template}
        given = {key: value for key, value in extras.items() if value}
        return Tokenizer.from_dict({**state, "eot_token": eot_token, **given, **named_tokens})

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
