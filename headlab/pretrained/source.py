"""The files of a Hugging Face model: in a folder, in the download cache, or on the Hub."""

import json
from pathlib import Path
from typing import Any

from headlab.errors import UserError


class Source:
    def __init__(self, folder_or_id: str) -> None:
        self.name = folder_or_id
        folder = Path(folder_or_id).expanduser()
        self.folder = folder if folder.is_dir() else None
        self.revision: str | None = None  # that of the first file, so that all are of one commit

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has. What is at hand needs no network."""
        if self.folder:
            return next((self.folder / n for n in names if (self.folder / n).is_file()), None)
        for fetch in (self.cached, self.download):
            for name in names:
                if isinstance(path := fetch(name), str):
                    self.revision = self.revision or Path(path).parent.name
                    return Path(path)
        return None

    def need(self, name: str, cure: str = "") -> Path:
        if (path := self.find(name)) is None:
            raise UserError(f"{self.name} has no {name}. {cure}".strip())
        return path

    def cached(self, name: str) -> object:
        """A path; None if unknown; or a marker that the Hub has no such file."""
        import huggingface_hub as hub

        try:
            return hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        except hub.errors.HFValidationError:
            return None  # the download says so

    def download(self, name: str) -> str | None:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        if self.cached(name) is not None:
            return None
        try:
            # With no network this fails at once, where the download would retry for half a minute.
            url = hub.hf_hub_url(self.name, name, revision=self.revision)
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            return hub.hf_hub_download(self.name, name, revision=self.revision)
        except errors.RemoteEntryNotFoundError:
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Use another copy of it") from None
    if not isinstance(contents, dict):
        raise UserError(f"{path} should hold a JSON object. Use another copy of it")
    return contents
