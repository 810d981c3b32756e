"""Finding run folders and reading what they hold."""

import csv
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from headlab.errors import UserError
from headlab.wording import short_path

# These change where a run goes, what it logs or how fast it is, and not what it learns.
NOT_SETTINGS = {
    *("seed", "out", "resume", "study", "experiment", "compile", "wandb"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("train.eval_every", "train.eval_tokens", "train.save_every", "train.log_every"),
    *("train.stop_after", "train.micro_batch_size", "train.activation_checkpointing"),
}
LR_KEYS = ("train.lr", "optimizer.base_lr")  # the second acts only through the first
RESULTS = ("val_loss", "val_bpb", "params", "tokens", "kv_elements_per_token")


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    config: dict[str, Any]  # with dotted keys, as they are typed
    summary: dict[str, Any]
    problem: str | None  # why it has no result

    def __str__(self) -> str:
        return short_path(self.folder)

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def lr(self) -> float:
        return float(self.config.get("train.lr") or 0)

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the result, apart from the seed and the learning rate."""
        found = {
            key: value
            for key, value in self.config.items()
            if key not in LR_KEYS and not {key, key.split(".")[0]} & NOT_SETTINGS
        }
        if found.get("attn.kind") in ("mha", "gqa", "mqa"):  # attn=gqa kv_heads=1 is MQA
            heads, kv_heads = found.get("heads"), found.get("kv_heads")
            found["attn.kind"] = "mha" if kv_heads == heads else "mqa" if kv_heads == 1 else "gqa"
        return found

    def section(self, name: str) -> dict[str, Any]:
        pairs = (key.partition(".") for key in self.config)
        return {key: self.config[f"{name}.{key}"] for head, _, key in pairs if head == name and key}

    def curve(self, column: str) -> dict[int, float]:
        """A column of metrics.csv by tokens trained on. Empty if it cannot be read."""
        try:
            with (self.folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
                rows = [row for row in csv.DictReader(file) if row.get(column)]
            return {int(float(row["tokens"])): float(row[column]) for row in rows}
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            return {}


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Every run in or under the folders, once, however many paths lead to it."""
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            state = "is a file" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {state}. Give the folder of a run or of a sweep")
        found = run_folders(folder.absolute())
        if not found:
            raise UserError(
                f"{folder} holds no runs: a run is a folder with config.yaml and summary.json. "
                "Give the `out` folder of a run or of a sweep"
            )
        for path in found:
            if path.resolve() not in runs:
                runs[path.resolve()] = read_run(path)
    return list(runs.values())


def run_folders(top: Path) -> list[Path]:
    found, seen = [], set()
    for name, children, files in os.walk(top, followlinks=True):
        folder = Path(name)
        is_run = "config.yaml" in files and {"summary.json", "metrics.csv"} & set(files)
        if is_run:
            found.append(folder)
        done = is_run or folder.resolve() in seen  # a link may lead back up
        seen.add(folder.resolve())
        children[:] = sorted(c for c in children if not (done or c == "wandb" or c[0] == "."))
    return found


def read_run(folder: Path) -> Run:
    try:
        config = flatten(read_mapping(folder / "config.yaml", yaml.safe_load))
        summary = read_mapping(folder / "summary.json", json.loads)
    except UserError as error:
        return Run(folder, {}, {}, str(error))
    if not isinstance(config.get("seed"), int):
        return Run(folder, {}, {}, "config.yaml has no seed")
    return Run(folder, config, summary, problem_of(summary))


def read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        contents = parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path.name} cannot be read ({error.strerror})") from error
    except (ValueError, yaml.YAMLError):
        contents = None
    if not isinstance(contents, dict):
        raise UserError(f"{path.name} is damaged")
    return contents


def problem_of(summary: Mapping[str, Any]) -> str | None:
    status = summary.get("status", "finished")
    if status != "finished":
        cause = str(summary.get("error") or "").strip().partition("\n")[0]
        return f"{status}: {cause}" if cause else str(status)
    for key in RESULTS:
        value = summary.get(key)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            return f"its {key} is {'missing' if value is None else repr(value)}"
    return None


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = json.dumps(value) if isinstance(value, list) else value
    return flat
