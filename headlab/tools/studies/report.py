"""The report: one HTML file that needs nothing else, with its pictures and figures beside it."""

import csv
import re
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import StringIO
from json import dumps
from pathlib import Path
from typing import Any

import jinja2

from headlab.errors import UserError
from headlab.files import write_text
from headlab.wording import printable, short_path, show

from . import reruns, tables
from .charts import Chart, draw_charts
from .comparison import compare
from .decision import decide
from .groups import differing
from .measure import measure
from .results import Comparison
from .runs import find_runs

PAGE = "report.html"
# How the template begins, as the reports of every release do.
HEAD = b"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="headlab compare">
"""
RUN_FIGURES = ("val_loss", "val_bpb", "tokens", "tokens_per_second", "workers")


def compare_folders(
    folders: Sequence[Path],
    baseline: str | None = None,
    margin: float | None = None,
    out: str | None = None,
    no_measure: bool = False,
    wandb: bool = False,
    json: bool = False,
) -> None:
    """All that `headlab compare` does. The arguments are its own."""
    folders = [folder.expanduser() for folder in folders]
    result = compare(find_runs(folders), baseline, margin)
    usual, title = folders[0] / "report", folders[0].resolve().name
    if len(folders) > 1:
        usual = Path("runs", time.strftime("%Y%m%d-%H%M%S-compare"))
        title += f" and {len(folders) - 1} more"
    folder = Path(out or usual).expanduser().absolute()
    claim(folder)

    if not no_measure:
        measure(result)
    given = {"baseline": baseline, "margin": margin}
    flags = [f"--{key}={value}" for key, value in given.items() if value is not None]
    commands, charts = reruns.commands(result, folders, flags), draw_charts(result, folder)
    write_report(result, charts, commands, title, folder)
    if json:
        found = tables.as_json(result) | {"commands": commands, "report": str(folder / PAGE)}
        print(dumps(found, indent=2, allow_nan=False))
    else:
        show(f"{tables.as_text(result, commands)}\n\nReport: {short_path(folder / PAGE)}")
    if wandb:
        from .publish import log_to_wandb

        log_to_wandb(result, charts, folder, title)


def claim(folder: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    page = folder / PAGE
    earlier = page.is_file() and page.read_bytes().startswith(HEAD)
    if folder.is_file() or (any(folder.glob("*")) and not earlier):
        raise UserError(f"{folder} is not an earlier report. Give --out a new or empty folder")
    if not earlier:  # marked at once, so that one which is cut short can be replaced too
        folder.mkdir(parents=True, exist_ok=True)
        page.write_bytes(HEAD)


def write_report(
    result: Comparison, charts: Sequence[Chart], commands: Sequence[str], title: str, folder: Path
) -> None:
    runs = [
        {"group": group.name, "lr": run.lr, "seed": run.seed}
        | {key: run.summary.get(key) for key in RUN_FIGURES}
        | {"folder": str(run)}
        for group in result.groups
        for by_seed in group.by_lr.values()
        for run in by_seed.values()
    ]
    varied = differing(result.groups)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # A macro's output is Markup, whose line breaks are the page's own.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template("report.html.jinja").render(
        result=result,
        title=title,
        decision=decide(result).text,
        tables=tables,
        commands=commands,
        charts=charts,
        b64encode=b64encode,
        varied=varied,
        runs=runs,
    )
    write_text(folder / PAGE, page)
    write_csv(folder / "groups.csv", [tables.record(group) for group in result.groups])
    write_csv(folder / "runs.csv", runs)


def write_csv(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run text that begins like a formula.
        return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))

    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0])
    writer.writerows(map(cell, row.values()) for row in records)
    write_text(path, text.getvalue())
