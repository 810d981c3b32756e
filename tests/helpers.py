import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from headlab import devices
from headlab.model import GPT, Layout, ModelConfig, RopeScaling, kinds
from headlab.plugins import load, load_plugins

ROOT = Path(__file__).parent.parent

needs_gcc = pytest.mark.skipif(
    (sys.platform != "linux" or not shutil.which("gcc")) and os.environ.get("CI") != "true",
    reason="the C step needs Linux and gcc",
)

KINDS = {"mha": "mha", "gqa": "gqa-kv2", "mqa": "mqa", "mla": "mla-c12-r4"}
# With options. The windows are far shorter than the tests' texts.
LAYOUTS = {
    "window-mix": "gqa-window6-full_every2",
    "shared": "gqa-share2",
    "shared-window-norm-gate": "gqa-share2-window3-qk_norm-gate",
    "conv-sink": "gqa-conv4-sink-window5+gqa-sink",
    "mla-options": "mla-c12-r4-window5-share2-qk_norm-gate-conv3-sink",
}
# The config's fields that only imported models set
IMPORTED = {"rope_scaling": RopeScaling(8.0, 1.0, 4.0, 64), "rope_features": 6, "qkv_bias": True}
# The shared tests take every registered kind, those of your own HEADLAB_PLUGINS too.
PLUGINS = [ROOT / "tests/kinds.py", ROOT / "examples/custom_attention.py"]
for plugin in PLUGINS:
    load(plugin)
load_plugins()
OWN_KINDS = sorted({*kinds.FILES, *kinds.KINDS} - {"grouped", "latent"})
ALL_KINDS = [*KINDS, *LAYOUTS, *OWN_KINDS]


def small_config(kind="gqa", **changes):
    """`kind` is a key of KINDS or LAYOUTS, or any layout's name. `changes` override it."""
    shape = {"vocab_size": 257, "context": 32, "layers": 2, "width": 32, "mlp_width": 48}
    layout = Layout.parse((KINDS | LAYOUTS).get(kind, kind), 32, 8, kv_heads=2, head_dim=8)
    return ModelConfig(**shape | vars(layout) | changes)


def random_model(kind="gqa", seed=0, **changes):
    """Weights large enough that attention is far from flat, with no norm or bias at its default."""
    model = GPT(small_config(kind, **changes), seed=None)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.25 * noise + name.endswith("norm.weight"))
    return model.eval()


def random_ids(*shape, seed=0, high=256):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def fake_cards(monkeypatch, count, major=9, memory=80 * 2**30):
    """For code that asks about cards and runs nothing on them."""
    card = SimpleNamespace(major=major, total_memory=memory)
    monkeypatch.setattr(devices, "cuda_cards", lambda: count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (major, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None: card)


def python(*arguments, cwd=ROOT, ok=True, env=None, timeout=600):
    """Run Python as a user would. `ok=False` expects a refusal with no traceback."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (result.returncode == 0) == ok, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_main(command, monkeypatch, capsys, *arguments):
    """A command's standard output."""
    monkeypatch.setattr(sys, "argv", ["headlab", *map(str, arguments)])
    capsys.readouterr()
    command.main()
    return capsys.readouterr().out


def wandb_records(run_dir):
    """The records of one wandb/offline-run-* folder, as W&B's own tool reads them."""
    from wandb.util import get_core_path

    # This is what `wandb leet inspect` runs, after a second of imports.
    (log,) = run_dir.glob("*.wandb")
    flags = "--no-observability", "--json", "--run-file", log, run_dir.parent
    lines = subprocess.check_output([get_core_path(), "leet", "inspect", *flags]).splitlines()
    return [json.loads(line) for line in lines]
