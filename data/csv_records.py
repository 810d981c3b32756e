"""CSV and TSV as spreadsheets save them. Every cell stays the text that it was."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from .config import DELIMITERS, DataConfig
from .decoding import open_text
from .messages import DataError, Notes
from .records import RECORD_LIMIT, TEXT_NAMES, Record, fold, is_prose, too_large

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_NAME_OF = {delimiter: name for name, delimiter in DELIMITERS.items()}


class _StrayQuote(DataError):
    pass


@dataclass(frozen=True)
class _Table:
    """One way to read a file."""

    path: Path
    encoding: str
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter

    def rows(self) -> Iterator[Row]:
        """Those that are not blank."""
        start, size = 1, 0

        def lines() -> Iterator[str]:
            nonlocal size
            with open_text(self.path, self.encoding) as file:
                while line := file.readline(RECORD_LIMIT + 1):
                    if (size := size + len(line)) > RECORD_LIMIT:
                        raise too_large(self.path, start)
                    yield line

        csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
        reader = csv.reader(
            lines(),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=True,
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield start, cells
                start, size = reader.line_num + 1, 0
        except csv.Error as error:
            where = f"{self.path}, line {start:,}"
            if "end of data" in str(error):
                raise DataError(f"{where}: a quote is never closed. Is it truncated?") from None
            raise _StrayQuote(
                f'{where}: text follows a closing quote. Write a quote within quotes as "".'
            ) from None

    def sample(self) -> list[Row]:
        rows: list[Row] = []
        with suppress(DataError):  # under the right delimiter, the full reading reports it
            rows.extend(islice(self.rows(), 100))
        return rows


def csv_records(path: Path, encoding: str, config: DataConfig, notes: Notes) -> Iterator[Record]:
    table = _find_dialect(path, encoding, config, notes)
    if not (sample := table.sample()):
        next(table.rows(), None)  # raises the fault, unless the file is just empty
        return
    line, header = _find_header(sample, config)
    if config.header and line != config.header:
        raise DataError(
            f"{path} has no row that starts on line {config.header}. Check data.header."
        )
    if config.header is None and not _names_text(header, config):
        _check_header(path, line, header, sample, config)
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        table = replace(table, padded=True)
        header = dict(table.sample()).get(line, header)

    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if count > 1 and (_names_text([name], config) or (name and not _names_text(names, config))):
            raise DataError(
                f"{path}, line {line}: {count} columns are called {name!r}. Rename one."
            )
    for number, cells in table.rows():
        if number < line:
            notes.add("skipped {n} line{s} above the header; data.header decides", path.name)
        elif line and cells == header:
            notes.add("skipped {n} repeat{s} of the header", path.name, count=number > line)
        elif len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise DataError(
                f"{path}, line {number:,}: {len(cells)} field(s) in a table of {len(names)}. "
                f"Is it truncated, or is a {_NAME_OF[table.delimiter]} or a line break not in "
                "quotes? data.delimiter and data.header set the layout."
            )
        elif number > line:
            yield number, dict(zip(names, cells, strict=False))


def _find_dialect(path: Path, encoding: str, config: DataConfig, notes: Notes) -> _Table:
    tabs = config.format == "tsv" or bool({".tsv", ".tab"} & set(map(str.lower, path.suffixes)))
    usual = "\t" if tabs else ","
    chosen = config.delimiter and DELIMITERS.get(config.delimiter, config.delimiter)

    def fit(table: _Table) -> tuple[bool, bool, float, bool]:
        if not (rows := table.sample()):
            return False, False, 0, False
        _, header = _find_header(rows, config)
        named, wide = _names_text(header, config), len(header) > 1
        even = sum(len(cells) == len(header) for _, cells in rows) / len(rows)
        return named, wide and (named or even > 0.5), even, table.delimiter == usual

    tables = [_Table(path, encoding, d) for d in ([chosen] if chosen else DELIMITERS.values())]
    if tables[0].delimiter == "\t" or not chosen:
        tables.append(_Table(path, encoding, "\t", quoted=False))
    table = max(tables, key=fit)
    if table.delimiter == "\t":  # many programs write TSV with no quoting; only all of it can tell
        table = replace(table, quoted=True)
        try:
            for _ in table.rows():
                pass
        except _StrayQuote:
            table = replace(table, quoted=False)
            notes.add("its quotes do not enclose fields, so they are read as text", path.name)
    if not chosen and table.delimiter != usual:
        found = (
            f"split at each {_NAME_OF[table.delimiter]}" if fit(table)[1] else "read as one column"
        )
        notes.add(f"{found}; data.delimiter decides", path.name)
    return table


def _find_header(rows: list[Row], config: DataConfig) -> Row:
    if config.header == 0:
        return 0, [str(number + 1) for number in range(len(rows[0][1]))]
    if config.header:
        return next((row for row in rows if row[0] == config.header), rows[0])
    # A title stops short of the header below it, though it may be padded with empty cells.
    reach = [max(i for i, cell in enumerate(cells, 1) if cell.strip()) for _, cells in rows]
    for index, (_, cells) in enumerate(rows[:20]):
        widest = max(reach[:index], default=0) < max(2, reach[index])
        alone = reach[index] == 1 < max(reach[index : index + 2])
        if widest and not alone and _names_text(cells, config):
            return rows[index]
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    least = min(2, max(reach))
    full = (row for row, n in zip(rows, reach, strict=True) if len(row[1]) == width and n >= least)
    return next(full, rows[0])


def _names_text(cells: list[str], config: DataConfig) -> bool:
    wanted = {fold(config.column)} if config.column else TEXT_NAMES
    return any(fold(cell) in wanted for cell in cells)


def _check_header(
    path: Path, line: int, header: list[str], sample: list[Row], config: DataConfig
) -> None:
    """Refuse a header that may be the first record, which would be lost."""
    below = [cell for number, cells in sample if number > line for cell in cells[:1]]
    like_data = any(
        re.search(r"^[\d\W]*\d[\d\W]*$|\w[.!?。]$|(\S+\s+){4}", c[:200]) for c in header
    )
    if like_data or (len(header) == 1 and not config.column and not is_prose(below)):
        shown = ", ".join(repr(cell[:40]) for cell in header)
        raise DataError(
            f"{path}, line {line}: cannot tell whether {shown} is a header. Set data.header={line} "
            "if it is, or data.header=0 if there is none; the columns are then 1, 2 and so on."
        )
