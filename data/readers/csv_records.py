"""CSV and TSV as spreadsheets save them. Every cell stays the text that it was."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import mode
from typing import Any

from ..config import DataConfig, require_one_of
from ..messages import DataError, Notes
from .file import File
from .records import RECORD_LIMIT, Record, is_prose, names_text
from .text import decode

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
UNIT = "line"
COLUMN_LIMIT = 100_000
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}

csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))


def records(file: File, kind: str, config: DataConfig, notes: Notes) -> Iterator[Record]:
    usual = "tab" if kind == "tsv" else "comma"
    path, head = file.path, list(islice(lines(file, Notes()), 200))

    def rows(text: Iterable[str], **dialect: Any) -> Iterator[Row]:
        """Those that are not blank."""
        reader, start = csv.reader(text, **dialect), 1
        try:
            for cells in reader:
                if len(cells) > COLUMN_LIMIT or sum(map(len, cells)) > RECORD_LIMIT:
                    raise csv.Error(f"{len(cells)} fields are over a limit")
                if any(map(str.strip, cells)):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {start:,}: {error}. Is it truncated, or is a record over "
                f"{RECORD_LIMIT:,} characters or {COLUMN_LIMIT:,} columns? "
                'Write a quote within quotes as "".'
            ) from None

    def fit(name: str) -> tuple[Any, ...]:
        """First a header that names the text, then rows of one width."""
        sample = list(rows(head, delimiter=DELIMITERS[name])) or [(1, ["?"])]
        _, header = find_header(sample, config)
        named = names_text(header, config.column)
        even = sum(len(cells) == len(header) for _, cells in sample) / len(sample)
        return named, len(header) > 1 and (named or even > 0.5), even, name == usual

    name_of = {delimiter: name for name, delimiter in DELIMITERS.items()}
    between = config.delimiter or max(DELIMITERS, key=fit)
    between = name_of.get(between, between)
    require_one_of("data.delimiter", between, *DELIMITERS)
    if not config.delimiter and between != usual:
        how = f"split at each {between}" if fit(between)[1] else "read as one column"
        notes.add(f"{how}; data.delimiter decides", path.name)
    dialect: dict[str, Any] = {"delimiter": DELIMITERS[between]}
    if between == "tab":  # many programs write TSV with no quoting; only all of it can tell
        try:
            deque(rows(lines(file, Notes()), strict=True, **dialect), 0)
        except DataError as error:
            if "expected after" in str(error):
                dialect["quoting"] = csv.QUOTE_NONE
                notes.add("quotes do not enclose fields, so they are read as text", path.name)

    if not (sample := list(rows(head, **dialect))):
        return
    line, header = find_header(sample, config)
    if config.header and line != config.header:
        raise DataError(
            f"{path} has no row that starts on line {config.header}. Check data.header."
        )
    if config.header is None and not names_text(header, config.column):
        below = (cells[0] for number, cells in sample if number > line)
        if like_data(header) or (len(header) == 1 and not config.column and not is_prose(below)):
            raise DataError(  # if it is the first record, that would be lost
                f"{path}, line {line}: cannot tell whether {header!s:.200} is a header. Set "
                f"data.header={line} if it is, or data.header=0 for columns called 1, 2 and so on."
            )
    if {cell[:1] for cell in header[1:]} == {" "}:  # a space follows each delimiter
        dialect["skipinitialspace"] = True
        header = dict(rows(head, **dialect)).get(line, header)
    names = [cell.strip() for cell in header[: reach(header)]]
    needed = [name for name in names if names_text([name], config.column)] or filter(None, names)
    for name, count in Counter(needed).items():
        if count > 1:
            raise DataError(f"{path}: {count} columns are called {name!r}. Rename one.")

    for number, cells in rows(lines(file, notes), strict=True, **dialect):
        if number < line:
            notes.add("skipped {n} line{s} above the header; data.header decides", path.name)
        elif line and cells == header:
            notes.add("skipped {n} repeat{s} of the header", path.name, number > line)
        elif len(cells) < len(names) or any(map(str.strip, cells[len(header) :])):
            raise DataError(
                f"{path}, line {number:,}: {len(cells)} field(s) in a table of {len(names)}. "
                f"Is it truncated, or is a {between} or a line break not in quotes? "
                "data.delimiter and data.header set the layout."
            )
        else:
            if any(map(str.strip, cells[len(names) :])):  # under headings that are blank
                last, where = len(names) - 1, f"{path.name}, line {number:,}"
                cells[last] = DELIMITERS[between].join(cells[last : reach(cells)])
                notes.add("joined what spills over in {n} row{s} to the last named column", where)
            yield number, dict(zip(names, cells, strict=False))


def lines(file: File, notes: Notes) -> Iterator[str]:
    rest = ""
    for piece in decode(file, notes):
        *whole, rest = (rest + piece).split("\n")
        yield from (line + "\n" for line in whole)
        if len(rest) > RECORD_LIMIT:
            raise DataError(
                f"{file.path} has a line of over {RECORD_LIMIT:,} characters. Set data.format=text."
            )
    yield rest


def find_header(rows: list[Row], config: DataConfig) -> Row:
    if config.header == 0:
        return 0, [str(number + 1) for number in range(len(rows[0][1]))]
    if config.header:
        return next((row for row in rows if row[0] == config.header), rows[0])
    table = [cells for _, cells in rows]
    # A title stops short of the header below it, though it may be padded with empty cells.
    reaches = list(map(reach, table))
    for index, cells in enumerate(table[:20]):
        widest = max(reaches[:index], default=0) < max(2, reaches[index])
        alone = reaches[index] == 1 < max(reaches[index : index + 2])
        if widest and not alone and names_text(cells, config.column):
            return rows[index]
    width, least = mode(map(len, reversed(table))), min(2, max(reaches))
    index = next((i for i, row in enumerate(table) if len(row) == width and reaches[i] >= least), 0)
    # A row of headings may group the columns, with gaps between them or above a name for the text.
    if len(rows) > index + 2 and not like_data(names := table[index + 1]):
        gaps = not all(map(str.strip, table[index][1 : reaches[index]])) and all(names[1:])
        named = [i for i, name in enumerate(names) if names_text([name], config.column)]
        index += gaps or is_prose(c[i] for c in table[index + 2 :] for i in named if i < len(c))
    return rows[index]


def reach(cells: list[str]) -> int:
    """How many cells there are up to the last that is not blank."""
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def like_data(cells: list[str]) -> bool:
    """A number, a date or a sentence, where a header has names."""
    return any(re.search(r"^[\d\W]*\d[\d\W]*$|\w[.!?。]$|(\S+\s+){4}", c[:200]) for c in cells)
