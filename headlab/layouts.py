"""A layout's name, such as gqa-h8-kv2-window64, and the settings that it spells."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from headlab.errors import UserError

LETTERS = {"heads": "h", "kv_heads": "kv", "head_dim": "d"}
LETTERS |= {"attn.latent_dim": "c", "attn.rope_dim": "r"}
WORDS = {"": True, ".false": False, ".null": None}


def is_layout_key(key: str) -> bool:
    return key in LETTERS or key.partition(".")[0] == "attn"


def layout_name(kind: str, settings: Mapping[str, Any]) -> str:
    """Spells the given settings: the sizes first, then the kind's options."""
    parts = [f"{letter}{settings[key]}" for key, letter in LETTERS.items() if key in settings]
    for key, value in settings.items():
        if key not in LETTERS:
            suffix = next((word for word, meant in WORDS.items() if value is meant), str(value))
            if isinstance(value, str):
                suffix = "." + quote(value, safe="").replace("-", "%2D")
            parts.append(key.removeprefix("attn.") + suffix)
    return "-".join([kind, *parts])


def parse_layout(name: str, options_of: Callable[[str], Iterable[str]]) -> dict[str, Any]:
    """The settings that a name spells. A number among the options is left as text."""
    kind, *parts = re.split(r"-(?=[A-Za-z_])", name)
    options = sorted(options_of(kind), key=len, reverse=True)
    settings: dict[str, Any] = {"attn.kind": kind}
    for part in parts:
        sizes = [key for key, letter in LETTERS.items() if re.fullmatch(f"{letter}[0-9]+", part)]
        option = next((o for o in options if re.fullmatch(rf"{o}([.0-9-].*)?", part)), None)
        if sizes:
            settings[sizes[0]] = int(part.removeprefix(LETTERS[sizes[0]]))
        elif option:
            rest = part.removeprefix(option)
            settings[f"attn.{option}"] = WORDS.get(rest, unquote(rest.removeprefix(".")))
        elif part.startswith(("pruned", "pattern")):
            raise UserError(f"layout={name} is one model's own. Start from that model with init=")
        else:
            known = ", ".join(["h8", "kv2", "d16", *sorted(options)])
            raise UserError(f"layout={name} has an unknown part, {part!r}. {kind} takes {known}")
    return settings
