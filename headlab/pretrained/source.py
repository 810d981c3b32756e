"""The files of a Hugging Face model: in a folder, in the download cache, or on the Hub."""

import json
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors

from headlab.errors import UserError
from headlab.wording import note, size

MAX_SETTINGS_BYTES = 16 << 20
MAX_TABLE_BYTES = 256 << 20  # tokenizer.json, and the index of shards
MAX_DEPTH = 64


class Source:
    def __init__(self, folder_or_id: str) -> None:
        self.name = folder_or_id
        folder = Path(folder_or_id).expanduser()
        self.folder = folder if folder.is_dir() else None
        self.snapshot: Path | None = None  # the first file's folder, so that all are of one commit
        self.unreachable = False

    @property
    def revision(self) -> str | None:
        return self.snapshot.name if self.snapshot else None

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has. What is at hand needs no network."""
        if self.folder:
            return next((self.folder / n for n in names if (self.folder / n).is_file()), None)
        for fetch in (self.cached, self.download):
            for name in names:
                if isinstance(path := fetch(name), str):
                    self.snapshot = self.snapshot or Path(path).parent
                    return Path(path)
        return None

    def need(self, name: str, cure: str = "") -> Path:
        if (path := self.find(name)) is None:
            raise UserError(f"{self.name} has no {name}. {cure}".strip())
        return path

    def optional(self, name: str) -> Path | None:
        """A file that a model can run without. A cache that lacks it still loads offline."""
        if self.unreachable and self.cached(name) is None:
            return None
        try:
            return self.find(name)
        except UserError as error:
            self.unreachable = True
            note(f"{error}. End tokens or a chat template may be missing.")
            return None

    def config_file(self) -> Path:
        if path := self.find("config.json"):
            return path
        if self.find("adapter_config.json"):
            raise UserError(
                f"{self.name} is an adapter, such as LoRA, not a whole model. Merge the adapter "
                "first, with peft: AutoPeftModelForCausalLM.from_pretrained(ADAPTER)"
                ".merge_and_unload().save_pretrained(DIR), and save its tokenizer there too"
            )
        raise UserError(f"{self.name} has no config.json. Give a model in transformers' format")

    def cached(self, name: str) -> object:
        """A path; None if unknown; or a marker that the Hub has no such file."""
        try:
            return hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        except errors.HFValidationError:
            return None  # the download says so

    def download(self, name: str) -> str | None:
        if self.cached(name) is not None:
            return None
        try:
            # With no network this fails at once, where the download would retry for half a minute.
            url = hub.hf_hub_url(self.name, name, revision=self.revision)
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return hub.hf_hub_download(self.name, name, revision=self.revision)
        except errors.RemoteEntryNotFoundError:
            self.record_absence(name)
            return None
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on Hugging Face, then run `hf auth login`"
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            problem = (
                "is not a folder here, nor a model on Hugging Face. Check the spelling; "
                "for a private model, run `hf auth login`"
            )
        except errors.OfflineModeIsEnabled:
            problem = f"has no {name} in the cache, and HF_HUB_OFFLINE is set. Unset it"
        except errors.HfHubHTTPError as error:
            if self.snapshot and error.response.status_code == 404:  # a mirror gives no reason
                self.record_absence(name)
                return None
            problem = (
                f"is not a folder here, and Hugging Face answered {error.response.status_code} "
                f"for its {name}. Check the spelling, or try again later"
            )
        except Exception as error:  # the client's transport errors share no base class with these
            problem = (
                f"is not a folder here, and its {name} cannot be downloaded from Hugging Face "
                f"({type(error).__name__}: {error}). Check the network, or give a local folder"
            )
        raise UserError(f"{self.name} {problem}")

    def record_absence(self, name: str) -> None:
        """In the cache's own way, so that the next load need not ask."""
        if self.snapshot:
            marker = self.snapshot.parents[1] / ".no_exist" / self.snapshot.name / name
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def read_config(model: str) -> dict[str, Any]:
    """The config.json that a path to it, a folder or a Hub id names. No weights are read."""
    path = Path(model).expanduser()
    return read_json(path if path.is_file() else Source(model).config_file())


def read_limited(path: Path, limit: int = MAX_SETTINGS_BYTES) -> bytes:
    with path.open("rb") as file:
        contents = file.read(limit + 1)
    if len(contents) > limit:
        raise UserError(f"{path} is over the limit of {size(limit)}. Is it the right file?")
    return contents


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    raw = read_limited(path, limit)
    too_deep = UserError(f"{path} nests deeper than the limit of {MAX_DEPTH}. Use another copy")
    try:
        contents = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if raw.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull`") from None
        raise UserError(f"{path} is not valid JSON ({error}). Use another copy of it") from None
    if not isinstance(contents, dict):
        raise UserError(f"{path} should hold a JSON object. Use another copy of it")
    level: list[Any] = [contents]
    for _ in range(MAX_DEPTH):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [value for value in chain.from_iterable(members) if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return contents
