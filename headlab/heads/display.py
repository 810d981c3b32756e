"""The tables and pictures of `heads`, `prune` and `convert`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headlab.files import atomic_write

Result = dict[str, Any]  # what --json prints, or one row of it


def columns(rows: list[Result], forms: dict[str, str]) -> dict[str, list[str]]:
    """A table, from each column's title and the format string that a row fills."""
    return {title: [form.format_map(row) for row in rows] for title, form in forms.items()}


@contextmanager
def chart(path: Path, model: str, xlabel: str, ylabel: str) -> Iterator[Axes]:
    """Axes to draw on. Afterwards they are saved as a PNG, with a legend."""
    figure = Figure(figsize=(7.2, 4.6), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.set_title(Path(model).name, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    yield axes
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=130)
