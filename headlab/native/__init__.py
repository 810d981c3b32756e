"""A decoding step in C, for CPUs. It is only a faster way to run `model(ids, cache)`.

PyTorch spends a third of a small model's step between its operations, which hides what the KV
heads cost. Where this step cannot run, PyTorch's does. docs/sampling.md says when.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .choice import make_step, why_not

__all__ = ["make_step", "why_not"]


def __getattr__(name: str) -> Any:
    """On demand, since training has no use for the decoding step."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(".choice", __name__), name)
