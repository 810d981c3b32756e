"""Train GPT-style models and measure what their attention heads cost."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parent.parent
IN_CHECKOUT = not (Path(__file__).parent / "model").is_dir()


class SameModule(MetaPathFinder, Loader):
    """Makes `headlab.model` the module that `import model` gives, and not a second copy of it."""

    def find_spec(self, name: str, *unused: object) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        top = rest.partition(".")[0]
        if package != __name__ or top not in ("model", "data"):
            return None
        found = PathFinder.find_spec(top)  # the program may have a model.py of its own
        ours = found and found.origin == str(ROOT / top / "__init__.py")
        return ModuleSpec(name, self) if ours else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(module.__name__.removeprefix("headlab."))


# A wheel holds model/, data/ and conf/ inside this package; a checkout holds them beside it.
if IN_CHECKOUT:
    __path__.append(str(ROOT))
    sys.meta_path.insert(0, SameModule())
