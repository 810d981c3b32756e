import ast
import graphlib
from importlib.util import resolve_name

import pytest

from headlab.__main__ import COMMANDS
from tests.helpers import ROOT, python

# A part may import from itself and from lower levels. Modules that are not listed, such as
# run_folder, plugins and devices, are shared: they may also import each other.
SHARED = 1
LEVELS = {"model": 0, "data": 0, "pretrained": 2, "checkpoint": 3, "training": 4, "launch": 5}
LEVELS |= {"tools": 6, "heads": 6, "commands": 7, "train": 8, "sample": 8, "api": 9, "__main__": 9}
LEVELS |= {"hf": 9}
FRAMEWORKS = {"hydra", "omegaconf", "lightning", "wandb"}  # model/ and data/ know none of them
# train.py hands a study over to the tool that runs it, and only a study.
HANDOVER = {(f"headlab.launch.{n}", "headlab.tools.studies.study") for n in ("grid", "multirun")}


def modules(root):
    """Each source file, by the name that it has in the wheel."""
    files = [file for top in ("model", "data", "headlab") for file in (root / top).rglob("*.py")]
    found = {}
    for file in (*files, *root.glob("*.py")):
        path = file.relative_to(root).with_suffix("").as_posix().removeprefix("headlab/")
        found[f"headlab/{path}".removesuffix("/__init__").replace("/", ".")] = file
    return found


def imports(name, known, walk=ast.walk):
    """The modules that one imports, by default anywhere in its file."""
    package = name if known[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in walk(ast.parse(known[name].read_bytes())):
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
        return other == part or below < level or below == level > 0 or (name, imported) in HANDOVER
    return top not in ("model", "data", "conf") and (level or top not in FRAMEWORKS)


def faults(root):
    known = modules(root)
    found = [
        f"{name} imports {other}"
        for name in sorted(known)
        for other in sorted(set(imports(name, known)))
        if not may_import(name, other)
    ]
    at_the_top = {name: set(imports(name, known, ast.iter_child_nodes)) for name in known}
    try:
        graphlib.TopologicalSorter(at_the_top).prepare()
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
        ({"headlab/training/b.py": "from ..tools import c"}, "training.b imports headlab.tools.c"),
        ({"headlab/files.py": "from .tools.c import x"}, "files imports headlab.tools.c"),
        ({"model/gpt.py": "from .. import data"}, "model.gpt imports headlab.data"),
        ({"model/gpt.py": "def f():\n  import wandb"}, "model.gpt imports wandb"),
        ({"headlab/tools/c.py": "import headlab.train"}, "tools.c imports headlab.train"),
        ({"train.py": "from model import GPT"}, "train imports model"),
        ({"headlab/training/b.py": "from .a import x"}, "headlab.training.a, headlab.training.b"),
        ({"model/gpt.py": "from . import GPT"}, "circle: headlab.model, headlab.model.gpt"),
    ],
)
def test_the_check_finds_each_kind_of_fault(tmp_path, changes, expected):
    tree = dict.fromkeys(("data/__init__.py", "headlab/files.py", "headlab/tools/c.py"), "")
    tree |= {"model/__init__.py": "from .gpt import GPT", "model/gpt.py": "import torch"}
    tree |= {"headlab/training/a.py": "from . import b"}
    tree |= {"headlab/training/b.py": "from .. import files"}
    tree |= {"headlab/api.py": "from headlab import train", "train.py": "import headlab.model"}
    for path, text in (tree | changes).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert [fault.endswith(expected) for fault in faults(tmp_path)] == ([True] if expected else [])


def test_a_tools_help_never_loads_torch():
    program = """
import contextlib, sys
from headlab.__main__ import COMMANDS, main
for command in sorted(COMMANDS, key=lambda name: name in ('train', 'sample')):
    sys.argv = ["headlab", command, "--help"]
    with contextlib.suppress(SystemExit):
        main()
    assert "torch" not in sys.modules or command in ("train", "sample"), command
"""
    printed = python("-c", program).stdout
    assert printed.count("usage: headlab") == len(COMMANDS) - 1
    assert "kv_heads" in printed  # train's help is Hydra's


@pytest.mark.parametrize("first", ["model", "headlab.model"])
def test_both_ways_to_import_give_one_module(first):
    program = f"""
import {first}
import data, model, headlab.data, headlab.model
from headlab.model.kinds import KINDS
from model.kinds import KINDS as SAME
print(headlab.model is model, headlab.data is data, KINDS is SAME)
"""
    assert python("-c", program).stdout == "True True True\n"
