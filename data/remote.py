"""All that needs the network: Hub data sets, GPT-2's vocabulary and Tiny Shakespeare."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import cache
from .messages import DataError, Notes, say

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TIMEOUT = 5  # seconds

_OFFLINE_DATA = "data=python and data.path=YOUR_TEXT need no network."
_OFFLINE_TOKENIZERS = "tokenizer=bpe, char and bytes need no network."


def read_shakespeare(notes: Notes) -> Iterator[list[str]]:
    from http.client import HTTPException
    from urllib.request import urlopen

    def download(folder: Path) -> None:
        say(f"downloading {SHAKESPEARE_URL}")
        try:
            with urlopen(SHAKESPEARE_URL, timeout=TIMEOUT) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            raise DataError(
                f"Cannot download {SHAKESPEARE_URL}: {error}. {_OFFLINE_DATA}"
            ) from None
        if hashlib.sha256(content).hexdigest() != SHAKESPEARE_SHA256:
            raise DataError(
                f"{SHAKESPEARE_URL} has the wrong SHA-256: it has changed, or a proxy answered. "
                + _OFFLINE_DATA
            )
        (folder / "input.txt").write_bytes(content)

    file = cache.root() / "downloads/shakespeare/input.txt"
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != SHAKESPEARE_SHA256:
        cache.cache_entry("downloads/shakespeare", download)
    yield [file.read_text("utf-8")]


def model_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return Path(cached)
    _require_hub(model, _OFFLINE_TOKENIZERS)
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the client's errors share no base class
        raise DataError(
            f"Cannot download {name} of {model}: {error} {_OFFLINE_TOKENIZERS}"
        ) from None


def stream_rows(name: str, subset: str | None, split: str) -> Iterator[dict[str, Any]]:
    """A data set's rows, fetched only as far as they are read."""
    if not Path(name).is_dir():
        _require_hub(name, _OFFLINE_DATA)
    import datasets

    # Each would send a request to another host, and neither is needed to read the rows.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        rows = datasets.load_dataset(name, subset, split=split, streaming=True)
        if rows.info.builder_name == "csv":  # which would read "NA" as a missing value
            rows = datasets.load_dataset(name, subset, split=split, streaming=True, na_filter=False)
        yield from rows
    except Exception as error:  # of many libraries, and all about the data set or the connection
        raise DataError(
            f"Cannot read the data set {name}: {str(error).rstrip('.')}. "
            f"Check data.hub, data.subset, data.split and data.val_split. {_OFFLINE_DATA}"
        ) from None


def _require_hub(name: str, choices: str) -> None:
    """Fail now: with no network, the clients go on trying for minutes."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=TIMEOUT, follow_redirects=False)
    except Exception as error:  # any answer will do, so this is the lack of one
        raise DataError(
            f"Cannot reach the Hugging Face Hub for {name} ({type(error).__name__}). {choices}"
        ) from None
