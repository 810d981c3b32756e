"""A source and a tokenizer become two memory-mapped arrays of tokens, built once and cached."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .bpe import BpeTokenizer
from .cache import cache_entry, digest
from .config import DataConfig, TokenizerConfig
from .messages import DataError, Notes, say
from .overlap import find_overlap
from .sources import Source, open_source
from .spool import SEPARATOR, Split, Spool
from .store import dtype_of, encode, first_tokens, store
from .tokenizer import Ids, Tokenizer
from .windows import Batch, eval_windows, train_batch

VERSION = 5  # raise it when the same input would give other tokens
BYTES_PER_TOKEN = 5  # read for each of `max_tokens`; fixed, so that all tokenizers share a split
SAMPLE_BYTES = 2048  # of BPE training text for each token of the vocabulary
MAX_OVERLAP = 0.1


@dataclass(frozen=True, eq=False)
class Corpus:
    """The task of predicting a text's next token."""

    train: Ids
    val: Ids
    tokenizer: Tokenizer
    data_hash: str  # of both splits' tokens and the tokenizer
    val_hash: str  # of the validation text alone
    documents: int  # in both splits
    bytes: int  # of UTF-8, in both splits
    val_bytes: int
    facts: dict[str, Any]  # for the run's summary

    @property
    def tokens_per_byte(self) -> float:
        return len(self.val) / self.val_bytes

    @property
    def summary(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("data_hash", "val_hash", "documents", "bytes")},
            "train_tokens": len(self.train),
            "val_tokens": len(self.val),
            **self.facts,
        }

    def train_batch(self, seed: int, step: int, size: int, context: int) -> Batch:
        return train_batch(self.train, seed, step, size, context)

    def val_rows(self, context: int) -> int:
        return len(range(0, len(self.val) - 1, context))

    def val_batch(self, context: int, rows: Sequence[int]) -> Batch:
        return eval_windows(self.val, context, [row * context for row in rows])

    def require(self, context: int) -> None:
        """Refuse a corpus that cannot fill one window of each split."""
        if min(len(self.train), len(self.val)) <= context:
            raise DataError(
                f"The text is too short: {len(self.train):,} training and {len(self.val):,} "
                f"validation tokens, and a context of {context:,} needs {context + 1:,} of each. "
                "Give more text, lower model.context, or divide it with data.val_fraction."
            )


def prepare(
    data: DataConfig, recipe: TokenizerConfig | Tokenizer, source: Source | None = None
) -> Corpus:
    """The corpus, from the cache if it is there. A config trains or fetches a new tokenizer.

    A `source` takes the place of the one that the settings choose.
    """
    source = source or open_source(data)
    # The sources' keys stand for the paths and the revision.
    settings = asdict(data) | dict.fromkeys(["path", "val_path", "revision", "allow_overlap"])
    given = recipe.to_dict() if isinstance(recipe, Tokenizer) else asdict(recipe)
    key = digest(VERSION, source.key, source.val and source.val.key, settings, given)
    folder = cache_entry(f"tokens/{key}", lambda to: build(to, source, data, recipe))

    saved = json.loads((folder / "corpus.json").read_bytes())
    say(*saved.pop("notes"))
    overlap, example = saved["facts"]["val_overlap"], saved.pop("example")
    if overlap > MAX_OVERLAP and not data.allow_overlap:
        raise DataError(
            f"{source.name}: {overlap:.0%} of the validation text is also in the training text, "
            f"such as {example!r}. Its loss would reward learning by heart. Remove the copies, or "
            "give other text in data.val_path. data.allow_overlap=true trains all the same."
        )
    state = saved.pop("tokenizer")
    tokenizer = recipe if isinstance(recipe, Tokenizer) else Tokenizer.from_dict(state)
    train, val = (
        np.memmap(file, dtype_of(tokenizer), "r") if file.stat().st_size else np.zeros(0, np.uint8)
        for file in (folder / "train.bin", folder / "val.bin")  # an empty file cannot be mapped
    )
    return Corpus(train, val, tokenizer, **saved)


def build(
    folder: Path, source: Source, data: DataConfig, recipe: TokenizerConfig | Tokenizer
) -> None:
    notes = Notes()
    if isinstance(recipe, TokenizerConfig) and recipe.kind == "gpt2":
        recipe = BpeTokenizer.gpt2()  # a failed download should not wait for the reading

    # 1. Read the documents, and divide them.
    max_tokens = data.max_tokens or source.max_tokens
    spool = val_spool = read(source, folder / "train.spool", max_tokens, recipe, notes)
    if source.val:
        val_spool = read(source.val, folder / "val.spool", source.val.max_tokens, recipe, notes)
        train, val = spool.without_copies(val_spool, notes), val_spool.select()
    else:
        train, val = spool.hold_out(data.val_fraction or source.val_fraction, notes)

    # 2. Turn each split into tokens.
    tokenizer = recipe if isinstance(recipe, Tokenizer) else learn(recipe, train, val, notes)
    # Beside the encoders, which seldom need the GIL. Beside `learn` it would slow both.
    check = ThreadPoolExecutor(1).submit(find_overlap, train, val)

    def write(name: str, spool: Any, split: Split, limit: int | None) -> tuple[str, int, int]:
        pieces = (spool.encode if spool.has_chats else encode)(split, tokenizer)
        if limit:
            pieces = first_tokens(pieces, limit, spool.cut_short, tokenizer, notes)
        return store(folder / name, pieces, split.size, dtype_of(tokenizer))

    train_ids, train_bytes, train_documents = write("train.bin", spool, train, max_tokens)
    val_ids, val_bytes, val_documents = write("val.bin", val_spool, val, None)

    # 3. Describe the result.
    overlap, example = check.result()
    val_hash = hashlib.sha256()
    for block in val.blocks():
        val_hash.update(block)
    if val_spool.has_chats:  # the text that is scored is the template's
        val_hash.update(str(tokenizer.chat_template).encode())
        notes.add("conversations are in the model's chat template")
    # A document whose end was held out is in both splits, and counts once.
    shared = not np.isin(val.starts, val_spool.starts).all()
    saved = {
        "tokenizer": tokenizer.to_dict(),
        "data_hash": digest(train_ids, val_ids, tokenizer.to_dict())[:16],
        "val_hash": val_hash.hexdigest()[:16],
        "documents": train_documents + val_documents - shared,
        "bytes": train_bytes + val_bytes,
        "val_bytes": val_bytes,
        "facts": {
            "val_overlap": overlap,
            "encodings": sorted(notes.encodings),
            "data_revision": source.revision,
        },
        "example": example,
        "notes": notes.lines(),
    }
    (folder / "corpus.json").write_text(json.dumps(saved))
    for file in folder.glob("*.spool"):
        file.unlink()


def read(source: Source, path: Path, max_tokens: int | None, recipe: Any, notes: Notes) -> Spool:
    documents, limit = source.read(notes), max_tokens and max_tokens * BYTES_PER_TOKEN
    if getattr(recipe, "chat_template", None):
        from .chat_spool import ChatSpool

        spool: Spool = ChatSpool(path, documents, limit, recipe)
    else:
        spool = Spool(path, documents, limit)
    if not len(spool.ends):
        raise notes.no_text(source.name)
    return spool


def learn(config: TokenizerConfig, train: Split, val: Split, notes: Notes) -> Tokenizer:
    if config.kind == "bytes":
        return Tokenizer.for_bytes()
    if config.kind == "char":
        from .characters import CharTokenizer

        texts = (chunk for split in (train, val) for chunk in split.chunks())
        return CharTokenizer.train(text.replace(SEPARATOR, b"") for text in texts)
    learnt = BpeTokenizer.train(train.sample(SAMPLE_BYTES * config.vocab_size), config.vocab_size)
    if learnt.vocab_size < config.vocab_size:
        notes.add(f"the text fills only {learnt.vocab_size:,} of {config.vocab_size:,} BPE tokens")
    return learnt
