import json
import random
from pathlib import Path

import numpy as np

from headlab.data import DataConfig, TokenizerConfig, prepare
from headlab.data.messages import Notes, say
from headlab.data.sources import open_source

ROOT = Path(__file__).parents[2]
WORDS = ["the", "a", "head", "key", "value", "query", "attends", "to", "café", "and,", "it's", "42"]


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words)) + "."


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def load(path, tokenizer="bytes", **settings):
    tokenizer = TokenizerConfig(tokenizer) if isinstance(tokenizer, str) else tokenizer
    return prepare(DataConfig(path=path and str(path), **settings), tokenizer)


def documents(tokens, tokenizer):
    parts = np.split(tokens, np.flatnonzero(tokens == tokenizer.eot_id))
    return [tokenizer.decode(part) for part in parts]


def read(path, **settings):
    """Every document in order, before any is held out."""
    source = open_source(DataConfig(path=str(path), **settings))
    notes = Notes()
    found = ["".join(document) for document in source.read(notes)]
    say(*notes.lines())
    return found
