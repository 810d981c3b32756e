"""A comparison as figures for programs, and as tables and sentences for people."""

from collections.abc import Sequence
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.wording import printable, size

from .decision import decide
from .fairness import joined
from .groups import Group, differing
from .results import Comparison, Trend
from .statistics import Estimate

WORDS = ("Group", "Verdict", "At the target", "Fits", "With size")  # columns that are not figures
Row = dict[str, Any]  # a table's cells by title; None for one that is empty
FROM_SUMMARY = ("tokens", "params", "flops_per_token", "kv_bytes_per_token", "kv_cache_bytes")


def bounds(key: str, value: Estimate | None) -> dict[str, float | None]:
    low, high = (value and value.interval) or (None, None)
    return {key: value.mean if value else None, f"{key}_low": low, f"{key}_high": high}


def record(group: Group) -> dict[str, Any]:
    """One row of groups.csv and of the W&B table."""
    gap = group.gap
    return {
        "name": group.name,
        "seeds": len(group.runs),
        "verdict": group.verdict,
        **{key: fmean(group.values(key).values()) for key in ("val_loss", "val_bpb")},
        **bounds("loss", group.loss),
        **bounds("difference", gap),
        "paired": gap and bool(gap.pairs),
        "seeds_needed": gap and gap.seeds_needed,
        **bounds("recall", group.recall),
        "lr": group.lr,
        **{key: group.first.summary.get(key) for key in FROM_SUMMARY},
        "on_frontier": group.on_frontier,
        "train_tokens_per_second": group.train_speed,
        "decode_tokens_per_second": group.decode_speed,
    }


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


def all_tables(result: Comparison) -> list[Table]:
    """Each is made from its rows. Columns with no figures go, and so do tables with none."""
    rows_of_each = [[trend_row(trend) for trend in result.trends]]
    for make_row in quality_row, cost_row, target_row:
        rows_of_each.append([{"Group": g.name} | make_row(g) for g in result.groups])
    if any(len(group.by_lr) > 1 for group in result.groups):
        rows_of_each.append([{"Group": g.name} | rates_row(g) for g in result.groups])
    tables = []
    for rows in rows_of_each:
        columns = {title: [row.get(title) or "" for row in rows] for row in rows for title in row}
        tables.append({title: cells for title, cells in columns.items() if any(cells)})
    return [table for table in tables if len(table) > 1]


def trend_row(trend: Trend) -> Row:
    return {
        f"Gap from {trend.largest.baseline.layout_name}": trend.name,
        **{count(params): f"{gap:+.3f}" for params, gap in trend.gaps.items()},
        "Per doubling": f"{trend.slope:+.4f}",
        "With size": trend.direction,
    }


def quality_row(group: Group) -> Row:
    return {
        "Seeds": str(len(group.runs)),
        "Loss": f"{group.loss:.4f}",
        "Difference": group.gap and f"{group.gap:+.4f}",
        "Verdict": group.verdict,
        "Recall": group.recall and f"{group.recall:.3f}",
    }


def cost_row(group: Group) -> Row:
    summary = group.first.summary
    cache, base = summary["kv_cache_bytes"], group.baseline.first.summary["kv_cache_bytes"]
    return {
        "Parameters": f"{summary['params']:,}",
        "FLOPs/token": count(summary.get("flops_per_token")),
        "Cache": f"{size(cache)} ({cache / max(1, base):.3g}×)",
        "Train tokens/s": count(group.train_speed),
        "Decode tokens/s": count(group.decode_speed),
    }


def target_row(group: Group) -> Row:
    if not group.at_target:
        return {}
    fits = "yes" if group.at_target.fits else "no"
    return {"At the target": group.label, "Cache": size(group.cache), "Fits": fits}


def rates_row(group: Group) -> Row:
    losses = {f"Loss at lr={lr:g}": f"{loss:.4f}" for lr, loss in group.loss_by_lr.items()}
    return {"Best lr": f"{group.lr:g}", **losses}


def findings(result: Comparison) -> list[str]:
    """What the tables do not show: the seeds that are needed, and gaps between candidates."""
    lines = []
    for (group, other), gap in result.gaps.items():
        line = f"{group.name} against {other.name}: {gap:+.4f}, {gap.verdict}."
        if gap.seeds_needed and gap.seeds > 1:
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
