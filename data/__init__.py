"""Text to batches: sources → spool → tokenizer → token store → windows."""

from .cache import entry as cache_entry
from .config import DataConfig, TokenizerConfig
from .corpus import Corpus, prepare
from .messages import DataError
from .streams import iter_text, iter_tokens, read_text
from .tokenizer import Tokenizer
from .windows import eval_windows, train_batch

__all__ = [
    "Corpus",
    "DataConfig",
    "DataError",
    "Tokenizer",
    "TokenizerConfig",
    "cache_entry",
    "eval_windows",
    "iter_text",
    "iter_tokens",
    "prepare",
    "read_text",
    "train_batch",
]
