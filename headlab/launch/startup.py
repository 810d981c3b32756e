"""What train.py does before its large imports, and to make them quicker."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import hydra

from headlab.errors import terminal

from .command import hydra_session, parse_flags, running_hydra
from .overrides import register_schema


def answer_help() -> None:
    """Exit after --help, --cfg and Hydra's other flags that only print."""
    flags = parse_flags(sys.argv[1:])
    with terminal():
        if flags.help or flags.hydra_help or flags.info or flags.shell_completion:
            register_schema()
            hydra.main("pkg://headlab.conf", "config", "1.3")(print)()
            sys.exit()
        if flags.cfg and not flags.multirun:
            with hydra_session(sys.argv[1:]) as command:
                shown = flags.cfg, flags.package, flags.resolve
                running_hydra().show_cfg(command.config_name, command.overrides, *shown)
            sys.exit()
        if flags.experimental_rerun:
            sys.exit("error: headlab has no --experimental-rerun. Use resume=")


class LazyTransformers:
    """Stands for transformers, or for a class of it, and imports it when that class is used."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        if not self.name:
            return LazyTransformers(attribute)
        return getattr(getattr(import_module("transformers"), self.name), attribute)


@contextmanager
def quick_imports() -> Iterator[None]:
    if "lightning" in sys.modules or "transformers" in sys.modules:
        yield
        return
    gc.disable()  # large imports make many objects and no garbage
    try:
        # Lightning imports torchmetrics, which would spend a second on transformers' AutoModel.
        sys.modules["transformers"] = LazyTransformers()  # type: ignore[assignment]
        try:
            import_module("torchmetrics")
        finally:
            del sys.modules["transformers"]
        yield
    finally:
        gc.freeze()
        gc.enable()
