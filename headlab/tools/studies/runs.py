"""Finding run folders and reading what they hold."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from headlab.errors import UserError
from headlab.run_folder import INCIDENTAL, RunFolder, find_run_folders
from headlab.training.schedule import learning_rate
from headlab.wording import short_path

NOT_SETTINGS = (*INCIDENTAL, "seed", "train.eval_tokens")
NUMBERS = ("train.lr", "heads", "kv_heads", "head_dim", "model.width", "model.context")
LR_KEYS = ("train.lr", "optimizer.base_lr")  # the second acts only through the first
RESULTS = ("val_loss", "val_bpb", "params", "tokens", "kv_elements_per_token")
OVERFIT_RISE = 0.05  # nats above its best, for a run that has read its text more than once
MANY_PASSES, OVERFIT_GAP = 4, 0.5  # or so many passes, and so many nats above the training loss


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
            if key not in LR_KEYS and not key.startswith(NOT_SETTINGS)
        }
        if found.get("attn.kind") in ("mha", "gqa", "mqa"):  # attn=gqa kv_heads=1 is MQA
            heads, kv_heads = found.get("heads"), found.get("kv_heads")
            found["attn.kind"] = "mha" if kv_heads == heads else "mqa" if kv_heads == 1 else "gqa"
        return found

    def section(self, name: str) -> dict[str, Any]:
        pairs = (key.partition(".") for key in self.config)
        return {key: self.config[f"{name}.{key}"] for head, _, key in pairs if head == name and key}

    @property
    def validates_whole(self) -> bool:
        """Whether every validation read the text that the last one did."""
        return bool(self.summary.get("val_tokens", 0) <= self.config.get("train.eval_tokens", 0))

    @property
    def overfits(self) -> bool:
        passes, last = self.summary.get("passes") or 0, self.summary["val_loss"]
        if passes <= 1:
            return False
        curve = list(self.curve("val/loss").values())[: None if self.validates_whole else -1]
        trained = list(self.curve("train/loss").values())[-3:] or [last]
        rose = bool(curve) and curve[-1] > min(curve) + OVERFIT_RISE
        return rose or (passes > MANY_PASSES and last > max(trained) + OVERFIT_GAP)

    @property
    def left_schedule(self) -> bool:
        """Whether its logged rates are not its settings', as after resuming with more steps."""
        train = SimpleNamespace(**self.section("train"))
        return bool(self.config.get("resume")) and any(
            not math.isclose(rate, learning_rate(train, step), rel_tol=1e-4)
            for step, rate in self.curve("train/lr", by="step").items()
        )

    def curve(self, column: str, by: str = "tokens") -> dict[int, float]:
        """A column of metrics.csv by tokens trained on. Empty if it cannot be read."""
        try:
            rows = [row for row in RunFolder(self.folder).read_metrics() if row.get(column)]
            return {int(float(row[by])): float(row[column]) for row in rows}
        except (OSError, ValueError, KeyError):
            return {}


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Every run in or under the folders, once, however many paths lead to it."""
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            state = "is a file" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {state}. Give the folder of a run or of a sweep")
        found = find_run_folders(folder.absolute())
        if not found:
            raise UserError(
                f"{folder} holds no runs: a run is a folder with config.yaml and summary.json. "
                "Give the `out` folder of a run or of a sweep"
            )
        for run in found:
            if run.path.resolve() not in runs:
                runs[run.path.resolve()] = read_run(run)
    return list(runs.values())


def read_run(folder: RunFolder) -> Run:
    try:
        config, summary = folder.read_settings(), folder.read_summary()
    except UserError as error:
        return Run(folder.path, {}, {}, str(error).replace(f"{folder.path}/", ""))
    if not isinstance(config.get("seed"), int):
        return Run(folder.path, {}, {}, "config.yaml has no seed")
    for key in NUMBERS:
        if not isinstance(config.get(key), int | float | None):
            return Run(folder.path, {}, {}, f"config.yaml has {key}: {config[key]}, not a number")
    # As text, since groups are found by hashing their settings.
    config |= {k: json.dumps(v, default=str) for k, v in config.items() if isinstance(v, list)}
    return Run(
        folder.path,
        config,
        summary,
        problem_of(summary) if summary else "summary.json cannot be read",
    )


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
