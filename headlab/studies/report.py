"""The report: one HTML file that needs nothing else, with its pictures and figures beside it."""

import csv
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from io import StringIO
from pathlib import Path
from typing import Any

from headlab.errors import UserError
from headlab.files import atomic_write, write_text
from headlab.tables import Table, printable

from .charts import CHARTS, Chart
from .comparison import Comparison
from .groups import differing
from .tables import WORDS, cost_table, findings, legend, lr_table, quality_table, record

PAGE = "report.html"
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="headlab compare">
"""
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 56rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.6rem; margin-bottom: 0; }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .5rem; }
.scroll { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #e3e3e3; }
thead th { border-bottom: 2px solid #333; font-size: .85rem; }
.words { text-align: left; }
.better, .worse, .equivalent, .inconclusive, .baseline { padding: .1rem .6rem;
  border-radius: 1rem; font-size: .9rem; background: #eee; }
.better { background: #cdeedd; } .worse { background: #fbd9cc; }
.equivalent { background: #d5e8f7; } .inconclusive { background: #fcefc2; }
.warnings { background: #fff8e1; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem; }
.small, figcaption { color: #595959; font-size: .875rem; }
ul.small { list-style: none; padding: 0; }
figure { margin: 2rem 0; } img { width: 100%; }
pre { background: #f4f4f4; padding: .8rem; white-space: pre-wrap; }
summary { cursor: pointer; font-weight: 600; margin-top: 1rem; }
"""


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
    figures = ("val_loss", "val_bpb", "tokens", "tokens_per_second")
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
    parts = [
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", f"{title}: headlab compare"),
        f"<style>{STYLE}</style>",
        tag("h1", title),
        tag("p", f"{len(runs)} runs, against {result.baseline.name}", "small"),
        bullets(findings(result)),
        bullets(result.warnings, "warnings"),
        *map(html_table, (quality_table(result), cost_table(result), lr_table(result))),
        bullets(legend(result), "small"),
        commands and tag("h2", "To add the seeds"),
        *(tag("pre", command) for command in commands),
        result.left_out and tag("h2", "Left out"),
        bullets([f"{run}: {run.problem}" for run in result.left_out]),
        *map(figure, charts),
        "<details><summary>Settings</summary>",
        varied and html_table(settings),
        tag("p", f"Shared by all: {', '.join(shared)}", "small"),
        f"</details><details><summary>Runs</summary>{html_table(each_run)}</details></html>\n",
    ]
    return HEAD + "\n".join(part for part in parts if isinstance(part, str) and part)


def tag(name: str, text: str, style: str = "") -> str:
    """Every name that a user chose reaches the page through here."""
    opening = f'{name} class="{style}"' if style else name
    return f"<{opening}>{escape(printable(text))}</{name}>"


def bullets(lines: Iterable[str], style: str = "") -> str:
    items = "".join(tag("li", line) for line in lines)
    return items and f'<ul class="{style}">{items}</ul>'


def html_table(table: Table) -> str:
    def cell(name: str, title: str, text: str) -> str:
        if title == "Verdict" and name == "td":
            return f'<td class="words">{tag("span", text, text)}</td>'
        return tag(name, text, "words" if title in (next(iter(table)), *WORDS) else "")

    head = "".join(cell("th", title, title) for title in table)
    body = "".join(
        f"<tr>{''.join(cell('td', *pair) for pair in zip(table, line, strict=True))}</tr>"
        for line in zip(*table.values(), strict=True)
    )
    return head and f'<div class="scroll"><table><thead><tr>{head}</tr></thead>{body}</table></div>'


def figure(chart: Chart) -> str:
    source = f"data:image/png;base64,{b64encode(chart.png).decode()}"
    image = f'<img alt="{chart.title}" src="{source}">'
    return f"<figure>{image}{tag('figcaption', chart.caption)}</figure>"
