"""The settings choose a source. Each kind is imported only by a run that reads one."""

import os
from functools import partial
from pathlib import Path

from .cache import content_hash
from .config import DataConfig
from .documents import Source
from .messages import DataError


def open_source(data: DataConfig) -> Source:
    if data.path:
        source = open_files(data.path, data)
    elif data.from_hub:
        from .hub import open_hub

        source = open_hub(data)
    elif data.name == "python":
        from .python_library import open_library

        source = open_library()
    else:
        from .remote import SHAKESPEARE_SHA256, read_shakespeare

        source = Source("shakespeare", SHAKESPEARE_SHA256, read_shakespeare)
    if data.val_path:
        given = open_files(data.val_path, data)
        return source._replace(val=given.val or given, remarks=[*source.remarks, *given.remarks])
    return source


def open_files(pattern: str, data: DataConfig) -> Source:
    """A file that is named outright is always read. A zip is a folder."""
    from .readers.file import File, format_of
    from .readers.formats import read_file

    path = Path(os.path.expanduser(pattern))  # noqa: PTH111 - Path's raises on ~name
    if path.is_file() and format_of(path) != "zip":
        file = File.at(path, data.encoding)
        read = partial(read_file, file, data.format or format_of(path), data)
        source = Source(pattern, content_hash([path]) + path.name, read, [file])
    else:
        from .readers.folders import open_folder

        source = open_folder(pattern, data)
    if data.column and {data.format or format_of(file.path) for file in source.files} == {"text"}:
        raise DataError(
            f"{path} is read as plain text, which has no columns. "
            "Leave out data.column, or set data.format to csv, tsv, json or parquet."
        )
    return source
