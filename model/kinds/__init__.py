"""One file for each kind of attention, loaded when a model first names it.

A subclass of `Attention` enters `KINDS` by being defined, here or in a file of the user's own.
"""

import importlib
import pkgutil
from typing import Any

from ..errors import ModelError

KINDS: dict[str, Any] = {}
FILES = [module.name for module in pkgutil.iter_modules(__path__)]


def attention_class(kind: str) -> Any:
    if kind not in KINDS and kind in FILES:
        importlib.import_module(f".{kind}", __name__)
    if kind not in KINDS:
        raise ModelError(
            f"there is no attention {kind!r}. Use mha, gqa, mqa, mla or delta, "
            "or name the file that defines it: HEADLAB_PLUGINS=my_attention.py"
        )
    return KINDS[kind]
