"""A decoding step in C, for CPUs. It is only a faster way to run `model(ids, cache)`.

PyTorch spends a third of a small model's step between its operations, which hides what the KV
heads cost. Where this step cannot run, PyTorch's does. docs/sampling.md says when.
"""

from .choice import make_step, why_not

__all__ = ["make_step", "why_not"]
