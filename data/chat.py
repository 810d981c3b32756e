"""A conversation to token ids, in which only the template can write a special token."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from .chat_template import Template, TemplateError
from .messages import DataError
from .tokenizer_base import Tokenizer, utf8


class Chat:
    def __init__(self, tokenizer: Tokenizer, check_characters: Callable[[str], None]) -> None:
        self._json, self._check_characters = tokenizer.to_huggingface(), check_characters
        named = {name: token for name, token in tokenizer.named_tokens.items() if token}
        self._template = Template(tokenizer.chat_template or "", named)
        # Digits, which no filter changes, and too many for a text to hold by chance.
        secret = str(10**29 + secrets.randbelow(10**29))
        markers = sorted(tokenizer.markers, key=len, reverse=True)
        self._aliases = {marker: f"{secret}{index:07}" for index, marker in enumerate(markers)}
        self._swaps = self._aliases | {alias: marker for marker, alias in self._aliases.items()}
        self._swappable = re.compile("|".join([rf"{secret}\d{{7}}", *map(re.escape, markers)]))
        self._secret = secret

    def encode(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool
    ) -> list[int]:
        if not messages or not all(isinstance(turn, Mapping) for turn in messages):
            raise DataError("A conversation is a list of turns, each with a role and a content.")
        # Typed markers pass through the template under their aliases.
        turns = [{k: v for k, v in turn.items() if v is not None} for turn in messages]
        try:
            text = self._template.render(self._swap(turns), add_generation_prompt)
        except TemplateError as error:
            raise DataError(f"The model's chat template {error}.") from None
        utf8(text)
        # Now the template's markers have the aliases, and the typed ones are back.
        swapped = self._swap(text)
        self._check_characters(swapped)
        if self._secret not in text:
            return _encode(self._plain, text)
        aliased, true_ids = self._aliased
        return [true_ids.get(index, index) for index in _encode(aliased, swapped)]

    def _swap(self, value: Any) -> Any:
        """Markers become aliases, and aliases markers."""
        if isinstance(value, str):
            return self._swappable.sub(lambda found: self._swaps.get(found[0], found[0]), value)
        if isinstance(value, Mapping):
            return {self._swap(key): self._swap(item) for key, item in value.items()}
        return [self._swap(item) for item in value] if isinstance(value, list | tuple) else value

    @cached_property
    def _plain(self) -> Any:
        return _load(self._json)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows markers only by their aliases, and its added ids to ours."""
        spec, names = json.loads(self._json), {}
        for token in spec["added_tokens"]:
            true_id = self._plain.token_to_id(token["content"])
            if alias := self._aliases.get(token["content"]):
                token |= {"content": alias, "normalized": False, "single_word": False}
            names[token["content"]] = true_id
        aliased = _load(json.dumps(spec))
        return aliased, {aliased.token_to_id(name): index for name, index in names.items()}


def _load(tokenizer_json: str) -> Any:
    import tokenizers

    inner = tokenizers.Tokenizer.from_str(tokenizer_json)
    inner.no_padding()
    inner.no_truncation()
    return inner


def _encode(inner: Any, text: str) -> list[int]:
    return list(inner.encode_batch_fast([text], add_special_tokens=False)[0].ids)
