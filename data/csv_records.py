"""CSV and TSV as spreadsheets save them. Every cell stays the text that it was."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from .archives import File
from .charset import decode
from .config import DELIMITERS, DataConfig
from .files import format_of
from .messages import DataError, Notes
from .records import RECORD_LIMIT, Record, is_prose, names_text, too_large

Row = tuple[int, list[str]]  # the line that it starts on, and its cells

COLUMN_LIMIT = 100_000
_NAME_OF = {delimiter: name for name, delimiter in DELIMITERS.items()}


class _StrayQuote(DataError):
    pass


@dataclass(frozen=True)
class _Table:
    """One way to read a file."""

    file: File
    encoding: str | None
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter

    def rows(self, notes: Notes) -> Iterator[Row]:
        """Those that are not blank."""
        path, start, size = self.file.path, 1, 0

        def lines() -> Iterator[str]:
            nonlocal size
            line = ""
            for piece in decode(self.file, self.encoding, notes):
                for part in io.StringIO(piece):
                    if (size := size + len(part)) > RECORD_LIMIT:
                        raise too_large(path, start)
                    if (line := line + part).endswith("\n"):
                        yield line
                        line = ""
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
                if len(cells) > COLUMN_LIMIT:
                    raise DataError(f"{path} is over the limit of {COLUMN_LIMIT:,} columns.")
                if any(map(str.strip, cells)):
                    yield start, cells
                start, size = reader.line_num + 1, 0
        except csv.Error as error:
            where = f"{path}, line {start:,}"
            if "end of data" in str(error):
                raise DataError(f"{where}: a quote is never closed. Is it truncated?") from None
            raise _StrayQuote(
                f'{where}: text follows a closing quote. Write a quote within quotes as "".'
            ) from None

    def sample(self) -> list[Row]:
        rows: list[Row] = []
        with suppress(DataError):  # under the right delimiter, the full reading reports it
            for line, cells in islice(self.rows(Notes()), 100):
                rows.append((line, [cell[:1000] for cell in cells]))
        return rows


def csv_records(file: File, config: DataConfig, notes: Notes) -> Iterator[Record]:
    path, table = file.path, _find_dialect(file, config, notes)
    if not (sample := table.sample()):
        next(table.rows(notes), None)  # raises the fault, unless the file is just empty
        return
    line, header = _find_header(sample, config)
    if config.header and line != config.header:
        raise DataError(
            f"{path} has no row that starts on line {config.header}. Check data.header."
        )
    if config.header is None and not names_text(header, config.column):
        below = [cells[0] for number, cells in sample if number > line]
        if _like_data(header) or (len(header) == 1 and not config.column and not is_prose(below)):
            shown = ", ".join(repr(cell[:40]) for cell in header)
            raise DataError(  # if it is the first record, that would be lost
                f"{path}, line {line}: cannot tell whether {shown} is a header. Set data.header="
                f"{line} if it is, or data.header=0 if there is none; the columns are then 1, 2, …"
            )
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        table = replace(table, padded=True)
        header = dict(table.sample()).get(line, header)

    names = [cell.strip() for cell in header[: _reach(header)]]
    for name, count in Counter(names).items():
        if count > 1 and (
            names_text([name], config.column) or (name and not names_text(names, config.column))
        ):
            raise DataError(
                f"{path}, line {line}: {count} columns are called {name!r}. Rename one."
            )
    for number, cells in table.rows(notes):
        if number < line:
            notes.add("skipped {n} line{s} above the header; data.header decides", path.name)
        elif line and cells == header:
            notes.add("skipped {n} repeat{s} of the header", path.name, count=number > line)
        elif len(cells) < len(names) or any(map(str.strip, cells[len(header) :])):
            raise DataError(
                f"{path}, line {number:,}: {len(cells)} field(s) in a table of {len(names)}. "
                f"Is it truncated, or is a {_NAME_OF[table.delimiter]} or a line break not in "
                "quotes? data.delimiter and data.header set the layout."
            )
        elif number > line:
            if len(cells) > len(names) and (spill := _reach(cells)) > len(names):
                cells[len(names) - 1] = table.delimiter.join(cells[len(names) - 1 : spill])
                where = f"{path.name}, line {number:,}"
                notes.add("joined what spills over in {n} row{s} to the last named column", where)
            yield number, dict(zip(names, cells, strict=False))


def _find_dialect(file: File, config: DataConfig, notes: Notes) -> _Table:
    path, encoding = file.path, config.encoding
    usual = "\t" if "tsv" in (config.format, format_of(path)) else ","
    chosen = config.delimiter and DELIMITERS.get(config.delimiter, config.delimiter)

    def fit(table: _Table) -> tuple[bool, bool, float, bool]:
        if not (rows := table.sample()):
            return False, False, 0, False
        _, header = _find_header(rows, config)
        named, wide = names_text(header, config.column), len(header) > 1
        even = sum(len(cells) == len(header) for _, cells in rows) / len(rows)
        return named, wide and (named or even > 0.5), even, table.delimiter == usual

    tables = [_Table(file, encoding, d) for d in ([chosen] if chosen else DELIMITERS.values())]
    if tables[0].delimiter == "\t" or not chosen:
        tables.append(_Table(file, encoding, "\t", quoted=False))
    table = max(tables, key=fit)
    if table.delimiter == "\t":  # many programs write TSV with no quoting; only all of it can tell
        table = replace(table, quoted=True)
        try:
            for _ in table.rows(Notes()):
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
    reach = [_reach(cells) for _, cells in rows]
    for index, (_, cells) in enumerate(rows[:20]):
        widest = max(reach[:index], default=0) < max(2, reach[index])
        alone = reach[index] == 1 < max(reach[index : index + 2])
        if widest and not alone and names_text(cells, config.column):
            return rows[index]
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    least = min(2, max(reach))
    full = (row for row, n in zip(rows, reach, strict=True) if len(row[1]) == width and n >= least)
    index = rows.index(next(full, rows[0]))
    # A row of headings may group the columns, with gaps between them or above a name for the text.
    if len(rows) > index + 2 and not _like_data(names := rows[index + 1][1]):
        gaps = not all(map(str.strip, rows[index][1][1 : reach[index]])) and all(names[1:])
        named = [i for i, name in enumerate(names) if names_text([name], config.column)]
        index += gaps or is_prose(c[i] for _, c in rows[index + 2 :] for i in named if i < len(c))
    return rows[index]


def _reach(cells: list[str]) -> int:
    return max(number for number, cell in enumerate(cells, 1) if cell.strip())


def _like_data(cells: list[str]) -> bool:
    return any(re.search(r"^[\d\W]*\d[\d\W]*$|\w[.!?。]$|(\S+\s+){4}", c[:200]) for c in cells)
