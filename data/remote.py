"""Single files from the network: Tiny Shakespeare and GPT-2's vocabulary."""

import hashlib
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from .cache import cache_entry, root
from .messages import DataError, Notes, say
from .sources import Document

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TIMEOUT = 5  # seconds
OFFLINE_DATA = "data=python and data.path=YOUR_TEXT need no network."


def read_shakespeare(notes: Notes) -> Iterator[Document]:
    file = root() / "downloads/shakespeare/input.txt"
    if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != SHAKESPEARE_SHA256:
        cache_entry("downloads/shakespeare", download_shakespeare)
    yield [file.read_text("utf-8")]


def download_shakespeare(folder: Path) -> None:
    say(f"downloading {SHAKESPEARE_URL}")
    try:
        with urlopen(SHAKESPEARE_URL, timeout=TIMEOUT) as response:
            content = response.read()
        if hashlib.sha256(content).hexdigest() != SHAKESPEARE_SHA256:
            raise HTTPException("it has the wrong SHA-256, so it has changed or a proxy answered")
    except (OSError, HTTPException) as error:
        raise DataError(f"Cannot download {SHAKESPEARE_URL}: {error}. {OFFLINE_DATA}") from None
    (folder / "input.txt").write_bytes(content)


def gpt2_tokenizer_file() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    model, name = "openai-community/gpt2", "tokenizer.json"
    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return Path(cached)
    try:
        require_hub()
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the client's errors share no base class
        raise DataError(
            f"Cannot download {name} of {model}: {error}. "
            "tokenizer=bpe, char and bytes need no network."
        ) from None


def require_hub() -> None:
    """Fail now: with no network, the clients go on trying for minutes. Any answer will do."""
    from huggingface_hub import constants, get_session

    get_session().head(constants.ENDPOINT, timeout=TIMEOUT, follow_redirects=False)
