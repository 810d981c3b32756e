"""The loss on a sequence of tokens, with each token after the first predicted once."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headlab.data import eval_windows
from headlab.model import GPT

Tokens = NDArray[np.integer]


@torch.no_grad()
def summed_loss(
    model: nn.Module, tokens: Tokens, context: int, starts: Sequence[int], batch_size: int
) -> Tensor:
    """Nats over the windows that begin at `starts`. What lies past the end counts as nothing."""
    device = next(model.parameters()).device
    losses = []
    for first in range(0, len(starts), batch_size):
        windows = eval_windows(tokens, context, starts[first : first + batch_size])
        batch = torch.from_numpy(windows).to(device)
        losses.append(model(batch[:, :-1].clamp(min=0), targets=batch[:, 1:])[1])
    return torch.stack(losses).cpu().double().sum()


def mean_loss(model: GPT, ids: Sequence[int] | Tokens, context: int) -> float:
    """Nats a token over tokens 1 onward, in consecutive windows of `context`."""
    predicted = len(ids) - 1
    context = min(context, predicted)
    starts = range(0, predicted, context)
    total = summed_loss(model, np.asarray(ids), context, starts, max(1, 2048 // context))
    return total.item() / predicted
