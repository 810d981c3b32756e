"""The report: one HTML file that needs nothing else, with its pictures and figures beside it."""

import csv
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

import jinja2

from headlab.errors import UserError
from headlab.files import atomic_write, write_text
from headlab.wording import printable

from .charts import CHARTS, Chart
from .decision import decide
from .groups import differing
from .rows import Comparison
from .tables import WORDS, all_tables, findings, legend, record

PAGE = "report.html"
# How the template begins, as the reports of every release do.
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="headlab compare">
"""
TEMPLATE = Path(__file__).with_name("report.html.jinja")


def claim(folder: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        page = folder / PAGE
        if not (page.is_file() and page.read_bytes().startswith(HEAD.encode())):
            raise UserError(
                f"{folder} exists and is not an earlier report. Give --out a new or empty folder"
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{folder} cannot be made ({error.strerror}). Give another --out") from None


def write_report(
    result: Comparison, charts: Sequence[Chart], commands: Sequence[str], title: str, folder: Path
) -> Path:
    write_text(folder / PAGE, page(result, charts, commands, title))
    write_csv(folder / "groups.csv", [record(result, row) for row in result.rows])
    write_csv(folder / "runs.csv", run_records(result))
    for name in CHARTS:  # an earlier report may have had a chart that this one lacks
        (folder / f"{name}.png").unlink(missing_ok=True)
    for chart in charts:
        with atomic_write(folder / f"{chart.name}.png") as file:
            file.write(chart.png)
    return folder / PAGE


def run_records(result: Comparison) -> list[dict[str, Any]]:
    figures = ("val_loss", "val_bpb", "tokens", "tokens_per_second", "workers")
    return [
        {"group": row.name, "lr": lr, "seed": seed}
        | {key: run.summary.get(key) for key in figures}
        | {"folder": str(run)}
        for row in result.rows
        for lr, runs in sorted(row.group.by_lr.items())
        for seed, run in sorted(runs.items())
    ]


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


def page(result: Comparison, charts: Sequence[Chart], commands: Sequence[str], title: str) -> str:
    runs = run_records(result)
    groups = [row.group for row in result.rows]
    varied = differing(groups)
    settings = {"Setting": varied} | {
        group.name: [str(group.settings.get(key)) for key in varied] for group in groups
    }
    shared = [
        f"{k}={v}" for k, v in groups[0].settings.items() if k not in varied and v is not None
    ]
    each_run = {
        "Run": [run["folder"] for run in runs],
        "Group": [run["group"] for run in runs],
        "Seed": [str(run["seed"]) for run in runs],
        "Loss": [f"{run[result.metric]:.4f}" for run in runs],
    }
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # A macro's output is Markup, whose line breaks are the page's own.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["base64"] = lambda png: b64encode(png).decode()
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        title=title,
        baseline=result.baseline.name,
        decision=decide(result).text,
        findings=findings(result),
        warnings=result.warnings,
        tables=all_tables(result),
        words=list(WORDS),
        legend=legend(result),
        commands=commands,
        left_out=[f"{run}: {run.problem}" for run in result.left_out],
        charts=charts,
        settings=settings,
        shared=shared,
        runs=each_run,
    )
