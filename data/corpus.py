"""A source and a tokenizer become two memory-mapped arrays of tokens, built once and cached."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from . import cache
from .bpe import BpeTokenizer
from .config import DataConfig, TokenizerConfig
from .messages import DataError, Notes, no_text, progress, say
from .sources import Source, open_sources
from .spool import SEPARATOR, Split, Spool
from .tokenizer import CharTokenizer, Ids, Tokenizer
from .windows import Batch, eval_windows, train_batch

VERSION = 3  # raise it when the same input would give other tokens
BYTES_PER_TOKEN = 5  # read for each of `max_tokens`; fixed, so that all tokenizers share a split
SAMPLE_BYTES = 2048  # of BPE training text for each token of the vocabulary
_MARKERS = (
    "read {n} spelled-out end marker{s}, such as <|endoftext|>, as ordinary text; "
    "to end documents there, save each as a file or a JSON Lines record"
)

_Piece = tuple[int, int, Ids]  # bytes of text, separators between documents, and all their ids


@dataclass(frozen=True, eq=False)
class Corpus:
    train: Ids
    val: Ids
    tokenizer: Tokenizer
    data_hash: str  # of both splits' tokens and the tokenizer
    val_hash: str  # of the validation text alone
    documents: int  # in both splits
    bytes: int  # of UTF-8, in both splits
    val_bytes: int
    facts: dict[str, Any] = field(default_factory=dict)  # for the run's summary

    def train_batch(self, seed: int, step: int, size: int, context: int, rows: slice) -> Batch:
        return train_batch(self.train, seed, step, size, context, rows)

    def val_rows(self, context: int) -> int:
        return len(range(0, len(self.val) - 1, context))

    def val_batch(self, context: int, rows: Sequence[int]) -> Batch:
        return eval_windows(self.val, context, [row * context for row in rows])

    def require(self, context: int) -> None:
        """Refuse a corpus that cannot fill one window of each split."""
        if min(len(self.train), len(self.val)) > context:
            return
        cure = ", or raise data.val_fraction" if len(self.train) > context else ""
        raise DataError(
            f"The text is too short: {len(self.train):,} training and {len(self.val):,} validation "
            f"tokens, and a context of {context:,} needs {context + 1:,} of each. "
            f"Give more text or lower model.context{cure}."
        )


def prepare(data: DataConfig, tokenizer: TokenizerConfig | Tokenizer) -> Corpus:
    """The corpus, from the cache if it is there. A config trains or fetches a new tokenizer."""
    train, val = open_sources(data)
    settings = asdict(data) | {"path": None, "val_path": None}
    recipe = tokenizer.to_dict() if isinstance(tokenizer, Tokenizer) else asdict(tokenizer)
    key = cache.digest(VERSION, train.key, val and val.key, settings, recipe)
    folder = cache.cache_entry(f"tokens/{key}", lambda to: _build(to, train, val, data, tokenizer))

    facts = json.loads((folder / "corpus.json").read_bytes())
    say(*train.remarks, *(val.remarks if val else ()), *facts.pop("notes"))
    state = facts.pop("tokenizer")
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.from_dict(state)
    dtype = _dtype(tokenizer)
    return Corpus(
        _map(folder / "train.bin", dtype), _map(folder / "val.bin", dtype), tokenizer, **facts
    )


def _build(
    folder: Path,
    source: Source,
    val_source: Source | None,
    data: DataConfig,
    tokenizer: TokenizerConfig | Tokenizer,
) -> None:
    notes = Notes()
    if isinstance(tokenizer, TokenizerConfig) and tokenizer.kind == "gpt2":
        tokenizer = BpeTokenizer.gpt2()  # a failed download should not wait for the reading
    max_tokens = data.max_tokens or source.max_tokens
    limit = max_tokens and max_tokens * BYTES_PER_TOKEN
    chat = tokenizer if isinstance(tokenizer, Tokenizer) and tokenizer.chat_template else None
    val_spool = val_source and _spool(folder / "val", val_source, val_source.max_bytes, chat, notes)
    spool = _spool(folder / "train", source, limit, chat, notes)
    if val_spool:
        train, val = spool.without(val_spool, notes), val_spool.whole()
        if not train.size:
            raise DataError(
                f"Every document of {source.name} is also in the validation text. "
                "Give other validation text, or none."
            )
    else:
        train, val = spool.hold_out(data.val_fraction or source.val_fraction, notes)
    if isinstance(tokenizer, TokenizerConfig):
        tokenizer = _learn(tokenizer, train, val, notes)

    try:
        stored = _store(folder / "train.bin", spool, train, tokenizer, max_tokens)
        val_stored = _store(folder / "val.bin", val_spool or spool, val, tokenizer, None)
    except DataError as error:
        raise DataError(f"{source.name}: {error}") from None
    if spool.cut_short or stored.tokens == max_tokens:
        notes.add(
            f"kept the first {stored.tokens:,} training tokens; data.max_tokens sets the limit"
        )
    val_hash = hashlib.sha256()
    for chunk in val.chunks():
        val_hash.update(chunk)
    if chat and (val_spool or spool).has_chats:  # the text that is scored is the template's
        val_hash.update(str(chat.chat_template).encode())
    if spool.has_chats:
        notes.add("conversations are in the model's chat template")
    # A document whose end was held out is in both splits, and counts once.
    shared = not val_spool and not np.isin(val.starts, spool.starts).all()
    facts = {
        "tokenizer": tokenizer.to_dict(),
        "data_hash": cache.digest(stored.hash, val_stored.hash, tokenizer.to_dict())[:16],
        "val_hash": val_hash.hexdigest()[:16],
        "documents": stored.documents + val_stored.documents - shared,
        "bytes": stored.bytes + val_stored.bytes,
        "val_bytes": val_stored.bytes,
        "notes": notes.lines(),
    }
    (folder / "corpus.json").write_text(json.dumps(facts))
    for file in folder.glob("*.spool"):
        file.unlink()


def _spool(
    path: Path, source: Source, limit: int | None, chat: Tokenizer | None, notes: Notes
) -> Spool:
    spool = Spool(path.with_suffix(".spool"), source.read(notes), limit, chat)
    notes.add(_MARKERS, source.name, spool.markers)
    if not len(spool.ends):
        raise no_text(source.name, notes)
    return spool


def _learn(config: TokenizerConfig, train: Split, val: Split, notes: Notes) -> Tokenizer:
    if config.kind == "bytes":
        return Tokenizer.for_bytes()
    if config.kind == "char":
        texts = (chunk for split in (train, val) for chunk in split.chunks())
        return CharTokenizer.train(text.replace(SEPARATOR, b"") for text in texts)
    learnt = BpeTokenizer.train(train.sample(SAMPLE_BYTES * config.vocab_size), config.vocab_size)
    if learnt.vocab_size < config.vocab_size:
        notes.add(f"the text fills only {learnt.vocab_size:,} of {config.vocab_size:,} BPE tokens")
    return learnt


@dataclass
class _Stored:
    tokens: int = 0
    bytes: int = 0
    documents: int = 1
    hash: str = ""


def _store(
    path: Path, spool: Spool, split: Split, tokenizer: Tokenizer, limit: int | None
) -> _Stored:
    stored, digest = _Stored(), hashlib.sha256()
    pieces = (
        _encode_chats(spool, split, tokenizer) if spool.has_chats else _encode(split, tokenizer)
    )
    with path.open("wb") as file, progress("tokenizing", split.size) as bar:
        for size, separators, ids in pieces:
            bar.update(size)
            if limit is not None and stored.tokens + len(ids) > limit:
                ids = ids[: limit - stored.tokens]
                size = len(tokenizer.decode_bytes(ids))
                separators = min(separators, int((ids == tokenizer.eot_id).sum()))
            stored.tokens += len(ids)
            stored.bytes += size
            stored.documents += separators
            file.write(ids.data)
            digest.update(ids.data)
            if stored.tokens == limit:
                break
    stored.hash = digest.hexdigest()
    return stored


def _encode_chats(spool: Spool, split: Split, tokenizer: Tokenizer) -> Iterator[_Piece]:
    """A document at a time: a template may write end-of-text within one."""
    dtype = _dtype(tokenizer)
    for index, (start, end) in enumerate(zip(split.starts, split.ends, strict=True)):
        if index:
            yield 0, 1, np.array([tokenizer.eot_id], dtype)
        if (ids := spool.chat_ids(start, end)) is None:
            yield from _encode(Split(split.path, np.array([start]), np.array([end])), tokenizer)
        else:
            yield len(tokenizer.decode_bytes(ids)), 0, ids.astype(dtype)


def _encode(split: Split, tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Each chunk, in order. The encoders release the GIL, so threads are enough."""
    dtype = _dtype(tokenizer)
    eot = np.array([tokenizer.eot_id], dtype)

    def encode(chunk: bytes, continued: bool) -> _Piece:
        first, *others = chunk.split(SEPARATOR)
        parts = [tokenizer.encode_chunk(first, continued)]
        for document in others:
            parts += eot, tokenizer.encode_chunk(document, False)
        return len(chunk) - len(others), len(others), np.concatenate(parts, dtype=dtype)

    tokenizer.encode_chunk(b"", False)  # builds its tables once, not in every thread
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    pending: deque[Future[_Piece]] = deque()
    continued = False
    with ThreadPoolExecutor(cores) as pool:
        for chunk in split.chunks():
            pending.append(pool.submit(encode, chunk, continued))
            continued = not chunk.endswith(SEPARATOR)
            if len(pending) > 3 * cores:  # bounds the memory
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def _map(path: Path, dtype: np.dtype[Any]) -> Ids:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.frombuffer(b"", dtype)
    return np.memmap(path, dtype, mode="r")
