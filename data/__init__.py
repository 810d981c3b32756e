"""Text to batches: sources → readers → spool → tokenizer → corpus → windows.

A name's module is imported when the name is first used, so sampling loads no corpus code.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `x as x` marks a name as exported
    from .cache import cache_entry as cache_entry
    from .config import DataConfig as DataConfig, TokenizerConfig as TokenizerConfig
    from .corpus import Corpus as Corpus, prepare as prepare
    from .messages import DataError as DataError
    from .streams import iter_text as iter_text, iter_tokens as iter_tokens, read_text as read_text
    from .tokenizer import Tokenizer as Tokenizer
    from .windows import Task as Task, eval_windows as eval_windows, train_batch as train_batch

_MODULES = {
    "cache_entry": ".cache",
    "DataConfig TokenizerConfig": ".config",
    "Corpus prepare": ".corpus",
    "DataError": ".messages",
    "iter_text iter_tokens read_text": ".streams",
    "Tokenizer": ".tokenizer",
    "Task eval_windows train_batch": ".windows",
}


def __getattr__(name: str) -> object:
    for names, module in _MODULES.items():
        if name in names.split():
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
