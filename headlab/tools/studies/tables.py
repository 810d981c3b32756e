"""A comparison as figures for programs, and as tables and sentences for people."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.wording import printable, size

from .decision import decide
from .fairness import joined
from .groups import Group, differing
from .results import Comparison
from .statistics import Estimate

WORDS = ("Group", "Verdict", "At the target", "Fits", "With size")  # columns that are not figures


@dataclass
class Column:
    key: str  # in the JSON, groups.csv and W&B
    value: Callable[[Group], Any]
    title: str = ""  # in the terminal and on the page, which leave out a column that has none
    show: Callable[[Any], str] = str


def from_summary(key: str, *shown: Any) -> Column:
    return Column(key, lambda group: group.first.summary.get(key), *shown)


def speed(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}"


QUALITY = (
    Column("name", lambda g: g.name, "Group"),
    Column("seeds", lambda g: len(g.runs), "Seeds"),
    Column("loss", lambda g: g.loss, "Loss", "{:.4f}".format),
    Column("difference", lambda g: g.gap, "Difference", "{:+.4f}".format),
    Column("verdict", lambda g: g.gap.verdict if g.gap else "baseline", "Verdict"),
    Column("recall", lambda g: g.recall, "Recall", "{:.3f}".format),
    Column("val_loss", lambda g: fmean(g.values("val_loss").values())),
    Column("val_bpb", lambda g: fmean(g.values("val_bpb").values())),
    Column("paired", lambda g: g.gap and bool(g.gap.pairs)),
    Column("seeds_needed", lambda g: g.gap and g.gap.seeds_needed),
    Column("lr", lambda g: g.lr),
    Column("on_frontier", lambda g: g.on_frontier),
)
COSTS = (
    QUALITY[0],
    from_summary("tokens"),
    from_summary("params", "Parameters", "{:,}".format),
    from_summary("flops_per_token", "FLOPs/token", count),
    from_summary("kv_bytes_per_token"),
    from_summary("kv_cache_bytes", "Cache", size),
    Column("cache_ratio", lambda g: g.cache / max(1, g.baseline.cache), "Ratio", "{:.3g}×".format),
    Column("train_tokens_per_second", lambda g: g.train_speed, "Train tokens/s", speed),
    Column("decode_tokens_per_second", lambda g: g.decode_speed, "Decode tokens/s", speed),
)
ESTIMATES = ("loss", "difference", "recall")  # each also has a _low and a _high


def bounds(key: str, value: Estimate | None) -> dict[str, float | None]:
    low, high = (value and value.interval) or (None, None)
    return {key: value.mean if value else None, f"{key}_low": low, f"{key}_high": high}


def record(group: Group) -> dict[str, Any]:
    """One row of groups.csv and of the W&B table."""
    found = {}
    for column in QUALITY + COSTS:
        key, value = column.key, column.value(group)
        found.update(bounds(key, value) if key in ESTIMATES else {key: value})
    return found


def as_json(result: Comparison) -> dict[str, Any]:
    varied, decision = differing(result.groups), decide(result)
    recommendation = None
    if result.plan.target and decision.settled:
        choice = decision.choice
        recommendation = {
            "name": choice and choice.name,
            "reason": decision.text,
            "layout": choice and choice.label,
            "cache_bytes": choice and choice.cache,
        }
    groups = [
        record(g)
        | {
            "settings": {key: g.settings.get(key) for key in varied},
            "against": g.gap and g.baseline.name,
            "at_target": g.at_target and vars(g.at_target),
            "runs": [str(run.folder) for run in g.runs.values()],
            "val_loss_by_lr": g.loss_by_lr,
            "recall_by_distance": {d: fmean(s.values()) for d, s in g.recall_by_distance.items()},
            "decode_by_context": g.decode_by_context,
        }
        for g in result.groups
    ]
    trends = [
        {
            "name": trend.name,
            "baseline": result.baseline.layout_name,
            "trend": trend.direction,
            "gaps": [{"params": n, **bounds("difference", gap)} for n, gap in trend.gaps.items()],
            **bounds("slope", trend.slope),
        }
        for trend in result.trends
    ]
    return {
        "decision": decision.text or None,
        "recommendation": recommendation,
        "trends": trends,
        "looks": result.plan.analyses,
        "baseline": result.baseline.name,
        "metric": result.metric,
        "margin": result.margin,
        "decode_context": result.decode_context,
        "groups": groups,
        "warnings": result.warnings,
        "left_out": [{"run": str(r.folder), "reason": why} for r, why in result.left_out.items()],
    }


def table(rows: Sequence[dict[str, str]]) -> Table:
    """From each row's cells by title. A row may lack some."""
    titles = dict.fromkeys(title for row in rows for title in row)
    return {title: [row.get(title, "") for row in rows] for title in titles}


def all_tables(result: Comparison) -> list[Table]:
    groups = result.groups
    trends = [
        {f"Gap from {result.baseline.layout_name}": trend.name}
        | {count(params): f"{gap:+.3f}" for params, gap in trend.gaps.items()}
        | {"Per doubling": f"{trend.slope:+.4f}", "With size": trend.direction}
        for trend in result.trends
    ]
    tables = [table(trends)]
    for columns in QUALITY, COSTS:
        tables.append({})
        for column in columns:
            values = [column.value(group) for group in groups]
            if column.title and any(values):
                tables[-1][column.title] = ["" if v is None else column.show(v) for v in values]
    targets = [
        {"Group": g.name, "At the target": g.label, "Cache": size(g.cache)}
        | {"Fits": "yes" if g.at_target.fits else "no"}
        for g in result.peers
        if g.at_target
    ]
    tables.append(table(targets))
    if any(len(group.by_lr) > 1 for group in groups):
        rates = [
            {"Group": g.name, "Best lr": f"{g.lr:g}"}
            | {f"Loss at lr={lr:g}": f"{loss:.4f}" for lr, loss in g.loss_by_lr.items()}
            for g in groups
        ]
        tables.append(table(rates))
    return [found for found in tables if found]


def findings(result: Comparison) -> list[str]:
    """What the tables do not show: the seeds that are needed, and gaps between candidates."""
    lines = []
    for (group, other), gap in result.gaps.items():
        line = f"{group.name} against {other.name}: {gap:+.4f}, {gap.verdict}."
        if gap.seeds_needed:
            lines.append(f"{line} About {gap.seeds_needed} seeds in all should settle it.")
        elif other is not group.baseline:
            lines.append(line)
    return lines


def legend(result: Comparison) -> list[str]:
    difference = (
        "Difference: from the baseline, seed by seed. These intervals hold all together at 95%, "
        f"and one within ±{result.margin:.3g} is equivalent. With unequal seeds, go by these."
    )
    if analyses := result.plan.analyses:
        difference += f" They allow for the analyses planned at {joined(analyses)} seeds."
    return [
        f"Loss: {result.unit} on the validation text. ± is a 95% interval over seeds.",
        difference,
        "FLOPs: one forward pass. Cache: all layers at the full context, 16-bit unless quantised.",
        *result.notes,
    ]


def left_out(result: Comparison) -> list[str]:
    return [f"{run}: {reason}" for run, reason in result.left_out.items()]


def as_text(result: Comparison, commands: Sequence[str]) -> str:
    """Markdown that reads well as it is."""

    def listed(title: str, lines: Sequence[str], mark: str = "- ") -> str:
        return title + "\n".join(mark + printable(line) for line in lines) if lines else ""

    parts = [
        fill(printable(decide(result).text), 100, break_on_hyphens=False),
        listed("Warnings:\n", result.warnings),
        *(format_table(table, WORDS) for table in all_tables(result)),
        listed("", findings(result)),
        "\n".join(fill(printable(line), 100, subsequent_indent="  ") for line in legend(result)),
        listed("Left out:\n", left_out(result)),
        listed("To add the seeds:\n\n", commands, "    "),
    ]
    return "\n\n".join(filter(None, parts))
