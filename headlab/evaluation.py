"""The loss on a sequence of tokens, with each token after the first predicted once."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from headlab.data import eval_windows
from headlab.model import GPT

Tokens = NDArray[np.integer]
BATCH_TOKENS = 2048


@torch.no_grad()
def summed_loss(
    model: nn.Module, tokens: Tokens, context: int, starts: Sequence[int], batch_size: int
) -> Tensor:
    """Nats over the windows that begin at `starts`. What lies past the end counts as nothing."""
    device = next(model.parameters()).device
    total = 0.0  # a tensor kept from each batch would pin the freed memory around it
    for first in range(0, len(starts), batch_size):
        windows = eval_windows(tokens, context, starts[first : first + batch_size])
        batch = torch.from_numpy(windows).to(device)
        total += model(batch[:, :-1].clamp(min=0), targets=batch[:, 1:])[1].item()
    return torch.tensor(total, dtype=torch.float64, device="cpu")


def mean_loss(model: GPT, ids: Sequence[int] | Tokens, context: int) -> float:
    """Nats per token over tokens 1 onward, in consecutive windows of `context`."""
    predicted = len(ids) - 1
    context = min(context, predicted)
    starts = range(0, predicted, context)
    total = summed_loss(model, np.asarray(ids), context, starts, max(1, BATCH_TOKENS // context))
    return total.item() / predicted


def stretches(pieces: Iterable[Tokens], context: int, limit: int | None) -> Iterator[Tokens]:
    """A stream's tokens 0 to `limit`, in batches of whole windows. Neighbours share one token."""
    stride, done = context * max(1, BATCH_TOKENS // context), 0
    held: Tokens = np.empty(0, np.int64)
    for piece in pieces:
        held = np.concatenate([held, piece])[: limit and limit + 1 - done]
        while len(held) > stride:
            yield held[: stride + 1]
            held, done = held[stride:], done + stride
        if limit and done + len(held) > limit:
            break
    if len(held) > 1:
        yield held
