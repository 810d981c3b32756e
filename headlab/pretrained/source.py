"""The files of a Hugging Face model: in a folder, in the download cache, or on the Hub."""

import json
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from headlab.errors import UserError
from headlab.files import user_path
from headlab.wording import note, size

from .families import Settings

MAX_SETTINGS_BYTES = 16 << 20
MAX_TABLE_BYTES = 256 << 20  # tokenizer.json, and the index of shards


class Source:
    def __init__(self, folder_or_id: str) -> None:
        self.name = folder_or_id
        self.commit: str | None = None  # that of the first file, so that all are of one
        self.unreachable = False

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has. What is at hand needs no network."""
        if (folder := user_path(self.name)).is_dir():
            return next(filter(Path.is_file, map(folder.joinpath, names)), None)
        for fetch in self.cached, self.download:
            for name in names:
                if isinstance(path := fetch(name), str):
                    self.commit = self.commit or Path(path).parent.name
                    return Path(path)
        return None

    def need(self, name: str, cure: str) -> Path:
        if (path := self.find(name)) is None:
            raise UserError(f"{self.name} has no {name}. {cure}")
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

    def config(self) -> Settings:
        if path := self.find("config.json"):
            return read_json(path)
        if self.find("adapter_config.json"):
            raise UserError(
                f"{self.name} is an adapter, such as LoRA, not a whole model. Merge the adapter "
                "first, with peft: AutoPeftModelForCausalLM.from_pretrained(ADAPTER)"
                ".merge_and_unload().save_pretrained(DIR), and save its tokenizer there too"
            )
        raise UserError(
            f"{self.name} has no config.json. Check the spelling, and that it is a model in "
            "transformers' format"
        )

    def cached(self, name: str) -> object:
        """A path; None if unknown; or a marker that the Hub has no such file."""
        try:
            return hub.try_to_load_from_cache(self.name, name, revision=self.commit)
        except errors.HFValidationError:
            return None  # the download says so

    def download(self, name: str) -> str | None:
        if self.cached(name) is not None:
            return None
        try:
            # With no network this fails at once, where the download would retry for half a minute.
            url = hub.hf_hub_url(self.name, name, revision=self.commit)
            hub.get_hf_file_metadata(url)
            return hub.hf_hub_download(self.name, name, revision=self.commit)
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on Hugging Face, then run `hf auth login`"
        except (errors.HFValidationError, errors.RepositoryNotFoundError):
            problem = (
                "is not a folder here, nor a model on Hugging Face. Check the spelling; "
                "for a private model, run `hf auth login`"
            )
        except Exception as error:  # the client's transport errors share no base class
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                self.record_absence(name)
                return None
            problem = (
                f"is not a folder here, and its {name} cannot be downloaded from Hugging Face "
                f"({error}). Check the network, or give a local folder"
            )
        raise UserError(f"{self.name} {problem}")

    def record_absence(self, name: str) -> None:
        """In the cache's own way, so that the next load need not ask."""
        if self.commit:
            model = "models--" + self.name.replace("/", "--")
            marker = Path(constants.HF_HUB_CACHE, model, ".no_exist", self.commit, name)
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def read_limited(path: Path, limit: int = MAX_SETTINGS_BYTES) -> bytes:
    if path.stat().st_size > limit:
        raise UserError(f"{path} is over the limit of {size(limit)}. Is it the right file?")
    return path.read_bytes()


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> Settings:
    raw = read_limited(path, limit)
    if raw.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull`")
    try:
        contents = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Use another copy of it") from None
    if not isinstance(contents, dict):
        raise UserError(f"{path} should hold a JSON object. Use another copy of it")
    return contents
