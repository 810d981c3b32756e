"""A comparison as figures for programs, and as tables and sentences for people."""

from collections.abc import Callable, Sequence
from statistics import fmean
from textwrap import fill
from typing import Any

from headlab.tables import Table, count, format_table, printable
from headlab.wording import size

from .comparison import Comparison, Row
from .groups import differing
from .statistics import ALPHA, SEED_COUNTS, Estimate

LEVEL = f"{1 - ALPHA:.0%}"
WORDS = ("Group", "Verdict")  # the columns that are not figures


def record(result: Comparison, row: Row) -> dict[str, Any]:
    """One row of the CSV file and of the W&B table."""

    def bounds(name: str, value: Estimate | None) -> dict[str, float | None]:
        low, high = (value and value.interval) or (None, None)
        return {name: value.mean if value else None, f"{name}_low": low, f"{name}_high": high}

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
        "train_tokens_per_second": row.typical("tokens_per_second"),
        "decode_tokens_per_second": row.decode_speed.get(result.decode_context or 0),
    }


def as_json(result: Comparison) -> dict[str, Any]:
    keys = differing([row.group for row in result.rows])
    groups = [
        record(result, row)
        | {
            "settings": {key: row.group.settings.get(key) for key in keys},
            "runs": [str(run.folder) for run in row.group.runs.values()],
            "val_loss_by_lr": row.group.loss_by_lr(),
            "recall_by_distance": {d: fmean(s.values()) for d, s in row.recall_by_distance.items()},
            "decode_by_context": row.decode_speed,
        }
        for row in result.rows
    ]
    return {
        "baseline": result.baseline.name,
        "metric": result.metric,
        "margin": result.margin,
        "decode_context": result.decode_context,
        "groups": groups,
        "warnings": result.warnings,
        "left_out": [{"run": str(run.folder), "reason": run.problem} for run in result.left_out],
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
        return f"{size(row.cache_bytes)} ({row.cache_bytes / result.baseline.cache_bytes:.3g}×)"

    return table(
        result,
        {
            "Parameters": lambda row: f"{row.group.first.summary['params']:,}",
            "FLOPs/token": lambda row: count(row.typical("flops_per_token")),
            "Cache/token": cache,
            "Train tokens/s": lambda row: speed(row.typical("tokens_per_second")),
            "Decode tokens/s": lambda row: speed(row.decode_speed.get(result.decode_context or 0)),
        },
    )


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
    """One sentence for each verdict."""
    base, lines = result.baseline.name, []
    for row in result.rows:
        if row.gap is None:
            continue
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
        lines.append(f"{row.name} {line}.")
    return lines or ["All runs have the same settings, so there is nothing to compare them with."]


def legend(result: Comparison) -> list[str]:
    lines = [f"Loss: {result.unit} on the validation text. ± is a {LEVEL} interval over seeds."]
    if len(result.rows) > 1:
        swept = ", allowing for the choice of best learning rates" if lr_table(result) else ""
        lines.append(
            f"Difference: from {result.baseline.name}, seed by seed. These intervals hold all "
            f"together at {LEVEL}{swept}."
        )
    return [
        *lines,
        "FLOPs: one forward pass. Cache: all layers, at 16 bits, over the training context.",
        *result.notes,
    ]


def as_text(result: Comparison, commands: Sequence[str]) -> str:
    """Markdown that reads well as it is."""

    def listed(title: str, lines: Sequence[str], mark: str = "- ") -> str:
        return title + "\n".join(mark + printable(line) for line in lines) if lines else ""

    parts = [
        *(format_table(make(result), WORDS) for make in (quality_table, cost_table, lr_table)),
        listed("", findings(result)),
        "\n".join(fill(printable(line), 100, subsequent_indent="  ") for line in legend(result)),
        listed("Warnings:\n", result.warnings),
        listed("Left out:\n", [f"{run}: {run.problem}" for run in result.left_out]),
        listed("To add the seeds:\n\n", commands, "    "),
    ]
    return "\n\n".join(filter(None, parts))
