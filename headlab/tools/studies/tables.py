"""A comparison as figures for programs, and as tables and sentences for people."""

from collections.abc import Callable, Sequence
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tools.tables import Table, count, format_table
from headlab.wording import printable, size

from .decision import decide
from .groups import differing
from .rows import Comparison, Row, Trend
from .statistics import ALPHA, SEED_COUNTS, Estimate

LEVEL = f"{1 - ALPHA:.0%}"
WORDS = (
    "Group",
    "Verdict",
    "At the target",
    "Fits",
    "With size",
)  # the columns that are not figures


def bounds(name: str, value: Estimate | None) -> dict[str, float | None]:
    low, high = (value and value.interval) or (None, None)
    return {name: value.mean if value else None, f"{name}_low": low, f"{name}_high": high}


def record(result: Comparison, row: Row) -> dict[str, Any]:
    """One row of the CSV file and of the W&B table."""
    summary = row.group.first.summary
    return {
        "name": row.name,
        "seeds": len(row.group.runs),
        "verdict": row.verdict,
        "val_loss": fmean(row.group.values("val_loss").values()),
        "val_bpb": fmean(row.group.values("val_bpb").values()),
        **bounds("loss", row.loss),
        **bounds("difference", row.gap),
        "paired": row.gap and bool(row.gap.pairs),
        "seeds_needed": row.seeds_needed,
        **bounds("recall", row.recall),
        "lr": row.group.lr,
        "tokens": summary["tokens"],
        "params": summary["params"],
        "flops_per_token": summary.get("flops_per_token"),
        "kv_bytes_per_token": row.cache_bytes,
        "on_frontier": row in result.frontier,
        "train_tokens_per_second": row.train_speed,
        "decode_tokens_per_second": row.decode_speed.get(result.decode_context or 0),
    }


def as_json(result: Comparison) -> dict[str, Any]:
    keys = differing([row.group for row in result.rows])
    groups = [
        record(result, row)
        | {
            "settings": {key: row.group.settings.get(key) for key in keys},
            "against": row.against and row.against.name,
            "at_target": row.at_target and vars(row.at_target),
            "runs": [str(run.folder) for run in row.group.runs.values()],
            "val_loss_by_lr": row.group.loss_by_lr(),
            "recall_by_distance": {d: fmean(s.values()) for d, s in row.recall_by_distance.items()},
            "decode_by_context": row.decode_speed,
        }
        for row in result.rows
    ]
    decision = decide(result)
    chosen = decision.row.at_target if decision.row else None
    recommendation = {
        "name": decision.row and decision.row.name,
        "reason": decision.text,
        "layout": chosen and chosen.layout,
        "cache_bytes": chosen and chosen.cache_bytes,
    }
    return {
        "decision": decision.text or None,
        "recommendation": recommendation if result.plan.target else None,
        "trends": [trend_record(trend) for trend in result.trends],
        "looks": result.plan.looks,
        "baseline": result.baseline.name,
        "metric": result.metric,
        "margin": result.margin,
        "decode_context": result.decode_context,
        "groups": groups,
        "warnings": result.warnings,
        "left_out": [{"run": str(run.folder), "reason": run.problem} for run in result.left_out],
    }


def trend_record(trend: Trend) -> dict[str, Any]:
    return {
        "name": trend.name,
        "baseline": trend.baseline,
        "trend": trend.direction,
        "gaps": [{"params": n, **bounds("difference", gap)} for n, gap in trend.gaps.items()],
        **bounds("slope", trend.slope),
        "larger_params": trend.larger,
        "larger_interval": trend.predicted,
        "held_out_interval": trend.held_out,
    }


def plus_minus(value: Estimate | None, style: str) -> str:
    if value is None:
        return ""
    half = "" if value.half_width is None else f" ± {value.half_width:{style.lstrip('+')}}"
    return f"{value.mean:{style}}{half}"


def table(result: Comparison, columns: dict[str, Callable[[Row], str]]) -> Table:
    """Without the columns that no row has a figure for."""
    cells = {title: [cell(row) for row in result.rows] for title, cell in columns.items()}
    return {"Group": [row.name for row in result.rows]} | {t: c for t, c in cells.items() if any(c)}


def quality_table(result: Comparison) -> Table:
    return table(
        result,
        {
            "Seeds": lambda row: str(len(row.group.runs)),
            "Loss" if result.metric == "val_loss" else "Bits per byte": (
                lambda row: plus_minus(row.loss, ".4f")
            ),
            "Difference": lambda row: plus_minus(row.gap, "+.4f"),
            "Verdict": lambda row: row.verdict,
            "Recall": lambda row: plus_minus(row.recall, ".3f"),
        },
    )


def cost_table(result: Comparison) -> Table:
    def speed(value: float | None) -> str:
        return "" if value is None else f"{float(f'{value:.3g}'):,.0f}"

    def cache(row: Row) -> str:
        return (
            f"{size(row.cache_bytes)} ({row.cache_bytes / (row.against or row).cache_bytes:.3g}×)"
        )

    return table(
        result,
        {
            "Parameters": lambda row: f"{row.group.first.summary['params']:,}",
            "FLOPs/token": lambda row: count(row.typical("flops_per_token")),
            "Cache/token": cache,
            "Train tokens/s": lambda row: speed(row.train_speed),
            "Decode tokens/s": lambda row: speed(row.decode_speed.get(result.decode_context or 0)),
        },
    )


def target_table(result: Comparison) -> Table:
    """Empty without a budget."""
    if not (found := [(row.name, row.at_target) for row in result.peers if row.at_target]):
        return {}
    return {
        "Group": [name for name, _ in found],
        "At the target": [there.layout for _, there in found],
        "Cache": [size(there.cache_bytes) for _, there in found],
        "Fits": ["yes" if there.fits else "no" for _, there in found],
    }


def trend_table(result: Comparison) -> Table:
    """Empty without a ladder."""
    if not (trends := result.trends):
        return {}
    sizes = sorted({params for trend in trends for params in trend.gaps})
    return {
        f"Gap from {trends[0].baseline}": [trend.name for trend in trends],
        **{count(n): [plus_minus(trend.gaps.get(n), "+.3f") for trend in trends] for n in sizes},
        "With size": [trend.direction for trend in trends],
    }


def all_tables(result: Comparison) -> list[Table]:
    makers = trend_table, quality_table, cost_table, target_table, lr_table
    return [found for make in makers if (found := make(result))]


def lr_table(result: Comparison) -> Table:
    """Empty unless learning rates were swept."""
    if all(len(row.group.by_lr) == 1 for row in result.rows):
        return {}

    def at(lr: float) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            loss = row.group.loss_by_lr().get(lr)
            return "" if loss is None else f"{'best: ' * (lr == row.group.lr)}{loss:.4f}"

        return cell

    rates = sorted({lr for row in result.rows for lr in row.group.by_lr})
    return table(result, {f"Loss at lr={lr:g}": at(lr) for lr in rates})


def findings(result: Comparison) -> list[str]:
    """A sentence for each trend and each verdict. A ladder's verdicts are its largest size's."""
    lines = [trend_sentence(trend) for trend in result.trends]
    for row in result.peers:
        if not (row.gap and row.against):
            continue
        base = row.against.name
        low, high = row.gap.interval or (0, 0)
        between = f"{low:+.4f} to {high:+.4f}"
        if row.verdict == "equivalent":
            line = f"is equivalent to {base}: the gap, {between}, is within ±{result.margin:.3g}"
        elif row.verdict != "inconclusive":
            least, most = sorted([abs(low), abs(high)])
            line = f"is {row.verdict} than {base}, by {least:.4f} to {most:.4f} {result.unit}"
        elif row.gap.interval is None:
            line = f"against {base} is open: one seed cannot tell a gap from luck. "
            line += f"Start with {row.seeds_needed}"
        else:
            seeds = f"About {row.seeds_needed}" if row.seeds_needed else f"Over {SEED_COUNTS[-1]:,}"
            line = f"against {base} is open: the gap may be {between}. "
            line += f"{seeds} seeds in all would settle it"
        overfit = ", but the runs overfit" if row.overfit or row.against.overfit else ""
        lines.append(f"{row.name} {line}{overfit}.")
    for (row, other), gap in result.gaps.items():
        if other is not row.against:
            found = f"{plus_minus(gap, '+.4f')}, {result.between(row, other)}"
            lines.append(f"{row.name} against {other.name}: {found}.")
    return lines or ["All runs have the same settings, so there is nothing to compare them with."]


def trend_sentence(trend: Trend) -> str:
    found = "shows no trend" if trend.direction == "no trend" else trend.direction
    line = f"The gap of {trend.name} from {trend.baseline} {found} with size: "
    line += f"{plus_minus(trend.slope, '+.4f')} for each doubling."
    if trend.predicted:
        low, high = trend.predicted
        line += f" If that line holds, it is {low:+.3f} to {high:+.3f} at {count(trend.larger)}."
    if trend.held_out:
        (low, high), largest = trend.held_out, max(trend.gaps)
        seen = trend.gaps[largest].mean
        line += (
            f" The smaller sizes alone gave {low:+.3f} to {high:+.3f} for {count(largest)}, and "
        )
        line += f"that {'held' if low <= seen <= high else 'did not hold'}: it was {seen:+.3f}."
    return line


def legend(result: Comparison) -> list[str]:
    lines = [f"Loss: {result.unit} on the validation text. ± is a {LEVEL} interval over seeds."]
    if len(result.rows) > 1:
        swept = ", allowing for the choice of best learning rates" if lr_table(result) else ""
        if looks := result.plan.looks:
            swept += f", over the looks planned at {', '.join(map(str, looks))} seeds"
        whole = len(result.peers) == len(result.rows)
        base = result.baseline.name if whole else "the baseline of its size"
        lines.append(
            f"Difference: from {base}, seed by seed. These intervals hold all "
            f"together at {LEVEL}{swept}."
        )
    if len({len(row.group.runs) for row in result.rows}) > 1:
        lines.append("Losses over unequal seeds carry unequal luck: go by the differences.")
    return [
        *lines,
        "FLOPs: one forward pass. Cache: all layers over the context, at 16 bits unless quantised.",
        *result.notes,
    ]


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
        listed("Left out:\n", [f"{run}: {run.problem}" for run in result.left_out]),
        listed("To add the seeds:\n\n", commands, "    "),
    ]
    return "\n\n".join(filter(None, parts))
