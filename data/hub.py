"""Hugging Face data sets, streamed at one revision."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import dataset_info

from . import cache
from .config import DataConfig
from .messages import DataError, Notes, say
from .readers.records import documents
from .readers.splits import SPLIT
from .remote import OFFLINE_DATA, TIMEOUT, require_hub
from .sources import Document, Source

MAX_TOKENS = 100_000_000  # some data sets would fill any disk
VAL_TOKENS = 200_000  # five bytes are read for each, so this is 1 MB of validation text
PRESETS = {  # id, subset, validation split, limit in tokens
    "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1", "validation", 10**9),
    "tinystories": ("roneneldan/TinyStories", None, "validation", 50_000_000),
    "fineweb_edu": ("HuggingFaceFW/fineweb-edu", "sample-10BT", None, MAX_TOKENS),
}


def open_hub(config: DataConfig) -> Source:
    own = config.hub and (config.hub, None, None, MAX_TOKENS)
    name, subset, val_split, max_tokens = own or PRESETS[config.name]
    subset = config.subset or subset
    one_text = not own and config.name == "wikitext"  # its rows are the lines of one document
    revision = find_revision(name, config.revision)
    key = cache.digest(name, subset, revision)

    def open_split(split: str, limit: int) -> Source:
        def read(notes: Notes) -> Iterator[Document]:
            rows = stream(name, subset, revision, split)
            if one_text:
                yield (row["text"] for row in rows)
            else:
                yield from documents(enumerate(rows, 1), name, config.column, notes, "row")

        return Source(f"{name} ({split})", key + split, read, revision=revision, max_tokens=limit)

    def find_validation(folder: Path) -> None:
        found = (s for s in stream(name, subset, revision) if (m := SPLIT.match(s)) and m["val"])
        (folder / "split").write_text(next(found, ""))

    if own and config.find_splits:  # cached, so that a later run needs no network
        val_split = (cache.cache_entry(f"hub/{key}", find_validation) / "split").read_text()
    if config.val_fraction or val_split == config.split:
        val_split = None
    val_split = config.val_split or val_split
    val = open_split(val_split, max_tokens if one_text else VAL_TOKENS) if val_split else None
    return open_split(config.split, max_tokens)._replace(val=val)


def find_revision(name: str, wanted: str | None) -> str:
    """The commit that a branch or tag stands for. Without the Hub, the one that it last did."""
    if wanted and re.fullmatch("[0-9a-f]{40}", wanted):
        return wanted
    last_seen = cache.root() / f"revision-{cache.digest(name, wanted)}"
    try:
        commit = str(dataset_info(name, revision=wanted, timeout=TIMEOUT).sha)
    except Exception as error:  # the client's errors share no base class
        if not last_seen.exists():
            raise unreadable(name, error) from None
        say(f"the Hub does not answer for {name}, so the revision is the last one seen")
        return last_seen.read_text()
    with suppress(OSError):  # the cache may be read-only
        last_seen.parent.mkdir(parents=True, exist_ok=True)
        last_seen.write_text(commit)
    return commit


def stream(name: str, subset: str | None, revision: str, split: str | None = None) -> Iterator[Any]:
    """A split's rows, fetched only as far as they are read. With no split, the splits' names."""
    import datasets

    # Each would send a request to another host, and neither is needed to read the rows.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        require_hub()
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
        if builder.name == "csv":  # which would read "NA" as a missing value
            builder.config.na_filter = False
        yield from builder.as_streaming_dataset(split)
    except Exception as error:  # of many libraries, and all about the data set or the connection
        raise unreadable(name, error) from None


def unreadable(name: str, error: Exception) -> DataError:
    return DataError(
        f"Cannot read the data set {name} ({type(error).__name__}: {error}). Check the network, "
        f"data.hub, data.subset, data.split, data.val_split and data.revision. {OFFLINE_DATA}"
    )
