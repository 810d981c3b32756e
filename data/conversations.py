"""Chat and instruction records, as lists of turns."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Turn = dict[str, str]  # "role" and "content"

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

    def __iter__(self) -> Iterator[str]:
        yield "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in self.turns)


def is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return False
    spoken = any(type(turn.get("content", turn.get("value"))) in (str, list) for turn in value)
    return spoken and all(type(turn.get("role", turn.get("from"))) is str for turn in value)


def turns_of(row: Mapping[str, Any]) -> list[Turn]:
    """Empty if the record, whose keys are in lower case, is neither kind."""
    texts = {key: value for key, value in row.items() if isinstance(value, str) and value.strip()}
    chats = {key: value for key, value in row.items() if is_chat(value)}
    asks = "\n\n".join(texts[key] for key in _ASKS if key in texts)
    reply = next((texts[key] for key in _REPLIES if key in texts), "")
    if len(chats) == 1 or chats.keys() == {"prompt", "completion"}:
        found = [turn for key in sorted(chats, reverse=True) for turn in chats[key]]
    elif "messages" in chats:  # beside `chosen` and `rejected`
        found = chats["messages"]
    elif asks and reply:
        found = [{"role": "user", "content": asks}, {"role": "assistant", "content": reply}]
    else:
        return []
    turns = [_turn(turn) for turn in found]
    if (system := next(filter(None, map(texts.get, _SYSTEM)), "")) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _turn(turn: Mapping[str, Any]) -> Turn:
    role = turn.get("role", turn.get("from")).strip().lower()
    content = turn.get("content", turn.get("value"))
    parts = [*(content if isinstance(content, list) else [content]), turn.get("tool_calls")]
    text = "\n".join(text for part in parts if part and (text := _text(part)))
    return {"role": _ROLES.get(role, role), "content": text}


def _text(part: Any) -> str:
    if isinstance(part, dict) and "type" in part:  # an image or a sound has no text
        part = part.get("text") or ""
    text = part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)
    return text.replace("\r\n", "\n").replace("\r", "\n")
