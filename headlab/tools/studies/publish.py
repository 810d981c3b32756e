"""The comparison as one more W&B run, in the group of the runs that it compares."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import wandb

from headlab.training.tracking import start_run
from headlab.wording import short_path

from .charts import Chart
from .decision import decide
from .rows import Comparison
from .tables import record


def log_to_wandb(result: Comparison, charts: Sequence[Chart], page: Path, title: str) -> str:
    """Returns where it went, in words."""
    runs = [run for row in result.rows for run in row.group.runs.values()]
    keys = ("wandb.mode", "wandb.project", "wandb.entity", "wandb.group")
    places = Counter(tuple(map(run.config.get, keys)) for run in runs)
    mode, project, entity, group = places.most_common(1)[0][0]
    logged = start_run(
        # Runs that were kept from W&B are not uploaded now, either.
        mode=mode if mode in ("auto", "online") else "offline",
        project=project,
        entity=entity,
        group=group or title,
        name="comparison",
        job_type="compare",
        folder=page.parent,
        config={"baseline": result.baseline.name, "metric": result.metric, "margin": result.margin},
    )
    try:
        records = [record(result, row) for row in result.rows]
        table = wandb.Table(list(records[0]), [list(row.values()) for row in records])
        images = {
            chart.name: wandb.Image(str(page.with_name(f"{chart.name}.png")), caption=chart.caption)
            for chart in charts
        }
        logged.log({"comparison": table, **images})
        logged.summary["verdicts"] = {row.name: row.verdict for row in result.rows}
        logged.summary["decision"] = decide(result).text
        logged.summary["warnings"] = result.warnings
        where = f"offline, in {short_path(page.parent / 'wandb')}" if logged.offline else "online"
        return f"Logged the comparison to the W&B group {logged.group} ({where})"
    finally:
        logged.finish()
