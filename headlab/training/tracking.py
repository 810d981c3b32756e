"""Weights & Biases: a Lightning logger that never prompts, hangs or ends the training."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from headlab.data import Corpus
from headlab.errors import UserError
from headlab.model import GPT, Generation, Sampling
from headlab.tools.speed import eager_step

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

CONNECT_SECONDS = 20
UPLOAD_SECONDS = 120  # at the end; what is left stays on disk for `wandb sync`
NO_LOGIN = "wandb.mode=online needs a login: run `wandb login`, or use offline"
IN_CONFIG = ("head_config", "params", "kv_elements_per_token", "data_hash")
IN_SUMMARY = (
    *("status", "val_loss", "val_bpb", "params", "flops_per_token", "train_flops"),
    *("kv_bytes_per_token", "kv_cache_bytes", "tokens_per_second"),
)
SAMPLE_SHARE = 0.01  # of the training time, at most, goes into samples
SAMPLE_TOKENS, PROMPT_TOKENS, SAMPLE_ROWS = 128, 8, 200


def require_login() -> None:
    import wandb

    try:
        found = wandb.login(prompt=False, verify=False)
    except wandb.Error as error:
        raise UserError(f"W&B's login cannot be used: {error}") from error
    if not found:
        raise UserError(NO_LOGIN)


def start_run(
    *,
    mode: str,
    project: str | None,
    entity: str | None,
    group: str | None,
    name: str,
    job_type: str,
    folder: Path,
    config: Mapping[str, Any],
    run_id: str | None = None,
    tags: Sequence[str] = (),
) -> Any:
    """Mode `auto` follows W&B's own settings, and is offline without a login or a network."""
    import wandb

    def start(mode: Any) -> wandb.Run:
        return wandb.init(
            mode=mode,
            project=project or os.environ.get("WANDB_PROJECT", "headlab"),
            entity=entity,
            group=group,
            name=name,
            job_type=job_type,
            dir=folder,
            config=dict(config),
            id=run_id,
            tags=list(tags) or None,
            resume="allow" if run_id else None,  # offline too: `wandb sync` then joins the parts
            settings=wandb.Settings(
                silent=True,
                console="off",
                init_timeout=CONNECT_SECONDS if mode == "online" else 300,
                finish_timeout=UPLOAD_SECONDS,
            ),
        )

    try:
        wanted = wandb.setup(wandb.Settings(silent=True)).settings.mode if mode == "auto" else mode
        if wanted in ("offline", "dryrun", "disabled"):
            return start(wanted)
        if wandb.login(prompt=False, verify=False):
            run = start("online")
            print(f"W&B: {run.url}", flush=True)
            return run
        if mode == "online":
            raise UserError(NO_LOGIN)
    except wandb.Error as error:
        if mode != "auto":
            raise UserError(f"W&B could not start: {error}") from error
        print(f"W&B could not start online, so this run is offline: {error}", file=sys.stderr)
        wandb.teardown()  # the failed attempt still holds the run's id
    try:
        return start("offline")
    except wandb.Error as error:
        raise UserError(f"W&B could not start: {error}") from error


def wandb_config(settings: dict[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """`attn` is a plain name here, with its options beside it, so that W&B can group by each."""
    options, data = dict(settings["attn"]), settings["data"]
    data = data | {"name": data["path"] or data["hub"] or data["name"]}
    facts = {key: summary[key] for key in IN_CONFIG}
    return {**settings, "attn": options.pop("kind"), "data": data, **options, **facts}


class WandbRun(Logger):
    """One W&B run. If W&B fails, as it does when a cluster signals its process, logging stops."""

    name = version = ""

    def __init__(self, settings: Any, folder: Path, run_id: str) -> None:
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

    def start(self, name: str, config: Mapping[str, Any]) -> None:
        if self.settings.mode == "disabled":
            return
        options: dict[str, Any] = vars(self.settings) | {"name": self.settings.name or name}
        options["job_type"] = config["head_config"]
        options |= {"folder": self.folder, "config": config, "run_id": self.run_id}
        # Only a run that was told to be online stops for W&B, and only before it has begun.
        with nullcontext() if self.settings.mode == "online" else self.guarded():
            run = start_run(**options)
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

    def finish(self, summary: Mapping[str, Any]) -> None:
        """An unfinished run would swallow the next job of a sweep."""
        if self.experiment:
            with self.guarded():
                self.experiment.summary.update({key: summary[key] for key in IN_SUMMARY})
                failed = summary["status"] in ("failed", "interrupted")
                self.experiment.finish(exit_code=int(failed))


class SampleTable(Callback):
    """At each validation, W&B gets a new document and the validation text's start, continued."""

    def __init__(self, corpus: Corpus, wandb: WandbRun) -> None:
        self.tokenizer, self.wandb = corpus.tokenizer, wandb
        self.prompts = [[self.tokenizer.eot_id], corpus.val[:PROMPT_TOKENS].tolist()]
        self.rows: list[list[Any]] = []
        self.spent, self.began = 0.0, time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.wandb.settings.mode == "disabled":
            return
        began, model = time.perf_counter(), module.model
        weights = module.gathered(model.state_dict()) if module.device_mesh else None  # FSDP's
        if not self.wandb.experiment:
            return
        allowed = SAMPLE_SHARE * (began - self.began) - self.spent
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
