"""The report's pictures. A group has one colour in all of them.

Each function in CHARTS draws on the axes that it is given and returns the caption. A chart on which
no group appears is left out.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headlab.tools.tables import count
from headlab.wording import size

from .comparison import Comparison
from .decision import label
from .groups import Group

MARKERS = "osD^v"
STYLE: Any = [
    "seaborn-v0_8-whitegrid",
    "seaborn-v0_8-colorblind",
    {"text.parse_math": False, "axes.titleweight": "bold"},  # a name may hold a $
]
Curves = Collection[dict[int, float]]  # one for each seed


def draw_charts(result: Comparison, folder: Path) -> dict[Path, str]:
    """Returns the files, with their captions."""
    captions = {}
    with matplotlib.style.context(STYLE):
        for name, draw in CHARTS.items():
            png = folder / f"{name}.png"
            png.unlink(missing_ok=True)  # an earlier report may have had a chart that this lacks
            figure = Figure(figsize=(8, 4), layout="constrained")
            axes = figure.add_subplot()
            caption = draw(result, axes)
            lines, names = axes.get_legend_handles_labels()
            if lines:
                figure.legend(lines, names, loc="outside right center")
            if lines or axes.containers:  # error bars
                figure.savefig(png, dpi=150, bbox_inches="tight")
                captions[png] = caption
    return captions


def style(result: Comparison, group: Group) -> dict[str, Any]:
    index = result.peers.index(group)
    return {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)]}


def bands(result: Comparison, axes: Axes, curves_of: Callable[[Group], Curves]) -> None:
    """Each group's mean over seeds, shaded from its lowest seed to its highest."""
    for group in result.peers:
        curves, look = curves_of(group), style(result, group)
        # The loss before training would flatten the rest.
        if curves and (x := sorted(set.intersection(*map(set, curves)) - {0})):
            y = np.array([[curve[at] for at in x] for curve in curves])
            axes.fill_between(x, y.min(0), y.max(0), color=look["color"], alpha=0.15)
            axes.plot(x, y.mean(0), **look, markevery=1 + len(x) // 12, label=group.name)


def doubling_axis(axes: Axes, show: Callable[[float], str] = "{:,.0f}".format) -> None:
    low, high = axes.dataLim.intervalx
    if 0 < 4 * low <= high:  # a narrower range would get too few ticks
        axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: show(x))


def differences(result: Comparison, axes: Axes) -> str:
    gaps = {group: group.gap for group in result.peers if group.gap}
    axes.figure.set(figheight=1.5 + len(gaps) / 2)
    axes.axvspan(-result.margin, result.margin, color="#e3f3ec", zorder=0)
    axes.axvline(0, color="gray")
    for y, (group, gap) in enumerate(gaps.items()):
        look, seeds = style(result, group), list(gap.pairs.values())
        axes.errorbar(gap.mean, y, xerr=gap.half_width, capsize=4, **look)
        axes.plot(seeds, [y + 0.22] * len(seeds), ".", color=look["color"], alpha=0.5)
    axes.set_yticks(range(len(gaps)), [f"{g.name}: {g.verdict}" for g in gaps])
    axes.set(
        title="Is the gap real?",
        ylim=(len(gaps) - 0.4, -0.6),
        xlabel=f"← better    loss minus that of {result.baseline.name}, {result.unit}    worse →",
    )
    return (
        "Bars are intervals that hold all together at 95%, and dots are single seeds. "
        f"A bar wholly inside the shaded margin of ±{result.margin:.3g} is equivalent."
    )


def loss_against_cache(result: Comparison, axes: Axes) -> str:
    for group in result.peers:
        look, seeds = style(result, group), list(group.losses.values())
        axes.plot([group.cache] * len(seeds), seeds, ".", color=look["color"], alpha=0.45)
        axes.plot(group.cache, group.paired_loss, **look, ms=8, lw=0, label=label(group))
    frontier = sorted((g.cache, g.paired_loss) for g in result.peers if g.on_frontier)
    axes.plot(*zip(*frontier, strict=True), "--o", c="gray", ms=16, mfc="none", label="frontier")
    if result.target:
        axes.axvline(result.target.cache_budget, color="red", label="budget")
    doubling_axis(axes, size)
    axes.margins(0.1)
    axes.set(
        title="Loss against cache size",
        xlabel=f"KV cache of {result.target.size}" if result.target else "KV cache as trained",
        ylabel=f"validation loss, {result.unit}",
    )
    return (
        "Lower left is better, and dots are single seeds. The frontier goes by mean loss alone: "
        "the verdicts say which of these gaps are real."
    )


def gap_against_size(result: Comparison, axes: Axes) -> str:
    axes.axhline(0, color="gray")
    for trend in result.trends:
        points = [(params, gap.mean, gap.half_width) for params, gap in trend.gaps.items()]
        look = style(result, trend.largest)
        axes.errorbar(*np.transpose(points), capsize=4, label=trend.largest.layout_name, **look)
    doubling_axis(axes, count)
    axes.set(
        title="Does the gap change with size?",
        xlabel="parameters",
        ylabel=f"loss minus that of {result.baseline.layout_name}",
    )
    return "Bars are 95% intervals over seeds. The other charts show the largest size."


def loss_curves(result: Comparison, axes: Axes) -> str:
    def losses(group: Group) -> dict[int, dict[int, float]]:
        return {seed: run.curve(result.metric) for seed, run in group.runs.items()}

    def gaps(group: Group) -> Curves:
        return [
            {x: y - base[seed][x] for x, y in curve.items() if x in base[seed]}
            for seed, curve in losses(group).items()
            if seed in base
        ]

    base = losses(result.baseline)
    bands(result, axes, lambda group: losses(group).values())
    halves = axes.figure.add_gridspec(1, 2)
    axes.set_subplotspec(halves[0])
    right = axes.figure.add_subplot(halves[1], sharex=axes)
    bands(result, right, gaps)
    axes.set(
        title="Loss during training",
        xlabel="tokens trained on",
        ylabel=f"validation loss, {result.unit}",
    )
    right.set(xlabel="tokens trained on", ylabel="minus the baseline's, seed by seed")
    axes.xaxis.set_major_formatter(lambda tokens, _: count(tokens))
    return (
        "Lines are means, and bands run from the lowest seed to the highest. Points before the "
        "last read at most train.eval_tokens of the validation text."
    )


def recall_by_distance(result: Comparison, axes: Axes) -> str:
    bands(result, axes, lambda group: group.recalls.values())
    axes.axhspan(-0.03, 0.03, color="#f3f3f3", zorder=0)
    doubling_axis(axes)
    axes.set(
        title="Recall against distance",
        xlabel="tokens between a span and its copy",
        ylabel="nats saved per token",
    )
    return "Higher is better, and the grey strip is no copying. Bands span the seeds."


def decode_speed(result: Comparison, axes: Axes) -> str:
    bands(result, axes, lambda group: [group.decode_by_context])
    doubling_axis(axes)
    axes.set(
        title="Decoding speed against context",
        xlabel="tokens in the cache, for each row",
        ylabel="tokens per second, all rows",
        ylim=0,
    )
    return "Each step reads the whole cache, so a smaller one counts for more as the context grows."


CHARTS = {
    "gap_vs_size": gap_against_size,
    "differences": differences,
    "loss_vs_cache": loss_against_cache,
    "loss_curves": loss_curves,
    "recall": recall_by_distance,
    "decode_speed": decode_speed,
}
