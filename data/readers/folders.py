"""The files that a folder, a glob or a zip stands for, and their documents."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from ..cache import digest
from ..config import DataConfig
from ..messages import DataError, Notes, say
from ..sources import Document, Source
from . import read_file
from .file import PACKED, File, content_hash, format_of
from .splits import divide, names_of
from .text import BinaryFile

FILE_LIMIT = 5_000_000
MEMBER_LIMIT = 1_000_000  # of one zip
DEPTH_LIMIT = 200
# What `save_to_disk` and `map` leave beside the rows.
ARROW_EXTRAS = r"(state|dataset_info|dataset_dict)\.json$|cache-\w+\.arrow$"
NEVER_TEXT = r"(?i)\.(png|jpe?g|gif|webp|ico|bmp|tiff?|mp[34]|wav|ogg|flac|mov|webm|[ot]tf|woff2?|py[cod]|s?o|a|dll|dylib|exe|class|jar|wasm)$"  # noqa: E501


def open_folder(pattern: str, config: DataConfig) -> Source:
    found = Notes()
    paths = find_paths(pattern, found)
    files = list_files(paths, config.encoding)
    train, val = divide(files, found) if config.find_splits else (files, [])
    if config.val_fraction:
        val = []
    elif val:
        found.add("found {n} file{s} of validation text", val[0].path.name, len(val))
    say(*found.lines())  # not with the cached notes: a hidden file changes no key
    content, names = content_hash(paths), names_of(files)

    def source(files: list[File]) -> Source:
        key = digest(content, [names[file] for file in files])
        return Source(pattern, key, partial(read_files, files, config), files)

    return source(train)._replace(val=source(val) if val else None)


def find_paths(pattern: str, notes: Notes) -> list[Path]:
    """Each file once, however many links lead to it, in an order that no file system changes."""
    path = Path(os.path.expanduser(pattern)).absolute()  # noqa: PTH111 - Path's raises on ~name
    # The longest part that exists is no glob, so a name with brackets is taken as it stands.
    base = next(filter(os.path.lexists, (path, *path.parents)))
    glob = path.relative_to(base).parts
    files: dict[Path, Path] = {}  # by real path
    seen, wants_hidden = set(), any(part.startswith(".") for part in glob)

    def visit(item: Path, parts: tuple[str, ...]) -> None:
        """`parts` is what is left of the glob. With none left, everything matches."""
        if len(files) > FILE_LIMIT or len(item.parts) > DEPTH_LIMIT:
            raise DataError(f"{pattern} has over {FILE_LIMIT:,} files or {DEPTH_LIMIT} levels.")
        if item.is_file():
            if parts in ((), ("**",)):
                files.setdefault(item.resolve(), item)
        elif not item.is_dir():
            if item == base or format_of(item) != "text" or re.search(PACKED, item.name):
                raise DataError(f"{item} is a broken link, or a loop of links. Mend or remove it.")
            notes.add("passed over {n} broken link{s}, loop{s} or special file{s}", item.name)
        elif (real := item.resolve(), parts) not in seen:
            seen.add((real, parts))
            if deep := parts[:1] == ("**",):
                visit(item, parts[1:])
            for name in sorted(fnmatch.filter(os.listdir(item), parts[0] if parts else "*")):  # noqa: PTH208
                child = item / name
                leads_up = child.is_dir() and real.is_relative_to(child.resolve())
                if name.startswith(".") and not (wants_hidden and parts):
                    notes.add("passed over {n} hidden file{s} or folder{s}", name)
                elif not leads_up:
                    visit(child, parts if deep else parts[1:])

    visit(base, glob)
    if not files:
        if glob:
            notes.add("no file or folder has or matches this name")
        raise notes.no_text(pattern)
    return sorted(files.values(), key=lambda file: file.parts)


def list_files(paths: list[Path], encoding: str | None) -> list[File]:
    """With each zip's members, in name order, in its place."""
    opened = lru_cache(1)(ZipFile)  # one at a time: a folder may hold thousands

    def members(archive: File) -> Iterator[File]:
        try:
            listing = opened(archive.path).infolist()
        except (BadZipFile, NotImplementedError, ValueError) as error:
            next(archive.blocks(), None)  # names a Git LFS pointer as that
            raise DataError(f"{archive.path} is truncated or not a zip file: {error}.") from None
        if len(listing) > MEMBER_LIMIT:
            raise DataError(f"{archive.path} has over {MEMBER_LIMIT:,} files.")
        archive.check_size(sum(info.file_size for info in listing))
        for info in sorted(listing, key=lambda info: info.filename.split("/")):
            if not re.search(r"(^|/)(\.[^./]|__MACOSX/|$)", info.filename):
                open_member = partial(lambda info: opened(archive.path).open(info), info)
                path = Path(f"{archive.path}/{info.filename}")
                yield File(path, info.file_size, open_member, encoding)

    files: list[File] = []
    for path in paths:
        file = File.at(path, encoding)
        files += members(file) if format_of(path) == "zip" else [file]
    if any(file.path.suffix == ".arrow" for file in files):
        return [file for file in files if not re.match(ARROW_EXTRAS, file.path.name)]
    return files


def read_files(files: Sequence[File], config: DataConfig, notes: Notes) -> Iterator[Document]:
    """Passes over what is empty or binary, unless it may be the corpus."""
    kinds = [config.format or format_of(file.path) for file in files]
    source_tree = kinds.count("text") > len(files) / 2 and not config.column
    text_size, binary = 0, []
    for file, kind in zip(files, kinds, strict=True):
        if kind == "json" and source_tree:
            from .json_records import has_records

            if not has_records(file):
                notes.add("read {n} JSON file{s} with no documents as plain text", file.path.name)
                kind = "text"
        try:
            found = read_file(file, kind, config, notes)
            if first := next(found, None):
                yield from chain([first], found)
                text_size += file.size
            else:
                notes.add("passed over {n} empty file{s}", file.path.name)
        except BinaryFile as error:
            if kind not in ("text", "zip"):
                raise
            notes.add("passed over {n} binary file{s}", file.path.name)
            if not re.search(NEVER_TEXT, file.path.name):
                binary.append((file.size, str(error)))
    if sum(size for size, _ in binary) > text_size:
        raise DataError(
            f"{max(binary)[1]} What cannot be read outweighs any text beside it, so it may be the "
            "corpus. If it is not, give a glob that leaves it out."
        )
