"""Byte-level BPE with GPT-2's word pattern: trained by `tokenizers`, run by tiktoken."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .remote import model_file
from .tokenizer_base import EOT, Ids, Tokenizer

if TYPE_CHECKING:
    import tiktoken

# GPT-2's own, because other runtimes know it by name. Saved tokenizers depend on it.
PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
GPT2 = "openai-community/gpt2"

# Hugging Face vocabularies spell each byte as a printable character.
_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = [byte for byte in range(256) if byte not in _PLAIN]
BYTE_OF = {chr(b): b for b in _PLAIN} | {chr(256 + i): b for i, b in enumerate(_MOVED)}
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTER_OF)


def unspell(token: str) -> bytes:
    return bytes([BYTE_OF[character] for character in token])


class BpeTokenizer(Tokenizer):
    def __init__(self, kind: str, tokens: str) -> None:
        """`tokens` is each token in base64, in merge order, with spaces between."""
        self.kind, self._tokens = kind, tokens
        self.eot_id = tokens.count(" ") + 1
        self.vocab_size = self.eot_id + 1

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "BpeTokenizer":
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        learner = Tokenizer(models.BPE())
        learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - 1, initial_alphabet=list(BYTE_OF), show_progress=False
        )
        learner.train_from_iterator(texts, trainer)
        merged = _in_order(learner.get_vocab())[256:]
        return cls("bpe", _pack([*(bytes([byte]) for byte in range(256)), *merged]))

    @classmethod
    def gpt2(cls) -> "BpeTokenizer":
        vocab = json.loads(model_file(GPT2, "tokenizer.json").read_bytes())["model"]["vocab"]
        del vocab[EOT]
        return cls("gpt2", _pack(_in_order(vocab)))

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        return self._encoding.encode_to_numpy(data.decode(), disallowed_special=())

    def to_huggingface(self) -> str:
        return byte_level_json(self._table[:-1])

    def _state(self) -> dict[str, Any]:
        return {"tokens": self._tokens}

    @cached_property
    def _table(self) -> list[bytes]:
        return [*map(b64decode, self._tokens.split(" ")), b""]

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self._table[:-1])}
        return tiktoken.Encoding(
            self.kind, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={EOT: self.eot_id}
        )


def byte_level_json(tokens: list[bytes]) -> str:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    ranks = {token: rank for rank, token in enumerate(tokens)}
    vocab = {spell(token): rank for token, rank in ranks.items()} | {EOT: len(tokens)}
    halves = (_halves(token, ranks) for token in tokens if len(token) > 1)
    merges = [(spell(left), spell(right)) for left, right in halves]
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOT])
    return str(tokenizer.to_str())


def _halves(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The merge that made a token: encode its bytes, and stop one step short."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        i = min(range(len(parts) - 1), key=lambda i: ranks.get(parts[i] + parts[i + 1], len(ranks)))
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return parts


def _in_order(vocab: dict[str, int]) -> list[bytes]:
    return [unspell(token) for token in sorted(vocab, key=vocab.__getitem__)]


def _pack(tokens: list[bytes]) -> str:
    return b" ".join(map(b64encode, tokens)).decode()
