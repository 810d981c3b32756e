"""The report's pictures. A group has one colour in all of them."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from io import BytesIO
from statistics import fmean

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from headlab.tools.tables import count
from headlab.wording import printable, size

from .decision import decide
from .rows import Comparison, Row
from .tables import LEVEL

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers go on from there.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#8C564B")
MARKERS = "osD^vP"
INK = "#333333"
Series = Mapping[int, Mapping[int, float]]  # by position on the x axis, then by seed


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    png: bytes


def draw_charts(result: Comparison) -> list[Chart]:
    """Those that there are figures for."""
    charts, peers = [], replace(result, rows=result.peers)  # of a ladder, the largest size
    with matplotlib.rc_context(
        {
            "text.parse_math": False,  # a name may hold a $
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.formatter.useoffset": False,
            "grid.color": "#ececec",
            "legend.frameon": False,
            "lines.markersize": 5,
        }
    ):
        for name, (title, draw) in CHARTS.items():
            figure = Figure(figsize=(8, 4), layout="constrained")
            if caption := draw(peers, figure):
                figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
                png = BytesIO()
                figure.savefig(png, format="png", dpi=150, bbox_inches="tight", pad_inches=0.15)
                charts.append(Chart(name, title, caption, png.getvalue()))
    return charts


def look(result: Comparison, row: Row) -> tuple[str, str]:
    """Its colour and marker."""
    if row is result.baseline:
        return INK, MARKERS[0]
    index = [other for other in result.rows if other is not result.baseline].index(row)
    return COLOURS[index % len(COLOURS)], MARKERS[(index + 1) % len(MARKERS)]


def band(axes: Axes, result: Comparison, row: Row, series: Series) -> None:
    """The mean over seeds, shaded from the lowest seed to the highest."""
    if not series:
        return
    colour, marker = look(result, row)
    x = sorted(series)
    low, mean, high = ([of(series[at].values()) for at in x] for of in (min, fmean, max))
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    marker = marker if len(x) <= 12 else ""
    axes.plot(x, mean, color=colour, marker=marker, label=printable(row.name))


def add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")


def doubling_axis(
    axes: Axes, ticks: Collection[float], label: Callable[[float], str] = "{:,}".format
) -> None:
    axes.set_xscale("log", base=2)
    kept: list[float] = []
    for tick in sorted(ticks):  # labels that would collide are dropped
        if not kept or tick / kept[-1] > (max(ticks) / min(ticks)) ** 0.1:
            kept.append(tick)
    axes.set_xticks(kept, [label(tick) for tick in kept])
    axes.xaxis.set_minor_locator(NullLocator())


def differences(result: Comparison, figure: Figure) -> str | None:
    gaps = {row: row.gap for row in result.rows if row.gap}
    if not gaps:
        return None
    figure.set_figheight(1.5 + 0.45 * len(gaps))
    axes = figure.subplots()
    axes.axvspan(-result.margin, result.margin, color="#009E73", alpha=0.1, linewidth=0)
    axes.axvline(0, color=INK, linewidth=1)
    for y, (row, gap) in enumerate(gaps.items()):
        colour, marker = look(result, row)
        axes.errorbar(gap.mean, y, xerr=gap.half_width, color=colour, marker=marker, capsize=4)
        seeds = list(gap.pairs.values())
        axes.plot(seeds, [y + 0.22] * len(seeds), ".", color=colour, alpha=0.5)
        axes.text(1.02, y, row.verdict, transform=axes.get_yaxis_transform(), va="center")
    axes.set_yticks(range(len(gaps)), [printable(row.name) for row in gaps])
    axes.set_ylim(len(gaps) - 0.4, -0.6)
    axes.grid(False, axis="y")
    base = printable(result.baseline.name)
    axes.set_xlabel(f"← better      loss minus that of {base}, {result.unit}      worse →")
    return (
        f"Bars are intervals that hold all together at {LEVEL}, and dots are single seeds. "
        f"A bar wholly inside the shaded margin of ±{result.margin:.3g} is equivalent."
    )


def loss_against_cache(result: Comparison, figure: Figure) -> str | None:
    axes = figure.subplots()
    target, chosen = result.plan.read_target(), decide(result).row
    sizes: set[float] = {row.cache for row in result.rows}
    sizes |= {target.cache_budget} if target else set()
    octaves = max(1, math.log2(max(sizes) / min(sizes)))
    places = {}
    for row in result.rows:
        tied = [other for other in result.rows if other.cache == row.cache]
        shift = 0.04 * octaves * (tied.index(row) - (len(tied) - 1) / 2)
        places[row] = place = row.cache * 2**shift
        colour, marker = look(result, row)
        seeds = list(row.group.values(result.metric).values())
        axes.plot([place] * len(seeds), seeds, ".", color=colour, alpha=0.45)
        name = printable(row.at_target.layout if row.at_target else row.name)
        name += " (take this)" * (row is chosen)
        axes.plot(place, row.paired_loss, marker, color=colour, ms=8, label=name)
    x, y = zip(*((places[row], row.paired_loss) for row in result.frontier), strict=True)
    axes.plot(x, y, "--o", color="#888888", lw=1, ms=16, mfc="none", zorder=1, label="frontier")
    doubling_axis(axes, sizes, size)
    axes.margins(0.1)
    axes.set(xlabel="KV cache per token, at 16 bits unless quantised")
    axes.set(ylabel=f"validation loss, {result.unit}")
    if target:
        axes.axvline(target.cache_budget, color="#B00020", lw=1.2, label="budget")
        limits = axes.get_xlim()
        axes.axvspan(target.cache_budget, limits[1], color="#B00020", alpha=0.05, linewidth=0)
        axes.set(xlim=limits, xlabel=f"KV cache of {target.size}")
    add_legend(figure, axes)
    return (
        "Lower left is better. Dots are single seeds, and equal caches stand side by side. The "
        "frontier goes by mean loss alone: the verdicts say which of these gaps are real."
    )


def gap_against_size(result: Comparison, figure: Figure) -> str | None:
    if not (trends := result.trends):
        return None
    axes = figure.subplots()
    axes.axhline(0, color=INK, linewidth=1)
    for index, trend in enumerate(trends):
        colour, marker = COLOURS[index % len(COLOURS)], MARKERS[(index + 1) % len(MARKERS)]
        shift = 2 ** (0.06 * (index - (len(trends) - 1) / 2))  # side by side
        means, halves = zip(
            *((g.mean, g.half_width or 0) for g in trend.gaps.values()), strict=True
        )
        x, name = [params * shift for params in trend.gaps], printable(trend.name)
        axes.errorbar(x, means, halves, color=colour, marker=marker, capsize=3, label=name)
        if trend.predicted:
            axes.vlines(trend.larger * shift, *trend.predicted, color=colour, lw=7, alpha=0.3)
    doubling_axis(axes, {n for trend in trends for n in (*trend.gaps, trend.larger)}, count)
    axes.set(xlabel="parameters", ylabel=f"loss minus that of {printable(trends[0].baseline)}")
    add_legend(figure, axes)
    return (
        f"Bars are {LEVEL} intervals over seeds. The pale ones are for a size that was not trained,"
        " and hold only if the gap keeps to a line. The other charts show the largest size."
    )


def loss_curves(result: Comparison, figure: Figure) -> str | None:
    column = result.metric.replace("_", "/")
    curves: dict[Row, dict[int, dict[int, float]]] = {row: {} for row in result.rows}
    for row, series in curves.items():
        by_seed = {seed: c for seed, run in row.group.runs.items() if (c := run.curve(column))}
        for tokens in set.intersection(*map(set, by_seed.values())) if by_seed else ():
            if tokens:  # the untrained loss would flatten the rest
                series[tokens] = {seed: curve[tokens] for seed, curve in by_seed.items()}
    if not any(curves.values()):
        return None
    left, right = figure.subplots(1, 2, sharex=True)
    base = curves[result.baseline]
    for row, series in curves.items():
        band(left, result, row, series)
        gaps = {
            x: {seed: loss - base[x][seed] for seed, loss in losses.items() if seed in base[x]}
            for x, losses in series.items()
            if losses.keys() & base.get(x, {})
        }
        band(right, result, row, gaps)
    left.set(xlabel="tokens trained on", ylabel=f"validation loss, {result.unit}")
    right.set(xlabel="tokens trained on", ylabel="minus the baseline's, seed by seed")
    left.xaxis.set_major_formatter(EngFormatter(sep=""))
    add_legend(figure, left)
    return (
        "Lines are means, and bands run from the lowest seed to the highest. Points before the "
        "last read at most train.eval_tokens of the validation text."
    )


def recall_by_distance(result: Comparison, figure: Figure) -> str | None:
    distances = {distance for row in result.rows for distance in row.recall_by_distance}
    if not distances:
        return None
    axes = figure.subplots()
    axes.axhline(0, color="#999999", linewidth=1)
    for row in result.rows:
        band(axes, result, row, row.recall_by_distance)
    doubling_axis(axes, distances)
    axes.set(xlabel="tokens between a span and its copy", ylabel="nats saved per token")
    add_legend(figure, axes)
    return "Higher is better, and 0 is no copying. Bands run from the lowest seed to the highest."


def decode_speed(result: Comparison, figure: Figure) -> str | None:
    contexts = {context for row in result.rows for context in row.decode_speed}
    if not contexts:
        return None
    axes = figure.subplots()
    for row in result.rows:
        band(axes, result, row, {x: {0: speed} for x, speed in row.decode_speed.items()})
    doubling_axis(axes, contexts)
    axes.set(xlabel="tokens in the cache, for each row", ylabel="tokens per second, all rows")
    axes.set_ylim(bottom=0)
    add_legend(figure, axes)
    return "Each step reads the whole cache, so a smaller one counts for more as the context grows."


CHARTS: dict[str, tuple[str, Callable[[Comparison, Figure], str | None]]] = {
    "gap_vs_size": ("Does the gap change with size?", gap_against_size),
    "differences": ("Is the gap real?", differences),
    "loss_vs_cache": ("Loss against cache size", loss_against_cache),
    "loss_curves": ("Loss during training", loss_curves),
    "recall": ("Recall against distance", recall_by_distance),
    "decode_speed": ("Decoding speed against context", decode_speed),
}
