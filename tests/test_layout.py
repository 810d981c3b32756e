import ast

from headlab.__main__ import COMMANDS
from tests.helpers import ROOT, python

# A part may import from lower levels, and from the modules that are not listed.
LEVELS = {"model": 0, "data": 0, "pretrained": 1, "checkpoint": 2}
LEVELS |= {"training": 3, "studies": 3, "plan": 3, "heads": 3, "commands": 4}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    files = [file for top in ("model", "data", "headlab") for file in (ROOT / top).rglob("*.py")]
    assert len(files) > 40
    for file in files:
        part = file.relative_to(ROOT).as_posix().removeprefix("headlab/").split("/")[0]
        level = LEVELS.get(part.removesuffix(".py"), 1)
        for top, *rest in imports(file):
            assert top not in ("model", "data", "conf", "transformers"), file
            if level == 0:
                assert top not in ("headlab", "hydra", "omegaconf", "lightning", "wandb"), file
            elif top == "headlab" and rest[0] != part:
                assert LEVELS.get(rest[0], 0) < level, (file, rest)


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
