"""A run's folder: config.yaml, metrics.csv, summary.json and the lock that guards them."""

import csv
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from headlab.errors import UserError
from headlab.files import write_text

from .settings import Settings, flatten

COLUMNS = (
    *("step", "tokens", "train/loss", "val/loss", "val/bpb", "train/lr", "train/grad_norm"),
    *("train/tokens_per_second", "train/tflops", "gpu/utilisation", "gpu/peak_memory_gib"),
)
RUN_FILES = ("config.yaml", "metrics.csv", "summary.json", "last.ckpt", "best.ckpt")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def holds_run(self) -> bool:
        return any((self.path / name).exists() for name in RUN_FILES)

    def refuse_overwrite(self) -> None:
        if self.holds_run():
            raise UserError(
                f"{self.path} already holds a run. Give another out=, "
                f"or go on with it: resume={self.path}"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases it when the process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another process is writing {self.path}. Wait for it, or end it"
            ) from None
        with held:
            yield

    def read_settings(self) -> dict[str, Any]:
        file = self.path / "config.yaml"
        if not file.is_file():
            raise UserError(
                f"{self.path} holds no run to go on with: it has no config.yaml. "
                "A sweep goes on by its own command and out=; init= starts from weights alone"
            )
        try:
            saved = yaml.safe_load(file.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{file} is damaged: {error}") from None
        if not isinstance(saved, dict) or "attn" not in saved:
            raise UserError(f"{file} does not hold the settings of a headlab run")
        return flatten(saved)

    def write_settings(self, settings: Settings) -> None:
        text = yaml.safe_dump(asdict(settings), sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def read_summary(self) -> dict[str, Any]:
        file = self.path / "summary.json"
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except ValueError as error:
            raise UserError(f"{file} is damaged ({error}). Remove it, and resume the run") from None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which are about to be trained again, and any torn row."""
        file = self.path / "metrics.csv"
        text = file.read_text("utf-8-sig", "replace") if file.exists() else ""
        rows = csv.DictReader(text.splitlines())
        whole = [row for row in rows if None not in row.values() and any(row.values())]
        if not set(rows.fieldnames or ()) <= set(COLUMNS) or not all(
            row.get("step", "").isdecimal() for row in whole
        ):
            raise UserError(f"{file} is not as headlab wrote it. Restore it, or move it away")
        kept = [
            [row.get(name, "") for name in COLUMNS] for row in whole if int(row["step"]) <= step
        ]
        write_text(file, "".join(",".join(row) + "\n" for row in [list(COLUMNS), *kept]))

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.csv").open("a", newline="") as file:
            csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)
