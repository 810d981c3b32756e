"""Programs that follow a release's docs keep working.

fixtures/released.yaml is what `python -m tests.test_released FILE` wrote when this file was put in
a checkout of that release. Never record it again from later code: add a file for a new release.
"""

import contextlib
import inspect
import io
import json
import re
import sys
import tempfile
from importlib import import_module
from itertools import groupby, zip_longest
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

from tests.heads.treebank import FAR, NEAR, conllu
from tests.helpers import ROOT
from tests.training.support import run_script, write_text

RECORD = ROOT / "tests/fixtures/released.yaml"
RELEASED = yaml.safe_load(RECORD.read_text()) if RECORD.exists() else {}
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # runpy, run twice
# The names that the docs show. `api` is tested in training/test_api.py, and the seam in model/.
DOCUMENTED = {
    "checkpoint": ["load", "save"],
    "data": ["DataError", "read_text", "iter_text", "iter_tokens"],
    "heads": ["attention_patterns", "head_importance", "head_names", "remove_heads"],
    "heads.regroup": ["convert"],
    "model": ["GPT", "GPT.forward", "GPT.new_cache", "Generation", "GroupedAttention", "Attention"],
    "native": ["make_step"],
}
TRAIN = "train -m attn=mha,mla heads=4 data.path=text.txt tokenizer=bytes out=sweep"
TRAIN += " model.layers=1 model.width=16 model.context=32 train.steps=2 wandb.mode=disabled"
FIT = "--text text.txt --max-tokens 256 --eval-tokens 64"
COMMANDS = {
    "sample": "--ckpt MODEL --max-new-tokens 2",
    "compare": "sweep failed --no-measure --out report",
    "plan": "MODEL --memory 1GB",
    "evaluate": "--ckpt MODEL --text text.txt --max-tokens 64",
    "convert": f"--ckpt MODEL --kv-heads 1 --out converted {FIT}",
    "export": "--ckpt MODEL --out exported",
    "heads": "--ckpt MODEL --conllu tree.conllu --max-tokens 64 --out heads",
    "prune": f"--ckpt MODEL --fraction 0.5 --rounds 1 --random-draws 1 --out pruned {FIT}",
    "bench": "--ckpt MODEL --new-tokens 2 --repeats 1",
}


def printed(line):
    """What a command line prints."""
    command, *arguments = line.split()
    own_script = command in ("train", "sample")
    script = [f"{command}.py"] if own_script else ["headlab/__main__.py", command]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            run_script(*script, *arguments)
        except SystemExit as stop:
            assert not stop.code, (line, stop.code)
    return output.getvalue()


def parameters(function):
    """The name, kind and default of each. None for a property or a field."""
    if not callable(function):
        return None
    if isinstance(function, type) and issubclass(function, Exception):
        return f"a {next(c for c in function.__mro__ if c.__module__ == 'builtins').__name__}"
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def exports():
    return {
        f"headlab.{module}.{name}": parameters(attrgetter(name)(import_module(f"headlab.{module}")))
        for module, names in DOCUMENTED.items()
        for name in names
    }


def accepts_old_calls(old, new):
    if not (isinstance(old, list) and isinstance(new, list)):
        return old == new
    now = {name: (index, kind, default) for index, (name, kind, default) in enumerate(new)}
    for index, (name, kind, default) in enumerate(old):
        if name not in now:
            return False
        new_index, new_kind, new_default = now.pop(name)
        by_name = kind == "KEYWORD_ONLY" and new_kind in (kind, "POSITIONAL_OR_KEYWORD")
        if not (by_name or (new_index, new_kind) == (index, kind)):
            return False
        if default not in (None, new_default):
            return False
    return all(default or kind.startswith("VAR") for _, kind, default in now.values())


def flags(command):
    """Each flag, and each of its choices as --flag=choice."""
    found = []
    for flag, choices in re.findall(r"(?m)^  (--[\w-]+)(?: \{(.*?)\})?", printed(f"{command} -h")):
        found += [flag, *(f"{flag}={choice}" for choice in choices.split(",") if choice)]
    return found


def keys(value, path=""):
    """Such as groups.name. Keys that are numbers are data, and not names."""
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    named = {k: v for k, v in value.items() if k[0].isalpha()} if isinstance(value, dict) else {}
    return {key for k, v in named.items() for key in (path + k, *keys(v, f"{path}{k}."))}


def config_keys(choices):
    """Each command takes one choice from every group, since composing is slow."""
    groups = [list(group) for _, group in groupby(choices, lambda choice: choice.split("=")[0])]
    lines = (" ".join(together) for together in zip_longest(*groups, fillvalue=""))
    return keys([yaml.safe_load(printed(f"train {line} --cfg job")) for line in lines])


def outputs(folder):
    """The keys of what each command prints, and of what a run leaves."""
    with contextlib.chdir(folder):
        write_text(Path("text.txt"))
        Path("tree.conllu").write_text(conllu(NEAR, FAR))
        printed(TRAIN)
        run = min(Path("sweep").glob("*mha*"))
        summary = json.loads((run / "summary.json").read_text())
        Path("failed").mkdir()
        Path("failed/config.yaml").write_bytes((run / "config.yaml").read_bytes())
        Path("failed/summary.json").write_text(json.dumps(summary | {"status": "failed"}))
        found = {
            "summary.json": keys(summary),
            "metrics.csv": set((run / "metrics.csv").read_text().splitlines()[0].split(",")),
        }
        for command, arguments in COMMANDS.items():
            line = f"{command} {arguments} --json".replace("MODEL", str(run))
            found[command] = keys(json.loads(printed(line)))
    return found


def test_documented_names_take_the_same_arguments():
    now, old = exports(), RELEASED["exports"]
    assert {name: now[name] for name in old if not accepts_old_calls(old[name], now[name])} == {}


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, c=2, **more: 0, True),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (property(), False),
    ],
)
def test_a_signature_may_only_gain_options(new, accepted):
    assert accepts_old_calls(parameters(lambda a, b=1, *, c=2: 0), parameters(new)) is accepted


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_have_their_flags(command):
    assert set(RELEASED["flags"][command]) - set(flags(command)) == set()


def test_every_group_choice_and_config_key_remains():
    assert set(RELEASED["config_keys"]) - config_keys(RELEASED["choices"]) == set()


def test_json_keys_and_metric_columns_remain(tmp_path):
    now = outputs(tmp_path)
    lost = [(name, k) for name, old in RELEASED["outputs"].items() for k in set(old) - now[name]]
    assert lost == []


if __name__ == "__main__":
    choices = sorted(f"{file.parent.name}={file.stem}" for file in ROOT.glob("conf/*/*.yaml"))
    with tempfile.TemporaryDirectory() as scratch:
        record = {
            "exports": exports(),
            "flags": {command: flags(command) for command in COMMANDS},
            "choices": choices,
            "config_keys": config_keys(choices),
            "outputs": outputs(scratch),
        }
    Path(sys.argv[1]).write_text(
        yaml.safe_dump(
            json.loads(json.dumps(record, default=sorted)), default_flow_style=None, width=100
        )
    )
