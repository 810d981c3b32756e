import ast
import graphlib
from importlib.util import resolve_name

import pytest

from headlab.__main__ import COMMANDS
from tests.helpers import ROOT, python

# A part may import from itself and from lower levels. Modules that are not listed, such as
# run_folder, plugins, devices and tables, are shared: they may also import each other.
SHARED = 1
LEVELS = {"model": 0, "data": 0, "pretrained": 2, "checkpoint": 3}
LEVELS |= dict.fromkeys(("training", "studies", "plan", "compress", "heads"), 4)
LEVELS |= {"heads": 4.5}  # heads.regroup is the public name of compress.regroup
LEVELS |= {"commands": 5, "train": 6, "sample": 6, "api": 7, "__main__": 7}
FRAMEWORKS = {"hydra", "omegaconf", "lightning", "wandb"}  # model/ and data/ know none of them


def modules(root):
    """Each source file, by the name that it has in the wheel."""
    files = [file for top in ("model", "data", "headlab") for file in (root / top).rglob("*.py")]
    found = {}
    for file in (*files, *root.glob("*.py")):
        path = file.relative_to(root).with_suffix("").as_posix().removeprefix("headlab/")
        found[f"headlab/{path}".removesuffix("/__init__").replace("/", ".")] = file
    return found


def imports(name, known):
    """The modules that one imports, anywhere in its file."""
    package = name if known[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(known[name].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{base}.{alias.name}" if f"{base}.{alias.name}" in known else base


def may_import(name, imported):
    part, other = (module.partition(".")[2].partition(".")[0] for module in (name, imported))
    level, top = LEVELS.get(part, SHARED), imported.partition(".")[0]
    if top == "headlab":
        below = LEVELS.get(other, SHARED)
        return other == part or below < level or below == level == SHARED
    return top not in ("model", "data", "conf", "transformers") and (level or top not in FRAMEWORKS)


def faults(root):
    known = modules(root)
    graph = {name: sorted(set(imports(name, known))) for name in sorted(known)}
    found = [f"{a} imports {b}" for a in graph for b in graph[a] if not may_import(a, b)]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"circle: {', '.join(sorted(set(error.args[1])))}")
    return found


def test_imports_run_one_way():
    assert {"headlab.model.gpt", "headlab.data", "headlab.train"} <= set(modules(ROOT))
    assert faults(ROOT) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"headlab/plan/b.py": "from ..studies import c"}, "plan.b imports headlab.studies.c"),
        ({"headlab/tables.py": "from .studies.c import x"}, "tables imports headlab.studies.c"),
        ({"model/gpt.py": "from .. import data"}, "model.gpt imports headlab.data"),
        ({"model/gpt.py": "def f():\n  import wandb"}, "model.gpt imports wandb"),
        ({"headlab/studies/c.py": "import headlab.train"}, "studies.c imports headlab.train"),
        ({"train.py": "from model import GPT"}, "train imports model"),
        (
            {"headlab/plan/b.py": "def f():\n  from .a import x"},
            "headlab.tools.plan.a, headlab.plan.b",
        ),
        ({"model/gpt.py": "from . import GPT"}, "circle: headlab.model, headlab.model.gpt"),
    ],
)
def test_the_check_finds_each_kind_of_fault(tmp_path, changes, expected):
    tree = dict.fromkeys(("data/__init__.py", "headlab/tables.py", "headlab/studies/c.py"), "")
    tree |= {"model/__init__.py": "from .gpt import GPT", "model/gpt.py": "import torch"}
    tree |= {"headlab/plan/a.py": "from . import b", "headlab/plan/b.py": "from .. import tables"}
    tree |= {"headlab/api.py": "from headlab import train", "train.py": "import headlab.model"}
    for path, text in (tree | changes).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert [fault.endswith(expected) for fault in faults(tmp_path)] == ([True] if expected else [])


def test_help_never_loads_torch():
    program = """
import contextlib, sys
from headlab.__main__ import COMMANDS, main
for command in COMMANDS:
    sys.argv = ["headlab", command, "--help"]
    with contextlib.suppress(SystemExit):
        main()
    assert "torch" not in sys.modules, command
"""
    printed = python("-c", program).stdout
    assert printed.count("usage: headlab") == len(COMMANDS) - 1
    assert "kv_heads" in printed  # train's help is Hydra's
