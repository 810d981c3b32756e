"""Text to token ids and back. Each kind but the simplest, bytes, has a file of its own."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .messages import DataError

Ids = NDArray[np.unsignedinteger[Any]]

EOT = "<|endoftext|>"
BYTES = [bytes([byte]) for byte in range(256)]
CHUNK = 1 << 18  # bytes encoded at a time; tiktoken's regex overflows on a million spaces

# Each kind's class. A module is imported only if a checkpoint names its kind.
_CLASSES = {
    "bytes": "tokenizer:ByteTokenizer",
    "char": "characters:CharTokenizer",
    "bpe": "bpe:BpeTokenizer",
    "gpt2": "bpe:Gpt2Tokenizer",
    "huggingface": "imported:ImportedTokenizer",
}

# Hugging Face vocabularies spell each byte as a printable character: as in Latin-1, or else as
# one of those that follow it.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
UNSPELLING = dict(enumerate(_UNPRINTABLE, 256))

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


class Tokenizer:
    """Text never gives a special token, even where it spells one out."""

    kind: str
    # An imported model's tokenizer sets these.
    markers: Sequence[str] = (EOT,)  # how the special tokens are spelled
    start_id: int | None = None  # what the model expects before a text; `encode` leaves it out
    chat_template: str | None = None
    chat: Any = None  # a chat.Chat, if there is a template
    named_tokens: Mapping[str, str] = {}  # bos_token and the like, as templates know them

    def __init__(self, tokens: list[bytes], /, **saved: str) -> None:
        """`tokens` has the bytes of each id but end-of-text. `saved` goes into checkpoints."""
        self.tokens, self.saved = [*tokens, b""], saved
        self.eot_id, self.vocab_size = len(tokens), len(self.tokens)
        self.end_ids: tuple[int, ...] = (self.eot_id,)  # each of them ends a generation

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        """Encode one of `chunks`; `continued` says that text came before it. Thread-safe."""
        raise NotImplementedError

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, chunk in enumerate(chunks([utf8(text)])):
            ids += self.encode_chunk(chunk, continued=index > 0).tolist()
        return ids

    def encode_chat(
        self, messages: Sequence[Any], add_generation_prompt: bool = False, tools: Any = None
    ) -> list[int]:
        """Turns, each with a role and a content, put through the chat template. Thread-safe."""
        if not self.chat:
            raise DataError(
                "This model has no chat template. Give plain text, or use a chat model."
            )
        return list(self.chat.encode(messages, add_generation_prompt, tools, self.chat.tags))

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The bytes that each token stands for, joined. Special tokens have none."""
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if wrong := [i for i in ids if not 0 <= i < self.vocab_size]:
            raise DataError(f"Token {wrong[0]} is outside the vocabulary of {self.vocab_size:,}.")
        return b"".join([self.tokens[i] for i in ids])

    def to_huggingface(self) -> str:
        """The text of a tokenizer.json that gives the same ids."""
        from .tokenizer_json import write

        return write(self)

    def to_dict(self) -> dict[str, Any]:
        """All that `from_dict` needs, as plain data. A run's data_hash covers it."""
        return {"format": 1, "kind": self.kind, **self.saved}

    @staticmethod
    def from_dict(state: Mapping[str, Any]) -> "Tokenizer":
        saved = dict(state)
        version, kind = saved.pop("format", None), saved.pop("kind", None)
        if version == 1:
            with suppress(KeyError, TypeError, AttributeError):
                tokenizer: Tokenizer = resolve_name(f"{__package__}.{_CLASSES[kind]}")(**saved)
                return tokenizer
        raise DataError(
            f"Cannot read a tokenizer of kind {kind}, format {version}. "
            "It is damaged, or needs a newer headlab."
        )

    @staticmethod
    def for_bytes() -> "Tokenizer":
        return ByteTokenizer()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.to_dict() == other.to_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer.from_dict, (self.to_dict(),)


class ByteTokenizer(Tokenizer):
    kind = "bytes"

    def __init__(self) -> None:
        super().__init__(BYTES)

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        return np.frombuffer(data, np.uint8)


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


def unspell(token: str) -> bytes:
    return token.translate(UNSPELLING).encode("latin-1")


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise lacks(text[error.start], "The text is not valid Unicode.") from None


def lacks(character: str, cure: str) -> DataError:
    return DataError(
        f"The tokenizer has no token for {character!r} (U+{ord(character):04X}). {cure}"
    )
