"""The loss on a sequence of tokens, with each token after the first predicted once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from headlab.data import Tokenizer, eval_windows, iter_tokens
from headlab.model import GPT

Tokens = NDArray[np.integer]
BATCH_TOKENS = 2048


@torch.no_grad()
def mean_loss(model: GPT, ids: Sequence[int] | Tokens, context: int) -> float:
    """Nats per token over tokens 1 onward, in consecutive windows of `context`."""
    tokens, predicted = np.asarray(ids), len(ids) - 1
    context = min(context, predicted)
    starts, rows = range(0, predicted, context), max(1, BATCH_TOKENS // context)
    total = 0.0  # a tensor kept from each batch would pin the freed memory around it
    for first in range(0, len(starts), rows):
        batch = eval_windows(tokens, context, starts[first : first + rows])
        inputs, targets = (torch.from_numpy(x).to(model.head_weight.device) for x in batch)
        total += model(inputs, targets=targets)[1].item()
    return total / predicted


def totals(
    model: GPT, tokenizer: Tokenizer, path: str, context: int, limit: int | None
) -> tuple[float, int, int]:
    """Nats, tokens and bytes of what is predicted in a text, which is read as it is needed."""
    nats, tokens, size = 0.0, 0, 0
    bar = tqdm(total=limit, unit="token", delay=2, leave=False, disable=None)
    with bar, closing(iter_tokens(path, tokenizer)) as pieces:
        for ids in stretches(pieces, context, limit):
            nats += mean_loss(model, ids, context) * (len(ids) - 1)
            tokens += len(ids) - 1
            size += len(tokenizer.decode_bytes(ids[1:]))
            bar.update(len(ids) - 1)
            if not np.isfinite(nats):  # the rest cannot mend it
                break
    return nats, tokens, size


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
