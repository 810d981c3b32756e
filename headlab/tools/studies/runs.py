"""Finding run folders and reading what they hold."""

import json
import math
from collections.abc import Iterator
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
CLEAR_RISE = 0.05  # nats. The validation loss of a trained model wanders by less
MANY_PASSES, OVERFIT_GAP = 4, 0.5  # passes over the text, and nats above the training loss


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

    def section(self, name: str) -> dict[str, Any]:
        """The settings that begin with `name`, such as "train.", without it."""
        return {k.removeprefix(name): v for k, v in self.config.items() if k.startswith(name)}

    def curve(self, column: str, by: str = "tokens") -> dict[int, float]:
        """A column of metrics.csv, such as val/loss or val_loss. Empty if it cannot be read."""
        column = column.replace("_", "/")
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
        rose = losses[-1] > min(losses) + CLEAR_RISE
        return rose or (passes > MANY_PASSES and last > max(trained) + OVERFIT_GAP)

    @property
    def left_schedule(self) -> bool:
        """Whether its logged rates are not its settings', as after resuming with more steps."""
        if not self.config.get("resume"):
            return False
        train = SimpleNamespace(**self.section("train."))
        return any(
            not math.isclose(rate, learning_rate(train, step), rel_tol=1e-4)
            for step, rate in self.curve("train/lr", by="step").items()
        )


def find_runs(folders: list[Path]) -> list[Run]:
    """Every run in or under the folders, once, however many paths lead to it."""
    load_plugins()
    paths: dict[Path, Path] = {}
    for folder in folders:
        found = list(run_folders(folder.absolute(), []))
        if not found:
            raise UserError(
                f"{folder} {'holds no runs' if folder.exists() else 'does not exist'}. "
                "Give the `out` folder of a run or of a sweep"
            )
        for path in found:
            paths.setdefault(path.resolve(), path)
    return list(map(read_run, paths.values()))


def run_folders(folder: Path, above: list[Path]) -> Iterator[Path]:
    children = {path.name: path for path in sorted(folder.glob("[!.]*"))}
    if "config.yaml" in children and children.keys() & {"summary.json", "metrics.csv"}:
        yield folder
    elif folder.resolve() not in above:  # a link may lead back up
        for child in children.values():
            yield from run_folders(child, [*above, folder.resolve()])


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    try:
        config, summary = migrate.run_settings(folder.read_settings()), folder.read_summary()
        if not summary:
            raise UserError("summary.json cannot be read")
        for key in NUMBERS:
            if not isinstance(config.get(key), int | float):
                raise UserError(f"config.yaml has no number for {key}")
    except UserError as error:
        return Run(path, {}, {}, str(error).replace(f"{path}/", ""))
    if summary.get("initial_loss") is None:
        model = None
        with suppress(OSError, ValueError):
            model = checkpoint.describe(path / "last.ckpt")[0]
        config, summary = migrate.run_results(config, summary, model)
    # Lists become text, since groups are found by hashing their settings.
    config |= {k: json.dumps(v, default=str) for k, v in config.items() if isinstance(v, list)}
    return Run(path, config, summary, problem_of(config, summary))


def problem_of(config: dict[str, Any], summary: dict[str, Any]) -> str:
    status = str(summary.get("status"))
    if status != "finished":
        cause = str(summary.get("error") or "").partition("\n")[0]
        return f"{status}: {cause}" if cause else status
    for key in RESULTS:
        value = summary.get(key)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            return f"failed: its {key} is {value}"
    began, ended = summary["initial_loss"], summary["val_loss"]
    # A new model has far to fall. A fine-tune may begin at its best, and end a little above it.
    if began and ended > began + (CLEAR_RISE if config.get("init") else 0):
        return f"diverged: its loss rose from {began:.4g} to {ended:.4g}"
    return ""
