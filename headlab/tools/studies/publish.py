"""The comparison as one more W&B run, in the group of the runs that it compares."""

from collections.abc import Sequence
from pathlib import Path

import wandb

from headlab.training.tracking import finish_run, start_run
from headlab.wording import note, short_path

from .charts import Chart
from .decision import decide
from .results import Comparison
from .tables import record


def log_to_wandb(result: Comparison, charts: Sequence[Chart], folder: Path, title: str) -> None:
    config = result.groups[-1].first.config
    modes = {run.config.get("wandb.mode") for group in result.groups for run in group.tried}
    logged = start_run(
        # If any run was kept from W&B, its results are not uploaded now, either.
        mode=config["wandb.mode"] if modes <= {"auto", "online"} else "offline",
        project=config.get("wandb.project"),
        entity=config.get("wandb.entity"),
        group=config.get("wandb.group") or title,
        name="comparison",
        job_type="compare",
        folder=folder,
        config={"baseline": result.baseline.name, "metric": result.metric, "margin": result.margin},
    )
    try:
        records = [record(group) for group in result.groups]
        table = wandb.Table(list(records[0]), [list(row.values()) for row in records])
        images = {c.png.stem: wandb.Image(c.png, caption=c.caption) for c in charts}
        logged.log({"comparison": table, **images})
        logged.summary["verdicts"] = {group.name: group.verdict for group in result.groups}
        logged.summary["decision"] = decide(result).text
        logged.summary["warnings"] = result.warnings
        where = f"offline, in {short_path(folder / 'wandb')}" if logged.offline else "online"
        note(f"Logged the comparison to the W&B group {logged.group} ({where})")
    finally:
        finish_run(logged)
