"""Finding run folders and reading what they hold."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from headlab import checkpoint, migrate
from headlab.errors import UserError
from headlab.plugins import load_plugins
from headlab.run_folder import RunFolder
from headlab.training.schedule import learning_rate
from headlab.wording import short_path

NUMBERS = ("seed", "train.lr", "heads", "head_dim", "model.width", "model.layers", "model.context")
RESULTS = ("val_loss", "val_bpb", "params", "tokens", "kv_cache_bytes")
OVERFIT_RISE = 0.05  # nats above its best, for a run that has read its text more than once
MANY_PASSES, OVERFIT_GAP = 4, 0.5  # or so many passes, and so many nats above the training loss


@dataclass(eq=False)
class Run:
    folder: Path
    config: dict[str, Any]  # with dotted keys, as they are typed
    summary: dict[str, Any]
    problem: str = ""  # why it has no result

    def __str__(self) -> str:
        return short_path(self.folder)

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def lr(self) -> float:
        return float(self.config["train.lr"])

    @property
    def failed(self) -> bool:
        """Unlike a pause or a kill, a failure may be the fault of the run's settings."""
        return self.problem.startswith(("failed", "diverged"))

    def section(self, name: str) -> dict[str, Any]:
        """The settings that begin with `name`, such as "train.", without it."""
        return {k.removeprefix(name): v for k, v in self.config.items() if k.startswith(name)}

    def curve(self, column: str, by: str = "tokens") -> dict[int, float]:
        """A column of metrics.csv by tokens trained on. Empty if it cannot be read."""
        try:
            rows = RunFolder(self.folder).read_metrics()
            return {int(row[by]): float(row[column]) for row in rows if row.get(column)}
        except (OSError, ValueError, KeyError):
            return {}

    def validation_curve(self, column: str = "val/loss") -> dict[int, float]:
        """Without the last point if that alone read the whole validation text."""
        curve = self.curve(column)
        if curve and self.summary.get("val_tokens", 0) > self.config.get("train.eval_tokens", 0):
            curve.popitem()
        return curve

    @property
    def overfits(self) -> bool:
        passes, last = self.summary.get("passes", 0), self.summary["val_loss"]
        if passes <= 1:
            return False
        losses = list(self.validation_curve().values()) or [last]
        trained = list(self.curve("train/loss").values())[-3:] or [last]
        rose = losses[-1] > min(losses) + OVERFIT_RISE
        return rose or (passes > MANY_PASSES and last > max(trained) + OVERFIT_GAP)

    @property
    def left_schedule(self) -> bool:
        """Whether its logged rates are not its settings', as after resuming with more steps."""
        train = SimpleNamespace(**self.section("train."))
        return bool(self.config.get("resume")) and any(
            not math.isclose(rate, learning_rate(train, step), rel_tol=1e-4)
            for step, rate in self.curve("train/lr", by="step").items()
        )


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Every run in or under the folders, once, however many paths lead to it."""
    load_plugins()
    runs: dict[Path, RunFolder] = {}
    for folder in folders:
        found = find_run_folders(folder.absolute())
        if not found:
            raise UserError(
                f"{folder} {'holds no runs' if folder.exists() else 'does not exist'}. "
                "Give the `out` folder of a run or of a sweep"
            )
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    return [read_run(run) for run in runs.values()]


def read_run(folder: RunFolder) -> Run:
    try:
        config, summary = migrate.run_settings(folder.read_settings()), folder.read_summary()
        if not summary:
            raise UserError("summary.json cannot be read")
        for key in NUMBERS:
            if not isinstance(config.get(key), int | float):
                raise UserError(f"config.yaml has no number for {key}")
    except UserError as error:
        return Run(folder.path, {}, {}, str(error).replace(f"{folder.path}/", ""))
    if summary.get("initial_loss") is None:
        model = None
        with suppress(OSError, ValueError):
            model = checkpoint.read_config(folder.path / "last.ckpt")
        config, summary = migrate.run_results(config, summary, model)
    # Lists become text, since groups are found by hashing their settings.
    config |= {k: json.dumps(v, default=str) for k, v in config.items() if isinstance(v, list)}
    return Run(folder.path, config, summary, problem_of(summary))


def problem_of(summary: dict[str, Any]) -> str:
    status = str(summary.get("status"))
    if status != "finished":
        cause = str(summary.get("error") or "").partition("\n")[0]
        return f"{status}: {cause}" if cause else status
    for key in RESULTS:
        value = summary.get(key)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            return f"failed: its {key} is {value}"
    began, ended = summary["initial_loss"], summary["val_loss"]
    if began and ended > began:
        return f"diverged: its loss rose from {began:.4g} to {ended:.4g}"
    return ""


def find_run_folders(top: Path) -> list[RunFolder]:
    found, seen = [], set()
    for name, children, files in os.walk(top, followlinks=True):
        folder = Path(name)
        is_run = "config.yaml" in files and {"summary.json", "metrics.csv"} & set(files)
        if is_run:
            found.append(RunFolder(folder))
        done = is_run or folder.resolve() in seen  # a link may lead back up
        seen.add(folder.resolve())
        children[:] = sorted(c for c in children if not (done or c == "wandb" or c[0] == "."))
    return found
