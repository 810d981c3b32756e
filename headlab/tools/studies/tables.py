"""A comparison as figures for programs, and as tables and sentences for people."""

import math
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.wording import printable, size

from .comparison import Comparison
from .decision import decide
from .fairness import joined
from .groups import Group, differing
from .statistics import Estimate

WORDS = ("Group", "Verdict", "At the target", "Fits", "With size")  # columns that are not figures
FROM_SUMMARY = ("tokens", "params", "flops_per_token", "kv_bytes_per_token", "kv_cache_bytes")


def bounds(key: str, value: Estimate | None) -> dict[str, float | None]:
    low = high = None
    if value and value.half_width < math.inf:
        low, high = value.mean - value.half_width, value.mean + value.half_width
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
        **{key: group.summary.get(key) for key in FROM_SUMMARY},
        "on_frontier": group.on_frontier,
        "train_tokens_per_second": group.train_speed,
        "decode_tokens_per_second": group.decode_speed,
    }


def as_json(result: Comparison) -> dict[str, Any]:
    varied, decision = differing(result.groups), decide(result)
    recommendation = None
    if result.target and decision.settled:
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
            "at_target": result.target
            and {"layout": g.label, "cache_bytes": g.cache, "fits": g.fits},
            "runs": [str(run.folder) for run in g.runs.values()],
            "val_loss_by_lr": g.loss_by_lr,
            "recall_by_distance": {
                distance: fmean(scores[distance] for scores in g.recalls.values())
                for distance in next(iter(g.recalls.values()), ())
            },
            "decode_by_context": g.decode_by_context,
        }
        for g in result.groups
    ]
    trends = [
        {
            "name": trend.largest.layout_name,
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
    trends = [
        {
            f"Gap from {result.baseline.layout_name}": trend.largest.layout_name,
            **{count(params): f"{gap:+.3f}" for params, gap in trend.gaps.items()},
            "Per doubling": f"{trend.slope:+.4f}",
            "With size": trend.direction,
        }
        for trend in result.trends
    ]
    quality = [
        {
            "Group": g.name,
            "Seeds": str(len(g.runs)),
            "Loss": f"{g.loss:.4f}",
            "Difference": f"{g.gap:+.4f}" if g.gap else "",
            "Verdict": g.verdict,
            "Seeds needed": count(g.gap.seeds_needed) if g.gap else "",
            "Recall": f"{g.recall:.3f}" if g.recall else "",
        }
        for g in result.groups
    ]
    costs = [
        {
            "Group": g.name,
            "Parameters": f"{g.summary['params']:,}",
            "FLOPs/token": count(g.summary.get("flops_per_token")),
            "Cache": cache_cell(g),
            "Train tokens/s": count(g.train_speed),
            "Decode tokens/s": count(g.decode_speed),
        }
        for g in result.groups
    ]
    at_target = [
        {
            "Group": g.name,
            "At the target": g.label,
            "Cache": size(g.cache),
            "Fits": "yes" if g.fits else "no",
        }
        for g in result.groups
        if result.target
    ]
    rates = [
        {"Group": g.name, "Best lr": f"{g.lr:g}"}
        | {f"Loss at lr={lr:g}": f"{loss:.4f}" for lr, loss in g.loss_by_lr.items()}
        for g in result.groups
        if len(g.by_lr) > 1
    ]
    tables = []
    for rows in trends, quality, costs, at_target, rates:
        columns = {title: [row.get(title, "") for row in rows] for row in rows for title in row}
        if rows:
            tables.append({title: cells for title, cells in columns.items() if any(cells)})
    return tables


def cache_cell(group: Group) -> str:
    own, base = group.summary["kv_cache_bytes"], group.baseline.summary["kv_cache_bytes"]
    return f"{size(own)} ({own / max(1, base):.3g}×)"


def rivals(result: Comparison) -> list[str]:
    """The gaps between candidates, which the tables do not show."""
    return [
        f"{group.name} against {other.name}: {gap:+.4f}, {gap.verdict}."
        for (group, other), gap in result.gaps.items()
        if other is not group.baseline
    ]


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
    return [printable(f"{run}: {reason}") for run, reason in result.left_out.items()]


def as_text(result: Comparison, commands: list[str]) -> str:
    """Markdown that reads well as it is."""

    def listed(title: str, lines: list[str], mark: str = "- ") -> str:
        return title + "\n".join(mark + line for line in lines) if lines else ""

    parts = [
        fill(decide(result).text, 100, break_on_hyphens=False),
        listed("Warnings:\n", result.warnings),
        *(format_table(table, WORDS) for table in all_tables(result)),
        listed("", rivals(result)),
        "\n".join(fill(line, 100, subsequent_indent="  ") for line in legend(result)),
        listed("Left out:\n", left_out(result)),
        listed("To add the seeds:\n\n", commands, "    "),
    ]
    return "\n\n".join(filter(None, parts))
