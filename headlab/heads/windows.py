"""Windows of token ids, (N, context + 1): the inputs are [:, :-1] and the targets [:, 1:]."""

from collections.abc import Sequence

import torch
from torch import Tensor


def spread(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `total`."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


def spread_windows(ids: Sequence[int], context: int, most: int) -> Tensor:
    windows = torch.tensor(ids).unfold(0, context + 1, context)
    return windows[spread(len(windows), most)]
