"""Windows of token ids, (N, context + 1): the inputs are [:, :-1] and the targets [:, 1:]."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from headlab.model import GPT, ModelConfig
from headlab.tools.evaluation import mean_loss

# Position 0 is one token in hundreds, but most heads park their attention on it.
SINK_WEIGHT = 0.1
NOT_FINITE = "the model's loss on this text is not finite. Its weights may be damaged"


def spread(total: int, most: int) -> list[int]:
    """Up to `most` evenly spaced indices below `total`."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


def spread_windows(ids: Sequence[int], context: int, most: int) -> Tensor:
    windows = torch.tensor(ids).unfold(0, context + 1, context)
    return windows[spread(len(windows), most)]


def window_loss(model: GPT, windows: Tensor) -> float:
    return fmean(mean_loss(model, window, len(window) - 1) for window in windows.tolist())


def choose_openers(ids: Tensor, count: int) -> Tensor:
    """Distinct tokens, each to stand alone at position 0.

    A model turns whatever comes first into its attention sink. Fitted on the windows' few first
    tokens, it fails to do so for some others, and is then lost for the whole sequence.
    """
    distinct: Tensor = ids.unique()
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0), device="cpu")
    return distinct[order[:count]]


def spread_positions(ids: Tensor, config: ModelConfig) -> Tensor:
    """(N, T). Short windows take turns at the later learned positions, or none would fit those."""
    N, T = ids.shape
    context = T if config.rotary_dim else config.context
    starts = torch.arange(N, device=ids.device) % math.ceil(context / T) * T
    positions = starts.clamp(max=context - T)[:, None] + torch.arange(T, device=ids.device)
    positions[:, 0] = 0
    return positions
