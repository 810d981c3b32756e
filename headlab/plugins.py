"""Kinds of attention in the user's own files: HEADLAB_PLUGINS=a.py,b.py."""

import os
import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from headlab.errors import UserError
from headlab.files import user_path


def load_plugins() -> None:
    """Run each file once."""
    for name in os.environ.get("HEADLAB_PLUGINS", "").split(","):
        if name.strip():
            load(user_path(name.strip()).resolve())


@cache
def load(path: Path) -> None:
    spec = spec_from_file_location(f"headlab_plugin_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise UserError(f"HEADLAB_PLUGINS names {path}, which is not a Python file")
    # Dataclasses and torch.compile look a class's module up by its name.
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
