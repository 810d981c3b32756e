"""One run, checked and ready to start."""

from dataclasses import dataclass, field
from pathlib import Path

from headlab.model import ModelConfig
from headlab.run_folder import RunFolder

from .hardware import Hardware
from .settings import Settings

VOCAB_SIZES = {"gpt2": 50_257, "bytes": 257}  # for planning; other tokenizers have a setting


@dataclass(frozen=True)
class Job:
    settings: Settings
    config: ModelConfig  # as planned: the tokenizer may yet change its vocabulary
    command: list[str]  # the arguments as typed
    overrides: list[str]  # this run's share of them
    hardware: Hardware
    local: bool = True  # if not, `hardware` is chosen on the cluster's node that runs the job
    sweep: Path | None = None  # the sweep's folder
    swept: dict[str, str] = field(default_factory=dict)  # this run's value of each key that varies
    workers: int = 1  # runs that train at the same time

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(str(self.settings.out)))

    @property
    def status(self) -> str | None:
        return self.folder.read_summary().get("status")

    @property
    def may_resume(self) -> bool:
        return bool(self.settings.resume or self.sweep) or self.settings.on_existing == "resume"

    @property
    def last_step(self) -> int:
        train = self.settings.train
        return min(train.steps, train.stop_after or train.steps)

    @property
    def rows_at_once(self) -> int:
        """On one device, in a validation."""
        return self.settings.train.batch_size // self.hardware.pieces

    @property
    def tokens_per_step(self) -> int:
        return self.settings.train.batch_size * self.settings.model.context
