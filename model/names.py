"""The words of a layout's name, such as 3xgqa-kv2-gate: reading them, and writing them."""

import re
import zlib
from contextlib import suppress
from dataclasses import fields
from typing import Any
from urllib.parse import quote, unquote

from .errors import ModelError
from .kinds import attention_class

PRESETS = {"mha": "grouped", "gqa": "grouped", "mqa": "grouped", "mla": "latent"}
LETTERS = {"heads": "h", "kv_heads": "kv", "head_dim": "d", "latent_dim": "c", "rope_dim": "r"}
WORDS = {"": True, ".false": False, ".null": None}  # after an option's name


def option_defaults(kind: str) -> dict[str, Any]:
    return {option.name: option.default for option in fields(attention_class(kind).Options)}


def spell(option: tuple[str, Any]) -> str:
    key, value = option
    if isinstance(value, str):
        return f"{key}.{quote(value, safe='').replace('-', '%2D')}"
    suffix = next((word for word, meant in WORDS.items() if value is meant), value)
    return f"{LETTERS.get(key, key)}{suffix}"


def parse_part(text: str) -> tuple[int | None, str, dict[str, Any]]:
    """3xgqa-kv2-gate gives (3, "gqa", {"kv_heads": 2, "gate": True})."""
    if not (match := re.fullmatch(r"(?:([1-9][0-9]{0,3})x)?([^\W\d]\w*)(-.*)?", text)):
        raise ModelError(f"cannot read the layout {text!r}. Write one as gqa-kv2 or 3xdelta+mla")
    count, preset, rest = match.groups("")
    own = sorted(option_defaults(PRESETS.get(preset, preset)), key=len, reverse=True)
    keys = {key: key for key in own} | {letter: key for key, letter in LETTERS.items()}
    values = {}
    for word in re.split(r"-(?=[A-Za-z_])", rest)[1:] or ([rest] if rest else []):
        if word.startswith(("pruned", "pattern", "bits")) and not word.startswith(tuple(own)):
            raise ModelError(f"the layout {text} is one model's own. Start from it with init=")
        number = r"-?[0-9][0-9.e+-]*"
        found = (re.fullmatch(rf"({key})({number}|\..*|)", word) for key in keys)
        if not (option := next(filter(None, found), None)):
            require_meaning(re.split(r"[^a-z_]", word)[0], text)
            known = ", ".join(["h8", "kv2", "d16", *sorted(own)])
            raise ModelError(f"the layout {text} has an unknown part, {word!r}. It takes {known}")
        key, value = keys[option[1]], parse_value(option[2])
        if key in LETTERS and type(value) is not int:
            raise ModelError(f"{word!r} in the layout {text} needs a whole number, as in kv2")
        values[key] = value
    return int(count) if count else None, preset, values


def require_meaning(option: str, name: str) -> None:
    """For an option that the layout lacks: say so if it is another kind's."""
    for preset in "gqa", "mla", "delta":
        if option in option_defaults(PRESETS.get(preset, preset)):
            raise ModelError(f"{option} is an option of {preset}, and means nothing in {name}")


def parse_value(text: str) -> Any:
    if text in WORDS or text.startswith("."):
        return WORDS.get(text, unquote(text[1:]))
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return text


def digest(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
