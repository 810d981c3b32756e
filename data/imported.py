"""An imported model's tokenizer, kept as a tokenizer.json and run by `tokenizers`."""

import re
from collections.abc import Iterable

import numpy as np
import tokenizers

from .chat import Chat
from .messages import DataError
from .tokenizer import Ids, Tokenizer, lacks, unspell
from .tokenizer_json import spell


class ImportedTokenizer(Tokenizer):
    kind = "huggingface"

    def __init__(self, **saved: str) -> None:
        """Takes `json` and `eot_token`, and optionally `end_ids` (further ones, with spaces
        between), `chat_template`, `tool_template` and named tokens such as `bos_token`.
        """
        super().__init__([], **saved)
        text, eot = saved["json"], saved["eot_token"]
        try:
            self.inner = inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"tokenizer.json is damaged ({error}). Fetch it again.") from None
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # as ordinary text
        self.vocab: dict[str, int] = inner.get_vocab()
        self.eot_id, self.vocab_size = self.vocab[eot], max(self.vocab.values()) + 1
        self.end_ids = (self.eot_id, *map(int, saved.get("end_ids", "").split()))
        added = inner.get_added_tokens_decoder()
        self.markers = [token.content for token in added.values() if token.special]

        decoder = str(inner.decoder)
        self._byte_level, self._space = "ByteLevel" in decoder, "▁" if "▁" in decoder else " "
        if not re.search("ByteLevel|▁|Fuse", decoder):
            raise DataError("tokenizer.json is neither byte-level nor SentencePiece-style.")
        self.tokens = [b""] * self.vocab_size
        for token in self.vocab.keys() - {eot, *self.markers}:
            index = self.vocab[token]
            self.tokens[index] = self._bytes_of(token, index in added)

        self._adds_space = self.decode_bytes(self._encode("a")) == b" a"
        sample = inner.encode("a")
        self.start_id = sample.ids[0] if sample.special_tokens_mask[:1] == [1] else None
        self.chat_template = saved.get("chat_template")
        start = eot if self.start_id is None else sample.tokens[0]
        named = {key: saved[key] for key in saved if key.endswith("_token") and key != "eot_token"}
        self.named_tokens = {"bos_token": start, "eos_token": eot} | named
        self.chat = self.chat_template and Chat(self)

    def encode_chunk(self, data: bytes, continued: bool) -> Ids:
        text = data.decode()
        self.require_known(text)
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
        return self.saved["json"]

    def require_known(self, text: str) -> None:
        """The library silently drops what it has no token for, or gives the unknown token."""
        if "<0xFF>" in self.vocab:  # it falls back on bytes
            return
        for character in sorted(set(text)):
            spelled = character.replace(" ", self._space)
            if self._byte_level:
                spelled = spell(character.encode())
            if not all(part in self.vocab for part in spelled):
                raise lacks(character, "Remove it from the text.")

    def _encode(self, text: str) -> list[int]:
        # Only the batch call lets other threads run.
        return list(self.inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _bytes_of(self, token: str, added: bool) -> bytes:
        if self._byte_level:
            return token.encode() if added else unspell(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace(self._space, " ").encode()
