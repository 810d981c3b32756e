"""What the sections share."""

import csv
import gc
import io
import json
import runpy
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from headlab.devices import has_bf16
from headlab.model import GPT, ModelConfig

ROOT = Path(__file__).parents[2]
TARGET = "a target for one H100, not a measurement"
TINY_RUN = ["model.layers=1", "model.width=48", "model.context=32", "tokenizer=bytes"]
TINY_RUN += ["data.val_fraction=0.0005", "data.allow_overlap=true"]  # so little may be boilerplate


class Figure(NamedTuple):
    name: str
    value: float | str | None
    unit: str = ""
    source: str = "measured"


Figures = Iterator[Figure]


@dataclass(frozen=True)
class Setup:
    device: str
    folder: Path  # for scratch files
    warm_up: bool = False  # run only what is compiled, to fill the compiler's cache

    @property
    def tiny(self) -> bool:
        return self.device == "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """What `sample` would take."""
        return torch.bfloat16 if has_bf16(self.device) else torch.float32

    @torch.no_grad()
    def random_model(self, config: ModelConfig) -> GPT:
        """Made on the device, since seeding a billion weights on the CPU would take long."""
        with torch.device(self.device):
            model = GPT(config, seed=None)
        for weight in model.parameters():
            weight.normal_(0 if weight.ndim > 1 else 1, 0.02)
        return model.eval()

    def train(self, name: str, *overrides: str) -> dict[str, Any]:
        """Run train.py in the folder of this name, or resume it there. Returns its summary."""
        out = self.folder / name
        where = f"{'resume' if out.exists() else 'out'}={out}"
        devices = f"trainer.accelerator={self.device}", "trainer.devices=1"
        print(run_script("train.py", where, *devices, "wandb.mode=disabled", *overrides))
        gc.collect()  # the Trainer's cycles hold the card's memory
        return dict(json.loads((out / "summary.json").read_text()))

    def column(self, name: str, title: str) -> list[float]:
        with (self.folder / name / "metrics.csv").open() as file:
            return [float(row[title]) for row in csv.DictReader(file) if row.get(title)]


def run_script(name: str, *arguments: str) -> str:
    """Its output. In this process, which saves importing Lightning for each run."""
    sys.argv = [name, *arguments]
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / name), run_name="__main__")
    return output.getvalue()


def missing(*packages: str) -> list[Figure]:
    absent = (package for package in packages if not find_spec(package))
    return [Figure(package, "not installed", source="not measured") for package in absent]
