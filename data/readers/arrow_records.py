"""Parquet and Arrow tables, read a few rows at a time."""

import tempfile
from collections.abc import Iterator

import pyarrow
import pyarrow.parquet

from ..messages import DataError
from .file import BLOCK, File

UNIT = "row"


def records(file: File, kind: str, *unused: object) -> Iterator[tuple[int, object]]:
    return enumerate(rows(file, kind), 1)


def rows(file: File, kind: str) -> Iterator[object]:
    with file.open() as source, tempfile.TemporaryFile() as copy:
        if not (file.path.is_file() and source.read(4) in (b"PAR1", b"ARRO", b"\xff" * 4)):
            copy.writelines(file.blocks())  # unpacked, since these formats are read out of order
            source = copy
        source.seek(0)
        try:
            if kind == "parquet":
                table = pyarrow.parquet.ParquetFile(source, buffer_size=BLOCK, pre_buffer=False)
                groups = map(table.metadata.row_group, range(table.num_row_groups))
                file.check_size(sum(group.total_byte_size for group in groups))
                batches = table.iter_batches(batch_size=128, use_threads=False)
            else:  # Arrow's file format is its stream format after eight bytes
                source.seek(8 if source.read(6) == b"ARROW1" else 0)
                batches = pyarrow.ipc.open_stream(source)
            for batch in batches:
                batch.validate(full=True)  # damaged offsets would crash the process
                for start in range(0, len(batch), 128):
                    yield from batch.slice(start, 128).to_pylist()
        except (pyarrow.ArrowException, OSError, UnicodeError, MemoryError) as error:
            raise DataError(f"{file.path} is empty, truncated or not {kind}: {error}") from None
