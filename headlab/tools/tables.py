"""Tables that line up in a terminal and can be pasted into Markdown."""

from collections.abc import Collection

from headlab.wording import printable

Table = dict[str, list[str]]  # columns by title; the first names the rows


def format_table(table: Table, words: Collection[str] = ()) -> str:
    """The first column and those titled in `words` align left. The rest are figures."""
    columns = []
    for index, (title, cells) in enumerate(table.items()):
        texts = [printable(text).replace("|", r"\|") for text in (title, *cells)]
        width = max(3, *map(len, texts))
        left = index == 0 or title in words
        head, *body = (text.ljust(width) if left else text.rjust(width) for text in texts)
        columns.append([head, "-" * (width - 1) + ("-" if left else ":"), *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def count(value: float | None) -> str:
    """As in 2.36M."""
    if value is None:
        return ""
    for suffix in ("", "k", "M", "G"):
        if value < 999.5:
            return f"{value:.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"
