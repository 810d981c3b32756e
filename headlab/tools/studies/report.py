"""The report: one HTML file that needs nothing else, with its pictures and figures beside it."""

import csv
import re
import time
from base64 import b64encode
from json import dumps
from pathlib import Path
from typing import Any

import jinja2

from headlab.errors import UserError
from headlab.files import user_path, write_text
from headlab.wording import note, printable, short_path, show

from . import reruns, tables
from .charts import draw_charts
from .comparison import Comparison
from .decision import decide
from .groups import differing
from .measure import measure
from .runs import find_runs

PAGE = "report.html"
# How the template begins, as the reports of every release do.
HEAD = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="headlab compare">
"""
RUN_FIGURES = ("val_loss", "val_bpb", "tokens", "tokens_per_second", "workers")
Records = list[dict[str, Any]]


def compare_folders(
    folders: list[Path],
    baseline: str | None = None,
    margin: float | None = None,
    out: str | None = None,
    no_measure: bool = False,
    wandb: bool = False,
    json: bool = False,
) -> None:
    """All that `headlab compare` does. The arguments are its own."""
    folders = [user_path(folder) for folder in folders]
    result = Comparison(find_runs(folders), baseline, margin)
    usual, title = folders[0] / "report", folders[0].resolve().name
    if len(folders) > 1:
        usual = Path("runs", time.strftime("%Y%m%d-%H%M%S-compare"))
        title += f" and {len(folders) - 1} more"
    folder = user_path(out or usual).absolute()
    claim(folder)

    if not no_measure:
        measure(result)
    given = {"baseline": baseline, "margin": margin}
    flags = [f"--{key}={value}" for key, value in given.items() if value is not None]
    commands, charts = reruns.commands(result, folders, flags), draw_charts(result, folder)
    records = [tables.record(result, group) for group in result.groups]
    write_csv(folder / "groups.csv", records)
    write_report(result, charts, commands, title, folder)
    if json:
        found = tables.as_json(result) | {"commands": commands, "report": str(folder / PAGE)}
        print(dumps(found, indent=2, allow_nan=False))
    else:
        show(f"{tables.as_text(result, commands)}\n\nReport: {short_path(folder / PAGE)}")
    if wandb:
        log_to_wandb(result, records, charts, folder, title)


def claim(folder: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    page = folder / PAGE
    earlier = page.is_file() and page.read_bytes().startswith(HEAD)
    if folder.is_file() or (any(folder.glob("*")) and not earlier):
        raise UserError(f"{folder} is not an earlier report. Give --out a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    page.write_bytes(HEAD)  # at once, so that a report which is cut short can be replaced too


def write_report(
    result: Comparison, charts: dict[Path, str], commands: list[str], title: str, folder: Path
) -> None:
    runs = [
        {"group": group.name, "lr": run.lr, "seed": run.seed}
        | {key: run.summary.get(key) for key in RUN_FIGURES}
        | {"folder": str(run)}
        for group in result.groups
        for by_seed in group.by_lr.values()
        for run in by_seed.values()
    ]
    template = jinja2.Template(
        Path(__file__).with_name("report.html.jinja").read_text("utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # A macro's output is Markup, whose line breaks are the page's own.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = template.render(
        result=result,
        title=title,
        decision=decide(result).text,
        tables=tables,
        commands=commands,
        charts=charts,
        b64encode=b64encode,
        varied=differing(result.groups),
        runs=runs,
    )
    write_text(folder / PAGE, page)
    write_csv(folder / "runs.csv", runs)


def write_csv(path: Path, records: Records) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run text that begins like a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))

    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([records[0], *(map(cell, row.values()) for row in records)])


def log_to_wandb(
    result: Comparison, records: Records, charts: dict[Path, str], folder: Path, title: str
) -> None:
    """As one more run, in the group of the runs that it compares."""
    import wandb  # slow, and most comparisons do without it

    from headlab.training.tracking import finish_run, start_run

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
        table = wandb.Table(list(records[0]), [list(row.values()) for row in records])
        images = {png.stem: wandb.Image(png, caption=text) for png, text in charts.items()}
        logged.log({"comparison": table, **images})
        logged.summary["verdicts"] = {group.name: group.verdict for group in result.groups}
        logged.summary["decision"] = decide(result).text
        logged.summary["warnings"] = result.warnings
        where = f"offline, in {short_path(folder / 'wandb')}" if logged.offline else "online"
        note(f"Logged the comparison to the W&B group {logged.group} ({where})")
    finally:
        finish_run(logged)
