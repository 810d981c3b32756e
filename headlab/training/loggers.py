"""Where the metrics go: metrics.csv, W&B and the terminal. Each comes after the step's save."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from tqdm import tqdm

from headlab.data import Corpus
from headlab.model import GPT, Generation, Sampling
from headlab.run_folder import RunFolder
from headlab.tools.speed import eager_step

from .callbacks import StepCallback, Throughput, is_logged
from .module import LanguageModel
from .settings import Wandb

SAMPLE_SHARE = 0.01  # of the training time, at most, goes into samples
SAMPLE_TOKENS, PROMPT_TOKENS, SAMPLE_ROWS = 128, 8, 200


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


class WandbRun(Logger):
    """One W&B run. If W&B fails, as it does when a cluster signals its process, logging stops."""

    name = version = ""

    def __init__(self, settings: Wandb, folder: Path, run_id: str) -> None:
        self.settings, self.folder, self.run_id = settings, folder, run_id
        self.experiment: Any = None  # the wandb.Run, while it works

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"W&B failed, and gets no more of this run: {error!r}", file=sys.stderr)
            self.experiment = None
            with suppress(Exception):  # or the next run of a sweep would meet the same failure
                sys.modules["wandb"].teardown()

    def start(self, name: str, job_type: str, config: Mapping[str, Any]) -> None:
        if self.settings.mode == "disabled":
            return
        from . import tracking

        options: dict[str, Any] = vars(self.settings) | {"name": self.settings.name or name}
        options["job_type"] = job_type
        options |= {"folder": self.folder, "config": config, "run_id": self.run_id}
        # Only a run that was told to be online stops for W&B, and only before it has begun.
        with nullcontext() if self.settings.mode == "online" else self.guarded():
            run = tracking.start_run(**options)
            run.define_metric("*", step_metric="step")
            self.experiment = None if run.disabled else run

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`start` has sent them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.experiment:
            with self.guarded():
                self.experiment.log({"step": step, **metrics})

    def log_table(self, key: str, columns: list[str], rows: list[list[Any]], step: int) -> None:
        with self.guarded():
            # Given as `data`, the rows would make it import pandas.
            table = sys.modules["wandb"].Table(columns, rows=rows)
            self.log_metrics({key: table}, step)

    def finish(self, summary: Mapping[str, Any], failed: bool) -> None:
        """An unfinished run would swallow the next job of a sweep."""
        if self.experiment:
            with self.guarded():
                self.experiment.summary.update(summary)
                self.experiment.finish(exit_code=int(failed))


class SampleTable(StepCallback):
    """At each validation, W&B gets a new document and the validation text's start, continued."""

    def __init__(self, corpus: Corpus, wandb: WandbRun, throughput: Throughput) -> None:
        self.tokenizer, self.wandb, self.throughput = corpus.tokenizer, wandb, throughput
        self.prompts = [[self.tokenizer.eot_id], corpus.val[:PROMPT_TOKENS].tolist()]
        self.rows: list[list[Any]] = []
        self.spent, self.first_second = 0.0, throughput.seconds

    def on_step_end(self, trainer: Trainer, module: LanguageModel) -> None:
        if "val/loss" not in module.metrics or self.wandb.settings.mode == "disabled":
            return
        began, model = time.perf_counter(), module.model
        weights = module.gathered(model.state_dict()) if module.device_mesh else None  # FSDP's
        if not self.wandb.experiment:
            return
        allowed = SAMPLE_SHARE * (self.throughput.seconds - self.first_second) - self.spent
        try:
            model = GPT.from_weights(model.config, weights) if weights else model.eval()
            texts = self.sample(model, deadline=began + allowed)
        except Exception as error:  # a new kind of attention may train before it can decode
            texts = [f"(sampling failed: {error!r})"] * len(self.prompts)
        module.model.train()
        for prompt, text in zip(self.prompts, texts, strict=True):
            self.rows.append([trainer.global_step, self.tokenizer.decode(prompt), text])
        columns, rows = ["step", "prompt", "text"], self.rows[-SAMPLE_ROWS:]
        self.wandb.log_table("samples", columns, rows, trainer.global_step)
        self.spent += time.perf_counter() - began

    def sample(self, model: GPT, deadline: float) -> list[str]:
        # With generators of its own, so the run's random numbers are left alone.
        sampling, size = Sampling(temperature=0.8, top_k=40), self.tokenizer.vocab_size
        steps = []
        # The plain step, since no deadline could cut the recording of a CUDA graph short.
        made = Generation(
            model, self.prompts, SAMPLE_TOKENS, sampling, vocab_size=size, make_step=eager_step
        )
        for tokens in made:
            steps.append(tokens.values())
            if len(steps) >= 4 and time.perf_counter() > deadline:
                break
        return [self.tokenizer.decode(row) for row in zip(*steps, strict=True)]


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
