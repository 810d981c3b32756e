"""Weights & Biases, as a Lightning logger that never prompts, hangs or ends the training.

Lightning's WandbLogger would prompt for a login, and change WANDB_MODE for the whole process.
wandb takes seconds to import, so a run with wandb.mode=disabled does without it.
"""

import os
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from headlab.data import Corpus, Task
from headlab.errors import UserError
from headlab.model import GPT, Generation, Sampling
from headlab.wording import note, quote

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

# Not `silent`, which would hide the errors too. The limits are in seconds.
ONLINE = {"quiet": True, "console": "off", "init_timeout": 20, "finish_timeout": 120}
IN_CONFIG = ("head_config", "attn", "params", "kv_elements_per_token", "data_hash")
SAMPLE_SHARE = 0.01  # of the training time, at most, goes into samples
SAMPLE_TOKENS, PROMPT_TOKENS, SAMPLE_ROWS = 128, 8, 200


def has_login() -> bool:
    # wandb.login would say no inside a run and under WANDB_MODE=offline. It would also start a
    # service and put its socket in the environment, where a cluster's jobs could not reach it.
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    host = wandb_setup.singleton().settings.base_url
    return bool(authenticate_session(host=host, source="headlab", prompt=False))


def require_login() -> None:
    try:
        if not has_login():
            raise UserError("run `wandb login`, or use wandb.mode=offline")
    except Exception as error:
        raise UserError(f"wandb.mode=online needs a login: {error}") from error


def start_run(mode: Any, project: str | None, job_type: str, folder: Path, **options: Any) -> Any:
    """wandb.init. Mode `auto` follows W&B's own settings. What cannot start online is offline."""
    import wandb

    settings = wandb.setup().settings
    options |= {
        "project": project or settings.project or "headlab",
        "job_type": job_type[:64],  # the server's limit
        "dir": folder,
        "reinit": "create_new" if wandb.run else None,  # a run of the caller's is left alone
    }
    if settings.sweep_id:  # the agent has chosen these
        options |= {"project": None, "id": None}
    if mode == "auto":
        mode = settings.mode
    if mode not in ("offline", "dryrun", "disabled"):
        try:
            if has_login():
                return wandb.init(mode="online", settings=ONLINE, **options)
        except wandb.Error as error:
            note(f"W&B could not start online, so this run is offline: {error}")
            reset()  # the failed attempt still holds the run's id
        mode = "offline"
    return wandb.init(mode=mode, settings={"silent": True, "console": "off"}, **options)


def finish_run(run: Any, failed: bool = False) -> None:
    try:
        run.finish(exit_code=int(failed))
    except Exception as error:
        note(f"W&B could not finish: {error!r}")
        reset(run)  # or the next run of a sweep would meet the same failure
    if run.settings.mode == "online":  # W&B prints a failed upload, but does not tell its caller
        folder = quote(run.settings.sync_dir)
        note(f"If a W&B upload failed, send it again with: wandb sync --include-online {folder}")


def reset(own_run: Any = None) -> None:
    """End W&B's service, unless a run of the caller's needs it. The next run starts another."""
    import wandb

    with suppress(Exception, SystemExit):
        if wandb.run in (None, own_run):
            wandb.run = None  # a failed finish leaves it set
            wandb.teardown()


def wandb_config(settings: dict[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """`attn` is a plain name here, with its options beside it, so that W&B can group by each."""
    options = {key: value for key, value in settings["attn"].items() if key != "kind"}
    data = settings["data"]
    data = data | {"name": data["path"] or data["hub"] or data["name"]}
    return options | settings | {"data": data} | {key: summary[key] for key in IN_CONFIG}


class WandbRun(Logger):
    """One W&B run. If W&B fails, as it does when a cluster signals its process, logging stops."""

    name = version = ""

    def __init__(self, settings: Any, folder: Path, run_id: str | None) -> None:
        self.settings, self.folder = settings, folder
        # `wandb agent` names the run. Without one, the runs of a group must not share a name.
        shared = settings.group and "WANDB_SWEEP_ID" not in os.environ
        named = None if shared else os.environ.get("WANDB_RUN_ID")
        self.run_id = run_id or named or secrets.token_hex(6)
        self.experiment: Any = None  # the wandb.Run
        self.logging = self.borrowed = False

    def start(self, name: str, config: Mapping[str, Any]) -> None:
        if self.settings.mode == "disabled":
            return
        import wandb

        options = vars(self.settings) | {"name": self.settings.name or name, "config": config}
        # Offline too, `resume` is what lets `wandb sync` join the parts of a run.
        options |= {"id": self.run_id, "resume": "allow", "job_type": config["head_config"]}
        try:
            if wandb.run and wandb.run.id == self.run_id:  # an agent's function has begun it
                run, self.borrowed = wandb.run, True
                run.config.setdefaults(config)
            else:
                run = start_run(folder=self.folder, **options)
            run.define_metric("*", step_metric="step")
            self.experiment, self.run_id, self.logging = run, run.id, not run.disabled
        except Exception as error:
            note(f"W&B could not start, so training goes on without it: {error!r}")

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """`start` has sent them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        try:
            if self.logging:
                self.experiment.log({"step": step, **metrics})
        except Exception as error:
            note(f"W&B failed, so training goes on without it: {error!r}")
            self.logging = False

    def finish(self, summary: Mapping[str, Any]) -> None:
        if self.experiment:
            with suppress(Exception):  # finish_run meets the same failure, and reports it
                self.experiment.summary.update(summary)
            if not self.borrowed:
                finish_run(self.experiment, summary["status"] in ("failed", "interrupted"))


class SampleTable(Callback):
    """At each validation, W&B gets a new document and the validation text's start, continued."""

    def __init__(self, task: Task, logger: WandbRun) -> None:
        self.tokenizer, self.logger = task.tokenizer, logger
        self.prompts = []  # a synthetic task has no text to continue
        if isinstance(task, Corpus):
            self.prompts = [[self.tokenizer.eot_id], task.val[:PROMPT_TOKENS].tolist()]
        self.rows: list[Any] = []
        self.last_time = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if self.logger.settings.mode == "disabled" or trainer.sanity_checking or not self.prompts:
            return
        model = module.model
        weights = module.device_mesh and module.gathered(model.state_dict())  # every FSDP rank must
        if self.logger.logging:
            try:
                model = GPT.from_weights(model.config, weights) if weights else model.eval()
                self.add_samples(model, trainer.global_step)
            except Exception as error:
                note(f"W&B gets no samples at this step: {error!r}")
            module.model.train()

    def add_samples(self, model: GPT, step: int) -> None:
        import wandb

        now = time.perf_counter()
        deadline = now + SAMPLE_SHARE * (now - self.last_time)
        # It has generators of its own, so the run's random numbers are left alone.
        generation = Generation(
            model,
            self.prompts,
            SAMPLE_TOKENS,
            Sampling(temperature=0.8, top_k=40),
            vocab_size=self.tokenizer.vocab_size,
            # The plain step, since no deadline could cut the recording of a CUDA graph short.
            make_step=lambda model, cache: lambda ids: model(ids, cache)[:, 0],
        )
        steps = []
        for tokens in generation:
            steps.append(tokens)
            if len(steps) >= 4 and time.perf_counter() > deadline:
                break
        for row, prompt in enumerate(self.prompts):
            text = self.tokenizer.decode(tokens[row] for tokens in steps)
            self.rows.append([step, self.tokenizer.decode(prompt), text])
        # Given as `data`, the rows would make it import pandas.
        table = wandb.Table(["step", "prompt", "text"], rows=self.rows[-SAMPLE_ROWS:])
        self.logger.experiment.log({"step": step, "samples": table})
        self.last_time = time.perf_counter()
