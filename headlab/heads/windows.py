"""Windows of token ids, (N, context + 1): the inputs are [:, :-1] and the targets [:, 1:]."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from headlab.model import GPT
from headlab.tools.evaluation import mean_loss


def spread(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `total`."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


def spread_windows(ids: Sequence[int], context: int, most: int) -> Tensor:
    windows = torch.tensor(ids).unfold(0, context + 1, context)
    return windows[spread(len(windows), most)]


def window_loss(model: GPT, windows: Tensor) -> float:
    return fmean(mean_loss(model, window, len(window) - 1) for window in windows.tolist())
