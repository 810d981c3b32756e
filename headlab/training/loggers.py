"""Where the metrics go: metrics.csv and the terminal. Each comes after the step's save."""

import sys
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from tqdm import tqdm

from headlab.run_folder import RunFolder

from .callbacks import StepCallback, is_logged
from .module import LanguageModel


class LogMetrics(StepCallback):
    """Hands each logger one row for a step, with its validation."""

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        if is_logged(trainer):
            for logger in trainer.loggers:
                logger.log_metrics(dict(module.metrics), trainer.global_step)


class MetricsFile(Logger):
    """metrics.csv. Lightning's CSVLogger starts a new file when a run resumes."""

    name = version = ""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if "train/loss" in metrics:  # and not a row of another callback's
            self.folder.append_metrics(metrics)


class ProgressLine(StepCallback):
    """A bar on a terminal, and a line at each validation."""

    bar: "tqdm[Any] | None" = None
    rate = ""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = tqdm(
            total=module.settings.train.steps,
            initial=trainer.global_step,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left",
            disable=None if trainer.is_global_zero else True,  # None: unless on a terminal
            leave=False,
        )

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        metrics, step = module.metrics, trainer.global_step
        if self.bar is None or not trainer.is_global_zero:
            return
        if speed := metrics.get("train/tokens_per_second"):
            left = (module.settings.train.steps - step) * module.tokens_per_step / speed
            self.rate, self.left = f", {speed:,.0f} tokens/s", tqdm.format_interval(left)
        status = f"loss {metrics['train/loss']:.3f}{self.rate}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if "val/loss" in metrics:
            status += f", {self.left} left" if self.rate else ""
            self.bar.write(f"step {step:,}: validation {metrics['val/loss']:.4f}, {status}")
            sys.stdout.flush()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_exception = on_train_end  # type: ignore[assignment]
