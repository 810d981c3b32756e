"""Finding run folders, reading what they hold, and sorting them by what they are for."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from headlab import checkpoint, migrate
from headlab.errors import UserError
from headlab.plugins import load_plugins
from headlab.run_folder import RunFolder
from headlab.training.schedule import learning_rate
from headlab.training.settings import is_layout_key
from headlab.wording import short_path

from .plan import FILE, LONGER

MODEL_SIZES = ("model.width", "model.layers", "model.context")
NUMBERS = ("seed", "train.lr", "heads", "head_dim", *MODEL_SIZES)
RESULTS = ("val_loss", "val_bpb", "params", "tokens", "kv_cache_bytes")
CLEAR_RISE = 0.05  # nats. The validation loss of a trained model wanders by less
MANY_PASSES, OVERFIT_GAP = 4, 0.5  # passes over the text, and nats above the training loss


@dataclass(eq=False)
class Run:
    folder: Path
    config: dict[str, Any]  # with dotted keys, as they are typed
    summary: dict[str, Any]
    problem: str = ""  # why it has no result

    def __post_init__(self) -> None:
        config = self.config  # empty if it cannot be read
        self.seed, self.lr = config.get("seed", 0), config.get("train.lr", 0)
        self.study = config.get("study")
        self.task = config.get("data.task")  # recall or swaps, and None for text

    def __str__(self) -> str:
        return short_path(self.folder)

    @cached_property
    def shape(self) -> dict[str, Any]:
        """Its layout and size."""
        return {k: v for k, v in self.config.items() if is_layout_key(k) or k in MODEL_SIZES}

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
    names = {path.name for path in folder.glob("*")}
    if "config.yaml" in names and names & {"summary.json", "metrics.csv"}:
        yield folder
    elif folder.resolve() not in above:  # a link may lead back up
        for child in sorted(folder.glob("[!.]*")):
            yield from run_folders(child, [*above, folder.resolve()])


def sort_runs(runs: list[Run]) -> tuple[list[Run], list[Run], dict[Path, Run]]:
    """Those to compare, and beside them the runs of recall and the longer ones, by folder."""
    folders = {each / LONGER for each in {r.folder.parent for r in runs} if (each / FILE).exists()}
    longer = {run.folder: run for run in runs if run.folder.parent in folders}
    recall = [run for run in runs if run.task == "recall"]
    main = [run for run in runs if run.task != "recall" and run.folder not in longer]
    if not any(run.config for run in main):
        main, recall = runs, []

    texts = {run.summary.get("val_hash"): run for run in main if not run.problem}
    if not texts:
        listed = "".join(f"\n  {run}: {run.problem}" for run in main)
        raise UserError(
            "no run has finished with a result, so there is no decision. Resume those that "
            f"stopped. For any that diverged, give a lower train.lr and a new out=:{listed}"
        )
    if len(texts) > 1:
        listed = "".join(f"\n  text {digest}: {run}" for digest, run in texts.items())
        raise UserError(
            "these runs were validated on different text, so their losses cannot be ranked. "
            f"Compare each set alone, or train with one data.val_path. One run of each:{listed}"
        )
    if len({run.config.get("data.key_tokens") for run in recall}) > 1:
        raise UserError(
            "the runs of data=recall differ in data.key_tokens, so their capacities cannot be "
            "ranked. Compare each set alone"
        )
    return main, recall, longer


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
    status, error = summary.get("status"), summary.get("error")
    if status != "finished":
        return f"{status}: {error}".partition("\n")[0] if error else str(status)
    for key in RESULTS:
        value = summary.get(key)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            return f"failed: its {key} is {value}"
    if config.get("data.task"):  # not to learn it is a result
        return ""
    began, ended = summary["initial_loss"], summary["val_loss"]
    # A new model has far to fall. A fine-tune may begin at its best, and end a little above it.
    if began and ended > began + (CLEAR_RISE if config.get("init") else 0):
        return f"diverged: its loss rose from {began:.4g} to {ended:.4g}"
    return ""
