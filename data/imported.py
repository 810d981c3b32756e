"""An imported model's tokenizer.json, run by `tokenizers` so that its ids are the model's own."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .bpe import BYTE_OF, unspell
from .chat import Chat
from .messages import DataError
from .tokenizer_base import Ids, Tokenizer, lacks


class ImportedTokenizer(Tokenizer):
    kind = "huggingface"

    def __init__(self, state: Mapping[str, Any]) -> None:
        import tokenizers

        # Kept as it came, with no default filled in: a run's data_hash covers it.
        self._saved = dict(state)
        tokenizer_json, eot_token = state["json"], state["eot_token"]
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"tokenizer.json is damaged ({error}). Fetch it again.") from None
        if (eot_id := inner.token_to_id(eot_token)) is None:
            raise DataError(f"tokenizer.json has no end-of-text token {eot_token!r}.")
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # as ordinary text
        self._vocab: dict[str, int] = inner.get_vocab()
        self.eot_id, self.vocab_size = eot_id, max(self._vocab.values()) + 1

        decoder = json.dumps(json.loads(tokenizer_json).get("decoder"), ensure_ascii=False)
        self._byte_level = '"ByteLevel"' in decoder
        if not (self._byte_level or "▁" in decoder or '"Fuse"' in decoder):
            raise DataError("tokenizer.json is neither byte-level nor SentencePiece-style.")
        self._word_mark = "▁" in decoder
        # The library drops what it has no token for in silence, or gives the unknown token.
        self._missing = bytes(b for c, b in BYTE_OF.items() if c not in self._vocab)
        self._complete = not self._missing if self._byte_level else "<0xFF>" in self._vocab

        sample = inner.encode("a")
        self.start_id = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
        self.chat_template = state.get("chat_template")
        self.named_tokens = {
            "bos_token": inner.id_to_token(eot_id if self.start_id is None else self.start_id),
            "eos_token": eot_token,
        } | {key: state[key] for key in state if key.endswith("_token") and key != "eot_token"}

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        return (self.eot_id, *map(int, self._saved.get("end_ids", "").split()))

    @cached_property
    def markers(self) -> Sequence[str]:
        # Some models leave the tokens of their template unflagged.
        return [
            token.content
            for index, token in self._inner.get_added_tokens_decoder().items()
            if token.special
            or index in self.end_ids
            or (token.content.strip() and token.content in (self.chat_template or ""))
        ]

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False
    ) -> list[int]:
        if self.chat_template is None:
            return super().encode_chat(messages)
        return self._chat.encode(messages, add_generation_prompt)

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        text = data.decode()
        self._check(text)
        if continued and self._adds_space:  # a chunk is not the start of a text
            head, ids = self._encode("a"), self._encode("a" + text)
            if ids[: len(head)] == head:
                return np.array(ids[len(head) :], np.uint32)
        return np.array(self._encode(text), np.uint32)

    def decode(self, ids: Iterable[int]) -> str:
        """A whole text: without the space that SentencePiece puts before its first word."""
        text = super().decode(ids)
        return text.removeprefix(" ") if self._adds_space else text

    def to_huggingface(self) -> str:
        return str(self._saved["json"])

    def _encode(self, text: str) -> list[int]:
        # Only the batch call lets other threads run.
        return list(self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _check(self, text: str) -> None:
        for character in () if self._complete else sorted(set(text)):
            if self._byte_level:
                known = not any(byte in self._missing for byte in character.encode())
            else:
                known = character in self._vocab or (character == " " and self._word_mark)
            if not known:
                raise lacks(character)

    def _state(self) -> dict[str, Any]:
        return self._saved

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self, self._check)

    @cached_property
    def _adds_space(self) -> bool:
        return self.decode_bytes(self._encode("a")) == b" a"

    @cached_property
    def _table(self) -> list[bytes]:
        table = [b""] * self.vocab_size
        added = self._inner.get_added_tokens_decoder()
        for token, index in self._vocab.items():
            if index == self.eot_id or (index in added and added[index].special):
                continue
            if self._byte_level:
                table[index] = token.encode() if index in added else unspell(token)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                table[index] = bytes.fromhex(token[3:5])
            else:
                table[index] = (token.replace("▁", " ") if self._word_mark else token).encode()
        return table
