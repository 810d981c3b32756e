"""A comparison as figures for programs, and as tables and sentences for people."""

import math
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.tools.target import scaling_note, size_of
from headlab.wording import printable, size

from .comparison import Comparison
from .decision import decide
from .fairness import joined, matched
from .groups import Group, differing
from .statistics import Estimate

# Columns that are not figures
WORDS = ("Group", "Verdict", "Trained as", "Fits", "With size", "Published", "Measured", "Result")
FROM_SUMMARY = ("tokens", "params", "flops_per_token", "kv_bytes_per_token", "kv_cache_bytes")


def bounds(key: str, value: Estimate | None) -> dict[str, float | None]:
    low = high = None
    if value and value.half_width < math.inf:
        low, high = value.mean - value.half_width, value.mean + value.half_width
    return {key: value.mean if value else None, f"{key}_low": low, f"{key}_high": high}


def record(result: Comparison, group: Group) -> dict[str, Any]:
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
        **bounds("recall", group.copying),
        "capacity": group.recall and group.recall.capacity,
        "solved": group.recall and group.recall.solved,
        "lr": group.lr,
        **{key: group.summary.get(key) for key in FROM_SUMMARY},
        "on_frontier": group in result.frontier,
        "train_tokens_per_second": group.train_speed,
        "decode_tokens_per_second": group.decode_speed,
    }


def as_json(result: Comparison) -> dict[str, Any]:
    varied, decision = differing(result.groups), decide(result)
    choice, longer = decision.choice, decision.longer
    recommendation = {
        "name": choice and choice.name,
        "reason": decision.text,
        "layout": choice and choice.label,
        "cache_bytes": choice and choice.cache,
    }
    groups = [
        record(result, g)
        | {
            "settings": {key: g.settings.get(key) for key in varied},
            "against": g.gap and g.baseline.name,
            "at_target": result.target
            and {"layout": g.label, "cache_bytes": g.cache, "fits": g.fits},
            "runs": [str(run.folder) for run in g.runs.values()],
            "val_loss_by_lr": g.loss_by_lr,
            "capacities": g.recall and g.recall.capacities,
            "accuracy": g.recall and g.recall.accuracy,
            "recall_by_distance": {
                distance: fmean(scores[distance] for scores in g.copies.values())
                for distance in next(iter(g.copies.values()), ())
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
        "longer": longer
        and {
            "ahead": longer.ahead.name,
            "behind": longer.behind.name,
            "times": longer.times,
            "before": longer.before,
            **bounds("after", longer.after),
            "lead": longer.outcome,
        },
        "findings": result.findings,
        "recommendation": recommendation if result.target and decision.settled else None,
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
            "Group": g.label,
            "Seeds": str(len(g.runs)),
            "Loss": "" if result.task else f"{g.loss:.4f}",
            "Difference": f"{g.gap:+.4f}" if g.gap else "",
            "Verdict": g.verdict,
            "Seeds needed": count(g.gap.seeds_needed) if g.gap else "",
            "Copying": f"{g.copying:.3f}" if g.copying else "",
        }
        for g in result.groups
    ]
    recall = [
        {"Group": g.label, "Solved": str(g.recall), "Capacity": str(g.recall.capacity)}
        | {f"At {n}": f"{share:.0%}" for n, share in g.recall.accuracy.items()}
        for g in result.groups
        if g.recall
    ]
    findings = [{key.title(): text for key, text in row.items()} for row in result.findings]
    costs = [
        {
            "Group": g.label,
            "Parameters": f"{g.summary['params']:,}",
            "FLOPs/token": count(g.summary.get("flops_per_token")),
            "Cache as trained": cache_cell(g),
            "Train tokens/s": count(g.train_speed),
            "Decode tokens/s": count(g.decode_speed),
        }
        for g in result.groups
    ]
    at_target = [
        {
            "Group": g.label,
            "Trained as": g.name,
            "Cache at the target": size(g.cache),
            "Fits": "yes" if g.fits else "no",
        }
        for g in result.groups
        if result.target
    ]
    rates = [
        {"Group": g.label, "Best lr": f"{g.lr:g}"}
        | {f"Loss at lr={lr:g}": f"{loss:.4f}" for lr, loss in g.loss_by_lr.items()}
        for g in result.groups
        if len(g.by_lr) > 1
    ]
    tables = []
    for rows in findings, trends, quality, recall, at_target, costs, rates:
        columns = {title: [row.get(title, "") for row in rows] for row in rows for title in row}
        if rows:
            tables.append({title: cells for title, cells in columns.items() if any(cells)})
    return tables


def cache_cell(group: Group) -> str:
    own, base = (g.summary["kv_cache_bytes"] for g in (group, group.baseline))
    return f"{size(own)} ({own / max(1, base):.3g}×)"


def rivals(result: Comparison) -> list[str]:
    """The gaps between candidates, which the tables do not show."""
    return [
        f"{group.label} against {other.label}: {gap:+.4f}, {gap.verdict}."
        for (group, other), gap in result.gaps.items()
        if other is not group.baseline and not result.findings
    ]


def legend(result: Comparison) -> list[str]:
    lines = []
    if not result.task:
        planned = f" They allow for the analyses at {joined(result.plan.analyses)} seeds."
        lines += [
            f"Loss: {result.unit} on the validation text. ± is a 95% interval over seeds.",
            "Difference: from the baseline, seed by seed, at this length of training. These "
            f"intervals hold all together at 95%, and one within ±{result.margin:.3g} is "
            f"equivalent.{planned if result.plan.analyses else ''}",
        ]
    if decide(result).longer:
        lines.append("Longer training: ± is a 90% interval, since only one direction is in doubt.")
    if any(group.recall for group in result.groups):
        lines.append(
            f"Solved: seeds that got 90% right at the hardest of data={result.task or 'recall'}. "
            "Capacity is the hardest at 90%. It and the shares right are medians over seeds."
        )
    if len(result.peers) > 1 and (alike := joined(matched(result.peers))):
        lines.append(f"Matched: {alike}.")
    for group in result.peers:
        if result.target and group.layout:
            lines.append(scaling_note(group.layout, size_of(group.first.config), result.target))
    lines.append(
        "FLOPs: one forward pass. Cache: all layers at the full context, 16-bit unless quantised."
    )
    return [line for line in lines + result.notes if line]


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
