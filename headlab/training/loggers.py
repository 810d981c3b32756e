"""Where a step's metrics go: metrics.csv, Lightning's loggers and the terminal."""

import sys
from typing import Any

from lightning.pytorch import Trainer
from tqdm import tqdm

from .callbacks import StepCallback
from .module import LanguageModel


class LogMetrics(StepCallback):
    """One row for a step and its validation. Lightning's CSVLogger starts over on resuming."""

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        if module.is_logged and trainer.is_global_zero:
            module.job.folder.append_metrics(module.metrics)
            for logger in trainer.loggers:
                logger.log_metrics(dict(module.metrics), trainer.global_step)


class ProgressLine(StepCallback):
    """A bar on a terminal, and a line at each validation. Lightning's bar counts micro-batches."""

    bar: Any = None
    speed = left = ""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero:
            if trainer.num_sanity_val_steps:
                print(f"step 0: validation {module.progress.initial_loss:.4f}", flush=True)
            self.bar = tqdm(
                total=module.settings.train.steps,
                initial=trainer.global_step,
                bar_format="{percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left",
                disable=None,  # unless on a terminal
                leave=False,
            )

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        if self.bar is None:
            return
        metrics, step = module.metrics, trainer.global_step
        if rate := metrics.get("train/tokens_per_second"):
            seconds = (module.settings.train.steps - step) * module.job.tokens_per_step / rate
            self.speed = f", {rate:,.0f} tokens/s"
            self.left = f", {tqdm.format_interval(seconds)} left"
        status = f"loss {metrics['train/loss']:.3f}{self.speed}"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if "val/loss" in metrics:
            tqdm.write(f"step {step:,}: validation {metrics['val/loss']:.4f}, {status}{self.left}")
            sys.stdout.flush()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_exception = on_train_end  # type: ignore[assignment]
