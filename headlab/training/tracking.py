"""Starting a W&B run that never prompts or hangs."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from headlab.errors import UserError

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

CONNECT_SECONDS = 20
UPLOAD_SECONDS = 120  # at the end; what is left stays on disk for `wandb sync`
NO_LOGIN = "wandb.mode=online needs a login: run `wandb login`, or use offline"


def require_login() -> None:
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
) -> wandb.Run:
    """Mode `auto` follows W&B's own settings, and is offline without a login or a network."""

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
