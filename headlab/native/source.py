"""Is the code in model/ what the C step was written for? People edit it, and C does not follow.

source.json holds a digest of each file. `python -m headlab.native` renews it.
"""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from headlab import model

FOLDER, PACKAGE = Path(model.__file__).parent, f"{model.__name__}."
RECORD = Path(__file__).with_suffix(".json")


def difference(files: Sequence[str] = ()) -> str | None:
    """The first of `files` (by default all) that was edited, or function that was replaced."""
    defined: set[str] = set()
    record = json.loads(RECORD.read_bytes())
    for file in files or record:
        code = (FOLDER / file).read_bytes() if (FOLDER / file).exists() else b""
        # Parsing takes a while, and a file with the very same bytes needs none.
        if digest(code) != record[file]["bytes"] and code_digest(code) != record[file]["code"]:
            return f"model/{file} is not the code that the C step was written for"
        defined |= set(re.findall(r"(?m)^ *(?:def|class) (\w+)", code.decode(errors="replace")))
    owners: list[Any] = [m for name, m in list(sys.modules.items()) if name.startswith(PACKAGE)]
    classes = {value for m in owners for value in vars(m).values() if isinstance(value, type)}
    for owner in *owners, *(each for each in classes if each.__module__.startswith(PACKAGE)):
        for name in defined & vars(owner).keys():
            if is_replaced(name, vars(owner)[name]):
                return f"{owner.__name__}.{name} has been replaced"
    return None


def is_replaced(name: str, value: Any) -> bool:
    function = getattr(value, "__func__", getattr(value, "fget", value))  # a method or a property
    if not callable(function):
        return False
    # `functools.wraps` copies a function's `__module__`, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", function.__module__)
    decorated_or_ours = str(home).startswith((PACKAGE, "torch.utils.", "contextlib"))
    return not decorated_or_ours or not (isinstance(value, type) or function.__name__ == name)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


@cache
def code_digest(code: bytes) -> str:
    """It ignores comments, docstrings and layout."""

    # `ast.dump` and `ast.unparse` differ between versions of Python, which add empty fields.
    def outline(node: Any) -> Any:
        if isinstance(node, list):
            return [outline(each) for each in node if not is_idle(each)]
        if isinstance(node, ast.AST):
            given = {k: outline(v) for k, v in ast.iter_fields(node) if v not in (None, [])}
            return type(node).__name__, given
        return node

    return digest(ascii(outline(ast.parse(code))).encode())


def is_idle(node: Any) -> bool:
    """A docstring, or empty text, which some versions of Python put into f-strings."""
    value = getattr(node, "value", None)
    return value == "" or (isinstance(node, ast.Expr) and isinstance(value, ast.Constant))
