"""The report's pictures. A group has one colour in all of them.

Each function in CHARTS draws on the axes that it is given and returns the caption, or None if
there is nothing to draw.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headlab.tools.tables import count
from headlab.wording import printable, size

from .decision import decide, label
from .groups import Group
from .results import Comparison

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers go on from there.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C564B")
MARKERS = "sD^vP"
INK = "#333333"
STYLE: Any = {
    "text.parse_math": False,  # a name may hold a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#ececec",
    "lines.markersize": 5,
}
Series = Mapping[int, Mapping[int, float]]  # by position on the x axis, then by seed


@dataclass
class Chart:
    title: str
    caption: str
    png: Path


def draw_charts(result: Comparison, folder: Path) -> list[Chart]:
    charts = []
    with matplotlib.rc_context(STYLE):
        for name, (title, draw) in CHARTS.items():
            png = folder / f"{name}.png"
            png.unlink(missing_ok=True)  # an earlier report may have had a chart that this lacks
            figure = Figure(figsize=(8, 4), layout="constrained")
            axes = figure.add_subplot()
            if caption := draw(result, axes):
                figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
                if (entries := axes.get_legend_handles_labels())[0]:
                    figure.legend(*entries, loc="outside right center", frameon=False)
                figure.savefig(png, dpi=150, bbox_inches="tight")
                charts.append(Chart(title, caption, png))
    return charts


def style(result: Comparison, group: Group) -> dict[str, Any]:
    if group is result.baseline:
        return {"color": INK, "marker": "o"}
    index = [other for other in result.peers if other.gap].index(group)
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def bands(result: Comparison, axes: Axes, series_of: Callable[[Group], Series]) -> set[int]:
    """Each group's mean over seeds, shaded from its lowest seed to its highest. Returns the x's."""
    drawn: set[int] = set()
    for group in result.peers:
        if series := series_of(group):
            x, look = sorted(series), style(result, group)
            low, mean, high = ([of(series[at].values()) for at in x] for of in (min, fmean, max))
            axes.fill_between(x, low, high, color=look["color"], alpha=0.15, linewidth=0)
            axes.plot(x, mean, **look, markevery=1 + len(x) // 12, label=printable(group.name))
            drawn.update(x)
    return drawn


def doubling_axis(axes: Axes, ticks: Collection[int], show: Callable[[int], str] = str) -> None:
    axes.set_xscale("log", base=2)
    kept: list[int] = []
    for tick in sorted(ticks):  # labels that would collide are dropped
        if not kept or tick / kept[-1] > (max(ticks) / min(ticks)) ** 0.2:
            kept.append(tick)
    axes.set_xticks(kept, map(show, kept))
    axes.minorticks_off()


def differences(result: Comparison, axes: Axes) -> str | None:
    gaps = {group: group.gap for group in result.peers if group.gap}
    if not gaps:
        return None
    axes.figure.set(figheight=1.5 + 0.45 * len(gaps))
    axes.axvspan(-result.margin, result.margin, color="#e3f3ec", zorder=0)
    axes.axvline(0, color=INK, linewidth=1)
    for y, (group, gap) in enumerate(gaps.items()):
        look, seeds = style(result, group), list(gap.pairs.values())
        axes.errorbar(gap.mean, y, xerr=gap.half_width, capsize=4, **look)
        axes.plot(seeds, [y + 0.22] * len(seeds), ".", color=look["color"], alpha=0.5)
    axes.set_yticks(range(len(gaps)), [f"{printable(g.name)}: {g.verdict}" for g in gaps])
    base = printable(result.baseline.name)
    axes.set(
        ylim=(len(gaps) - 0.4, -0.6),
        xlabel=f"← better      loss minus that of {base}, {result.unit}      worse →",
    )
    return (
        "Bars are intervals that hold all together at 95%, and dots are single seeds. "
        f"A bar wholly inside the shaded margin of ±{result.margin:.3g} is equivalent."
    )


def loss_against_cache(result: Comparison, axes: Axes) -> str:
    target, choice = result.plan.read_target(), decide(result).choice
    for group in result.peers:
        look, seeds = style(result, group), list(group.values(result.metric).values())
        axes.plot([group.cache] * len(seeds), seeds, ".", color=look["color"], alpha=0.45)
        name = printable(label(group)) + (" (take this)" if group is choice else "")
        axes.plot(group.cache, group.paired_loss, **look, ms=8, lw=0, label=name)
    frontier = sorted((g.cache, g.paired_loss) for g in result.peers if g.on_frontier)
    axes.plot(*zip(*frontier, strict=True), "--o", c="gray", ms=16, mfc="none", label="frontier")
    sizes, where = {group.cache for group in result.peers}, "at the training context"
    if target:
        axes.axvline(target.cache_budget, color="#B00020", label="budget")
        sizes, where = sizes | {target.cache_budget}, f"of {target.size}"
    doubling_axis(axes, sizes - {0}, size)
    axes.margins(0.1)
    axes.set(xlabel=f"KV cache {where}", ylabel=f"validation loss, {result.unit}")
    return (
        "Lower left is better, and dots are single seeds. The frontier goes by mean loss alone: "
        "the verdicts say which of these gaps are real."
    )


def gap_against_size(result: Comparison, axes: Axes) -> str | None:
    if not result.trends:
        return None
    axes.axhline(0, color=INK, linewidth=1)
    for trend in result.trends:
        x, gaps = list(trend.gaps), trend.gaps.values()
        means, halves = [gap.mean for gap in gaps], [gap.half_width or 0 for gap in gaps]
        look = style(result, trend.largest)
        axes.errorbar(x, means, halves, capsize=3, label=printable(trend.name), **look)
    doubling_axis(axes, x, count)
    base = printable(result.baseline.layout_name)
    axes.set(xlabel="parameters", ylabel=f"loss minus that of {base}")
    return "Bars are 95% intervals over seeds. The other charts show the largest size."


def loss_curves(result: Comparison, axes: Axes) -> str | None:
    def losses(group: Group) -> Series:
        column = result.metric.replace("_", "/")
        curves = {seed: run.curve(column) for seed, run in group.runs.items()}
        shared = set.intersection(*map(set, curves.values())) - {0}  # 0 would flatten the rest
        return {x: {seed: curve[x] for seed, curve in curves.items()} for x in shared}

    def gaps(group: Group) -> Series:
        own, seeds = losses(group), group.runs.keys() & result.baseline.runs.keys()
        return {x: {s: own[x][s] - base[x][s] for s in seeds} for x in own if x in base and seeds}

    if not (base := losses(result.baseline)):
        return None
    halves = axes.figure.add_gridspec(1, 2)
    axes.set_subplotspec(halves[0])
    right = axes.figure.add_subplot(halves[1], sharex=axes)
    bands(result, axes, losses)
    bands(result, right, gaps)
    axes.set(xlabel="tokens trained on", ylabel=f"validation loss, {result.unit}")
    right.set(xlabel="tokens trained on", ylabel="minus the baseline's, seed by seed")
    axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens))
    return (
        "Lines are means, and bands run from the lowest seed to the highest. Points before the "
        "last read at most train.eval_tokens of the validation text."
    )


def recall_by_distance(result: Comparison, axes: Axes) -> str | None:
    if not (distances := bands(result, axes, lambda group: group.recall_by_distance)):
        return None
    axes.axhspan(-0.03, 0.03, color="#f3f3f3", zorder=0)
    doubling_axis(axes, distances)
    axes.set(xlabel="tokens between a span and its copy", ylabel="nats saved per token")
    return "Higher is better, and the grey strip is no copying. Bands span the seeds."


def decode_speed(result: Comparison, axes: Axes) -> str | None:
    contexts = bands(result, axes, lambda g: {x: {0: y} for x, y in g.decode_by_context.items()})
    if not contexts:
        return None
    doubling_axis(axes, contexts)
    axes.set(xlabel="tokens in the cache, for each row", ylabel="tokens per second, all rows")
    axes.set_ylim(bottom=0)
    return "Each step reads the whole cache, so a smaller one counts for more as the context grows."


CHARTS = {
    "gap_vs_size": ("Does the gap change with size?", gap_against_size),
    "differences": ("Is the gap real?", differences),
    "loss_vs_cache": ("Loss against cache size", loss_against_cache),
    "loss_curves": ("Loss during training", loss_curves),
    "recall": ("Recall against distance", recall_by_distance),
    "decode_speed": ("Decoding speed against context", decode_speed),
}
