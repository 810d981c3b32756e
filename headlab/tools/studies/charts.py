"""The report's pictures, as PNG and SVG. A group has one name, colour and mark in all of them.

Each function in CHARTS draws on the axes that it is given, and returns a caption that explains its
marks. A chart on which no group appears is left out.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headlab.tools.tables import count
from headlab.wording import size

from .comparison import Comparison
from .groups import Group

MARKERS = "osD^vP*X"
BANDS = "Lines are medians, and bands run from the lowest seed to the highest."
SEED_DOTS: Any = {"marker": ".", "linewidth": 0, "alpha": 0.45, "label": None}
STYLE: Any = ["seaborn-v0_8-whitegrid", "seaborn-v0_8-colorblind", {"text.parse_math": False}]
Curves = Collection[dict[int, float]]  # one for each seed


@matplotlib.style.context(STYLE)  # without mathematics, since a name may hold a $
def draw_charts(result: Comparison, folder: Path) -> dict[Path, str]:
    """Returns the files, with their captions."""
    captions = {}
    for name, draw in CHARTS.items():
        figure = Figure(figsize=(9, 4.8), layout="constrained")
        axes = figure.add_subplot()
        caption = draw(result, axes)
        marks, labels = axes.get_legend_handles_labels()
        png = folder / f"{name}.png"
        if marks:
            figure.legend(marks, labels, loc="outside upper center", ncols=3)
            figure.supxlabel(fill(caption, 130), fontsize=9)
            captions[png] = caption
        for file in png, png.with_suffix(".svg"):
            file.unlink(missing_ok=True)  # an earlier report may have had a chart that this lacks
            if marks:
                figure.savefig(file, dpi=150, bbox_inches="tight")
    return captions


def style(result: Comparison, group: Group) -> Any:
    index = result.peers.index(group)
    return {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "label": group.label}


def bands(result: Comparison, axes: Axes, curves_of: Callable[[Group], Curves]) -> None:
    """Each group's median over seeds, shaded from its lowest seed to its highest."""
    for group in result.peers:
        curves, look = curves_of(group), style(result, group)
        if curves and (x := sorted(set.intersection(*map(set, curves)))):
            if len(x) > 10:  # a loss's first point would flatten the rest
                del x[0]
            low, middle, high = np.percentile([[y[n] for n in x] for y in curves], (0, 50, 100), 0)
            axes.fill_between(x, low, high, color=look["color"], alpha=0.15)
            axes.plot(x, middle, **look, markevery=1 + len(x) // 12)


def doubling_axis(axes: Axes, show: Callable[[float], str] = "{:,.0f}".format) -> None:
    low, high = axes.dataLim.intervalx
    if 0 < low <= high:  # out to powers of two, so that a narrow range gets ticks too
        limits = 2 ** np.floor(np.log2(low)) / 1.1, 2 ** np.ceil(np.log2(high)) * 1.1
        axes.set_xscale("log", base=2)
        axes.set_xlim(limits)
        axes.locator_params("x", numticks=5)
    axes.xaxis.set_major_formatter(lambda x, _: show(x))


def beside(axes: Axes) -> Axes:
    """A second panel to the right, with the same x axis."""
    halves = axes.figure.add_gridspec(1, 2)
    axes.set_subplotspec(halves[0])
    return axes.figure.add_subplot(halves[1], sharex=axes)


def against_cache(result: Comparison, axes: Axes) -> str:
    """Loss and recall side by side, or the one of them that was measured."""

    def mark(panel: Axes, group: Group, value: float, seeds: Collection[float]) -> None:
        look = style(result, group)
        panel.plot([group.cache] * len(seeds), list(seeds), **look | SEED_DOTS)
        panel.plot(group.cache, value, **look, markersize=9, linewidth=0)

    caption = "Large marks are layouts, and dots are single seeds."
    if not result.task:
        for group in result.peers:
            mark(axes, group, group.paired_loss, group.losses.values())
        frontier = sorted((group.cache, group.paired_loss) for group in result.frontier)
        axes.plot(*np.transpose(frontier), "k--", alpha=0.4)
        axes.set(title="Loss: lower is better", ylabel=f"validation loss, {result.unit}")
        caption += " The dashes join those whose mean loss no smaller cache beats."
    if recalls := {group: group.recall for group in result.peers if group.recall}:
        right = axes if result.task else beside(axes)
        for group, recall in recalls.items():
            mark(right, group, recall.capacity, recall.capacities)
        right.set(
            title="Capacity: higher is better",
            ylabel=f"{counted(result)} at 90% right, median",
            ylim=(-1, 1.08 * recall.hardest),
        )
    for panel in axes.figure.axes:
        panel.set_xlabel(f"cache for {result.target.size}" if result.target else "cache as trained")
        if result.target:
            panel.axvline(result.target.cache_budget, color="red")
    doubling_axis(axes, size)
    return f"{caption} The red line is the budget." if result.target else caption


def counted(result: Comparison) -> str:
    return "swaps" if result.task == "swaps" else "pairs recalled"


def gap_against_size(result: Comparison, axes: Axes) -> str:
    axes.axhline(0, color="gray")
    for trend in result.trends:
        points = [(params, gap.mean, gap.half_width) for params, gap in trend.gaps.items()]
        look = style(result, trend.largest) | {"label": trend.largest.layout_name}
        axes.errorbar(*np.transpose(points), capsize=4, **look)
    doubling_axis(axes, count)
    axes.set(
        title="Does the gap change with size?",
        xlabel="parameters",
        ylabel=f"loss minus that of {result.baseline.layout_name}",
    )
    return "Bars are 95% intervals over seeds. The other charts show the largest size."


def differences(result: Comparison, axes: Axes) -> str:
    gaps = {group: group.gap for group in result.peers if group.gap}
    axes.axvspan(-result.margin, result.margin, color="#e3f3ec", zorder=0)
    axes.axvline(0, color="gray")
    for y, (group, gap) in enumerate(gaps.items()):
        look, seeds = style(result, group), list(gap.pairs.values())
        axes.errorbar(gap.mean, y, xerr=gap.half_width, capsize=4, **look)
        axes.plot(seeds, [y + 0.15] * len(seeds), **look | SEED_DOTS)
    axes.set_yticks(range(len(gaps)), [f"{g.label}: {g.verdict}" for g in gaps])
    axes.set(
        title="Is the gap real?",
        ylim=(len(gaps) - 0.4, -0.6),
        xlabel=f"← better    loss minus that of {result.baseline.label}, {result.unit}    worse →",
    )
    return (
        "Bars are intervals that hold all together at 95%, and dots are single seeds. "
        f"A bar wholly inside the shaded margin of ±{result.margin:.3g} is equivalent."
    )


def accuracy(result: Comparison, axes: Axes) -> str:
    bands(result, axes, lambda group: group.recall.curves if group.recall else ())
    axes.axhline(0.9, color="gray", linestyle=":")
    axes.set(title="Accuracy", xlabel=counted(result), ylabel="share right", ylim=(0, 1.03))
    return f"{BANDS} Capacity goes by the dotted line."


def loss_curves(result: Comparison, axes: Axes) -> str:
    validated = len(result.baseline.first.curve(result.metric)) > 2
    column, name = (result.metric, "Validation") if validated else ("train/loss", "Training")

    def gaps(group: Group) -> Curves:
        seeds = group.runs.keys() & result.baseline.runs
        pairs = ([g.runs[seed].curve(column) for g in (group, result.baseline)] for seed in seeds)
        return [{x: own[x] - base[x] for x in own if x in base} for own, base in pairs]

    bands(result, axes, lambda group: [run.curve("train/loss") for run in group.runs.values()])
    bands(result, right := beside(axes), gaps)
    axes.set(title="Training loss", xlabel="tokens trained on", ylabel="nats per token")
    right.set(title=f"{name} loss minus the baseline's", xlabel="tokens trained on")
    axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens))
    return f"{BANDS} On the right, each seed is set against the baseline's run with that seed."


def copying(result: Comparison, axes: Axes) -> str:
    bands(result, axes, lambda group: group.copies.values())
    axes.axhspan(-0.03, 0.03, color="#f3f3f3", zorder=0)
    doubling_axis(axes)
    axes.set(
        title="Copying against distance",
        xlabel="tokens between a span of the text and its copy",
        ylabel="nats saved per token",
    )
    return f"{BANDS} Higher is better, and the grey strip is no copying."


def decode_speed(result: Comparison, axes: Axes) -> str:
    bands(result, axes, lambda group: [group.decode_by_context])
    doubling_axis(axes)
    axes.set(
        title="Decoding speed against context",
        xlabel="tokens in the cache, for each row",
        ylabel="tokens per second, all rows",
        ylim=0,
    )
    return "Each mark is the median of several timings, and higher is better."


CHARTS = {  # the report opens with the first
    "loss_vs_cache": against_cache,
    "gap_vs_size": gap_against_size,
    "differences": differences,
    "accuracy": accuracy,
    "loss_curves": loss_curves,
    "recall": copying,
    "decode_speed": decode_speed,
}
