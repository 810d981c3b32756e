"""The learning rate at each step. Training follows it, and `compare` checks that a run did."""

import math
from typing import Any

DECAY_SHARE = 0.6  # of the steps after the warm-up; before that the linear schedule holds its peak


def learning_rate(train: Any, step: int) -> float:
    """For step 1 to `train.steps`, from the `train` settings."""
    peak: float = train.lr
    warmup: int = train.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    if train.schedule == "inverse_sqrt":
        return peak * math.sqrt(max(1, warmup) / step)
    left: float = (train.steps - step + 1) / (train.steps - warmup)
    if train.schedule == "cosine":
        return peak * math.sin(left * math.pi / 2) ** 2
    return peak * min(1, left / DECAY_SHARE)
