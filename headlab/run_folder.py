"""The one reader and writer of a run's folder: config.yaml, metrics.csv and summary.json."""

import csv
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from headlab.errors import UserError
from headlab.files import write_text
from headlab.wording import quote

COLUMNS = (
    *("step", "tokens", "train/loss", "val/loss", "val/bpb", "train/lr", "train/grad_norm"),
    *("train/tokens_per_second", "train/tflops", "gpu/utilisation", "gpu/peak_memory_gib"),
    "train/mfu",
)
MOST_RUNS = 1000  # in one sweep's folder
RUN_FILES = ("config.yaml", "metrics.csv", "summary.json", "last.ckpt", "best.ckpt")
# Keys that begin so change where a run goes, what it logs or how fast it is, not what it learns.
INCIDENTAL = (
    *("out", "resume", "on_existing", "study", "experiment", "layout", "compile", "wandb."),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("train.log_every", "train.eval_every", "train.save_every", "train.stop_after"),
    *("train.micro_batch_size", "train.activation_checkpointing"),
)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"train": {"lr": 1}} becomes {"train.lr": 1}."""
    flat = {}
    for key, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value})
    return flat


def read_mapping(path: Path, parse: Callable[[bytes], Any] = yaml.safe_load) -> dict[str, Any]:
    try:
        contents = parse(path.read_bytes())
        if isinstance(contents, dict):
            return flatten(contents) if parse is yaml.safe_load else contents
        cause = "it holds no keys"
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())[:120]
    raise UserError(f"{path} is damaged ({cause})")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in RUN_FILES)

    def refuse_overwrite(self) -> None:
        if self.holds_run():
            raise UserError(
                f"{self.path} already holds a run. Give another out=, "
                f"or resume it: {quote(f'resume={self.path}')}, or add on_existing=resume"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases it when the process ends, however that happens."""
        is_new, file = not self.path.exists(), self.path / ".lock"
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(file).acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another process is writing {self.path}. Wait for it, or end it"
            ) from None
        try:
            with held:
                yield
        finally:
            if is_new and set(self.path.glob("*")) <= {file}:  # it was refused before it began
                shutil.rmtree(self.path, ignore_errors=True)

    def read_settings(self) -> dict[str, Any]:
        """With dotted keys, as they are typed."""
        return read_mapping(self.path / "config.yaml")

    def write_settings(self, nested: Mapping[str, Any]) -> None:
        text = yaml.safe_dump(nested, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def read_summary(self) -> dict[str, Any]:
        """Empty before the run has started."""
        file = self.path / "summary.json"
        try:
            return read_mapping(file, json.loads) if file.exists() else {}
        except UserError as error:
            raise UserError(f"{error}. Remove it, and resume the run") from None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def read_metrics(self) -> list[dict[str, str]]:
        """The rows, less one that a kill has torn."""
        file = self.path / "metrics.csv"
        text = file.read_text("utf-8-sig", "replace") if file.exists() else ""
        reader = csv.DictReader(text.splitlines())
        try:
            rows = [row for row in reader if None not in row.values() and any(row.values())]
            known = set(reader.fieldnames or ()) <= set(COLUMNS)
            if known and all(row.get("step", "").isdecimal() for row in rows):
                return rows
        except csv.Error:
            pass
        raise UserError(f"{file} is not as headlab wrote it. Restore it, or move it away")

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.csv").open("a", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
            if not file.tell():
                writer.writeheader()
            writer.writerow(row)
