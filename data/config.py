"""The `data.*` and `tokenizer.*` settings."""

from dataclasses import dataclass

from .messages import DataError

HUB_PRESETS = ("wikitext", "tinystories", "fineweb_edu")
TASKS = ("recall", "swaps")


@dataclass(frozen=True)
class DataConfig:
    name: str = "python"  # the preset; `path` or `hub` replaces it
    path: str | None = None  # a file, a folder or a glob
    val_path: str | None = None  # the same, for validation; nothing is then held out
    hub: str | None = None  # the id of a Hugging Face data set
    subset: str | None = None  # its configuration
    split: str = "train"
    val_split: str | None = None  # None: the one named for validation, else part is held out
    column: str | None = None  # None: found when evident
    encoding: str | None = None  # None: detected for each file
    delimiter: str | None = None  # of a CSV file; None: detected
    header: int | None = None  # the line of a CSV file's header, 0 if it has none; None: detected
    format: str | None = None  # None: from each file's extension
    val_fraction: float | None = None  # None: 10%, and at most 1 MB of whole documents
    max_tokens: int | None = None  # of training text; None: the preset's limit, if it has one
    revision: str | None = None  # of a Hub data set; None: its newest
    find_splits: bool = True  # False: a folder's README, test and validation files are text too
    allow_overlap: bool = False  # train although much validation text is in the training text
    task: str | None = None  # recall or swaps, which take the place of text
    key_tokens: int = 1  # in each key of recall
    items: int = 5  # that swaps moves about; data=swaps chooses an easier 3

    @property
    def from_hub(self) -> bool:
        return bool(self.hub) or (not self.path and self.name in HUB_PRESETS)

    def __post_init__(self) -> None:
        require_one_of("data.name", self.name, "python", "shakespeare", *HUB_PRESETS, *TASKS)
        if self.task != (self.name if self.name in TASKS else None):
            raise DataError("Choose a task with data=recall or data=swaps, which set its recipe.")
        if not (1 <= self.key_tokens <= 8 and 3 <= self.items <= 7):
            raise DataError("data.key_tokens must be from 1 to 8, and data.items from 3 to 7.")
        if (self.key_tokens != 1 and self.task != "recall") or (
            self.items != DataConfig.items and self.task != "swaps"
        ):
            raise DataError("data.key_tokens is for data=recall, and data.items for data=swaps.")
        for key in "path", "val_path", "hub":
            if getattr(self, key) == "":
                raise DataError(f"data.{key} is empty. Give it a value or leave it out.")
        for rivals in ("task", "path", "hub"), ("task", "val_path", "val_split", "val_fraction"):
            given = [f"data.{key}" for key in rivals if getattr(self, key)]
            if len(given) > 1:
                raise DataError(f"{' and '.join(given)} exclude each other. Keep one.")
        hub_only = self.subset or self.val_split or self.revision or self.split != "train"
        if hub_only and not self.from_hub:
            raise DataError(
                "data.subset, data.split, data.val_split and data.revision need data.hub."
            )
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            raise DataError(f"data.val_fraction={self.val_fraction} must be between 0 and 1.")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise DataError(f"data.max_tokens={self.max_tokens} must be at least 1.")


@dataclass(frozen=True)
class TokenizerConfig:
    kind: str = "bpe"
    vocab_size: int = 1024  # for bpe only, end-of-text included

    def __post_init__(self) -> None:
        require_one_of("tokenizer.kind", self.kind, "bpe", "char", "bytes", "gpt2")
        if self.kind == "bpe" and self.vocab_size < 257:
            raise DataError(
                f"tokenizer.vocab_size={self.vocab_size} must be at least 257: "
                "the 256 bytes and end-of-text."
            )
        if self.kind != "bpe" and self.vocab_size != TokenizerConfig.vocab_size:
            raise DataError(
                f"tokenizer={self.kind} has a size of its own. "
                "Leave out tokenizer.vocab_size, or use tokenizer=bpe."
            )


def require_one_of(key: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise DataError(f"{key}={value} must be one of {', '.join(choices)}.")
