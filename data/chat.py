"""A conversation to token ids, in which only the template can write a marker such as <|im_end|>.

A marker that a turn spells out passes through the template under an alias. Markers and aliases
then trade places, and a tokenizer that knows markers only by their aliases encodes the text.
transformers' `sanitize_control_tokens` would also spell out the <think> tags of an answer.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from .chat_template import render
from .messages import DataError
from .tokenizer import utf8


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        """Takes the ImportedTokenizer that has the template."""
        self.tokenizer = tokenizer
        templates = tokenizer.chat_template + tokenizer.saved.get("tool_template", "")
        # Digits, which no filter changes, and too many for a text to hold by chance.
        self._secret = str(10**29 + secrets.randbelow(10**29))
        aliases, inner_markers = {}, set()
        for index, token in tokenizer.inner.get_added_tokens_decoder().items():
            text, ends = token.content, index in tokenizer.end_ids
            # Some models do not flag the markers of their template as special.
            if token.special or ends or (text.strip() and text in templates):
                aliases[text] = f"{self._secret}{index:07}"
                if not ends and text not in tokenizer.named_tokens.values():
                    inner_markers.add(text)
        self._swaps = aliases | {alias: marker for marker, alias in aliases.items()}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._swappable = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # <think>, <tool_call> and other tags that come in pairs are part of what a model says.
        self.tags = {text for text in inner_markers if "think" in text.lower()}
        for opening in inner_markers:
            if (closing := opening.replace("<", "</", 1)) != opening and closing in inner_markers:
                self.tags |= {opening, closing}

    def encode(
        self, turns: Sequence[Any], add_generation_prompt: bool, tools: Any, tags: Collection[str]
    ) -> list[int]:
        """`tags` are the markers that stay tokens, in every turn but a user's."""
        if not turns or not all(isinstance(turn, Mapping) for turn in turns):
            raise DataError("A conversation is a list of turns, each with a role and a content.")
        tokenizer = self.tokenizer
        for_tools = tools is not None and tokenizer.saved.get("tool_template")
        text, error = render(
            conversation=[self._swap(t, () if t.get("role") == "user" else tags) for t in turns],
            tools=self._swap(tools, tags),
            chat_template=for_tools or tokenizer.chat_template,
            add_generation_prompt=add_generation_prompt,
            **{name: token for name, token in tokenizer.named_tokens.items() if token},
        )
        if not text:
            raise DataError(f"The model's chat template {error or 'gives no text'}.")
        utf8(text)  # refuses half of a surrogate pair
        swapped = self._swap(text)
        tokenizer.require_known(swapped)
        if self._secret not in text:  # no marker was typed
            return list(self._plain.encode(text, add_special_tokens=False).ids)
        aliased, true_ids = self._aliased
        return [true_ids.get(i, i) for i in aliased.encode(swapped, add_special_tokens=False).ids]

    @cached_property
    def _plain(self) -> Any:
        """A copy that reads markers as tokens."""
        return tokenizers.Tokenizer.from_str(self.tokenizer.inner.to_str())

    @cached_property
    def _aliased(self) -> tuple[Any, dict[Any, int]]:
        """A copy that knows markers only by their aliases, and the true id of each added token."""
        spec = json.loads(self._plain.to_str())
        for token in spec["added_tokens"]:
            if alias := self._swaps.get(token["content"]):
                token |= {"content": alias, "normalized": False, "single_word": False}
        aliased = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return aliased, {aliased.token_to_id(t["content"]): t["id"] for t in spec["added_tokens"]}

    def _swap(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Markers become aliases, and aliases markers, in every string within `value`."""
        if isinstance(value, str):
            return self._swappable.sub(lambda m: m[0] if m[0] in keep else self._swaps[m[0]], value)
        if isinstance(value, Mapping):
            return {self._swap(key): self._swap(item, keep) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._swap(item, keep) for item in value]
        return value
