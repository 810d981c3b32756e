"""Chat and instruction records, as lists of turns."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .messages import DataError
from .tokenizer import Tokenizer

Turn = dict[str, Any]  # "role", "content", and whatever else the record gave it

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_SYSTEM = ("system", "system_prompt")
_ASKS = ("instruction", "prompt", "question", "input", "context")
_REPLIES = ("output", "response", "completion", "answer")
FIELDS = (*_ASKS, *_REPLIES)


@dataclass(frozen=True)
class Conversation:
    """A document whose text is a plain rendering. A chat template takes the turns instead."""

    turns: list[Turn]
    where: str
    tools: Any = None

    def __iter__(self) -> Iterator[str]:
        paragraphs = [f"tools: {_text(self.tools)}"] if self.tools else []
        paragraphs += map(_paragraph, self.turns)
        yield re.sub("\r\n?", "\n", "\n\n".join(paragraphs))

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        """The ids in the tokenizer's chat template."""
        turns = self.turns
        # A template that never reads a part's text would print a list of parts as Python does.
        if not re.search(r"""\.text\b|['"]text['"]""", tokenizer.chat_template or ""):
            turns = [
                turn | {"content": _text(*turn["content"])}
                if type(turn["content"]) is list
                else turn
                for turn in turns
            ]
        try:
            tools = json.loads(self.tools) if isinstance(self.tools, str) else self.tools
            return tokenizer.encode_chat(turns, tools=tools)
        except ValueError as error:
            raise DataError(f"{self.where}: {error}") from None


def conversation_of(row: Mapping[str, Any], where: str) -> Conversation | None:
    turns = turns_of(row)
    return Conversation(turns, where, row.get("tools") or None) if turns else None


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return False
    spoken = any(type(turn.get("content", turn.get("value"))) in (str, list) for turn in value)
    return spoken and all(type(turn.get("role", turn.get("from"))) is str for turn in value)


def turns_of(row: Mapping[str, Any]) -> list[Turn]:
    """Empty if the record, whose keys are in lower case, is neither a chat nor an instruction."""
    texts = {key: value for key, value in row.items() if isinstance(value, str) and value.strip()}
    chats = {key: value for key, value in row.items() if is_chat(value)}
    asks = "\n\n".join(texts[key] for key in _ASKS if key in texts)
    reply = next((texts[key] for key in _REPLIES if key in texts), "")
    system = next((texts[key] for key in _SYSTEM if key in texts), "")
    if len(chats) == 1 or chats.keys() == {"prompt", "completion"}:
        found = [turn for key in sorted(chats, reverse=True) for turn in chats[key]]
    elif "messages" in chats:  # beside `chosen` and `rejected`
        found = chats["messages"]
    elif asks and reply:
        found = [{"role": "user", "content": asks}, {"role": "assistant", "content": reply}]
    else:
        return []
    turns = [_turn(turn) for turn in found]
    if system and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _turn(given: Turn) -> Turn:
    """With transformers' names for ShareGPT's `from` and `value`."""
    others = dict(given)
    role = others.pop("role" if "role" in given else "from").strip().lower()
    content = others.pop("content" if "content" in given else "value", None)
    return {"role": _ROLES.get(role, role), "content": content, **others}


def _paragraph(turn: Turn) -> str:
    """The role, any other field under its name, the content, and any tool calls."""
    fields = [
        f"{key}: {_text(value)}"
        for key, value in turn.items()
        if key not in ("role", "content", "tool_calls") and _text(value)
    ]
    parts = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
    return f"{turn['role']}: " + _text(*fields, *parts, turn.get("tool_calls"))


def _text(*parts: Any) -> str:
    """A line for each part that is not empty: its text, or else its JSON."""
    lines = []
    for part in parts:
        if isinstance(part, dict) and re.search("text|image|audio|video", str(part.get("type"))):
            part = part.get("text")  # an image or a sound has none
        if part not in (None, "", []):
            is_text = isinstance(part, str)
            lines.append(part if is_text else json.dumps(part, ensure_ascii=False, default=str))
    return "\n".join(lines)
