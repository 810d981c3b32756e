"""Byte-level BPE with GPT-2's word pattern: trained by `tokenizers`, run by tiktoken."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .tokenizer import BYTES, EOT, Ids, Tokenizer, unspell

# GPT-2's own, because other runtimes know it by name. Saved tokenizers depend on it.
PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class BpeTokenizer(Tokenizer):
    kind = "bpe"

    def __init__(self, tokens: str) -> None:
        """`tokens` is each token in base64, in merge order, with spaces between."""
        super().__init__([b64decode(token) for token in tokens.split()], tokens=tokens)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "BpeTokenizer":
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers

        learner = Tokenizer(models.BPE())
        learner.pre_tokenizer = words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - 1, initial_alphabet=words.alphabet(), show_progress=False
        )
        learner.train_from_iterator(texts, trainer)
        return cls(_pack(BYTES + _in_order(learner.get_vocab())[256:]))

    @staticmethod
    def gpt2() -> "BpeTokenizer":
        from .remote import gpt2_tokenizer_file

        vocab = json.loads(gpt2_tokenizer_file().read_bytes())["model"]["vocab"]
        del vocab[EOT]
        return Gpt2Tokenizer(_pack(_in_order(vocab)))

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        ids: Ids = self._encoding.encode_to_numpy(data.decode(), disallowed_special=())
        return ids

    @cached_property
    def _encoding(self) -> Any:
        import tiktoken

        ranks = {token: rank for rank, token in enumerate(self.tokens[:-1])}
        # With no special token, its search for one would stop at every character: half the speed.
        return tiktoken.Encoding(
            self.kind, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={EOT: self.eot_id}
        )


class Gpt2Tokenizer(BpeTokenizer):
    kind = "gpt2"


def _in_order(vocab: dict[str, int]) -> list[bytes]:
    return [unspell(token) for token in sorted(vocab, key=vocab.__getitem__)]


def _pack(tokens: list[bytes]) -> str:
    return b" ".join(map(b64encode, tokens)).decode()
