"""The loss on a text, and the KL divergence from another model. Each token is predicted once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from headlab.data import Tokenizer, eval_windows, iter_tokens
from headlab.model import GPT

Tokens = NDArray[np.integer]
BATCH_TOKENS = 2048
LOGIT_ROWS = 128  # tokens whose logits are held at once


def batches(ids: Sequence[int] | Tokens, context: int, model: GPT) -> Iterator[list[Tensor]]:
    """Inputs and targets (B, T) for tokens 1 onward. The last window's spare targets are -1."""
    tokens, predicted = np.asarray(ids), len(ids) - 1
    context = min(context, predicted)
    starts, rows = range(0, predicted, context), max(1, BATCH_TOKENS // context)
    for first in range(0, len(starts), rows):
        batch = eval_windows(tokens, context, starts[first : first + rows])
        yield [torch.from_numpy(x).to(model.head_weight.device) for x in batch]


@torch.no_grad()
def mean_loss(model: GPT, ids: Sequence[int] | Tokens, context: int) -> float:
    """Nats per token over tokens 1 onward, in consecutive windows of `context`."""
    total = 0.0  # a tensor kept from each batch would pin the freed memory around it
    for inputs, targets in batches(ids, context, model):
        total += model(inputs, targets=targets)[1].item()
    return total / (len(ids) - 1)


@torch.no_grad()
def cached_features(model: GPT, ids: Tensor) -> Tensor:
    """The last block's output (B, T, D), with keys and values stored as `sample` stores them."""
    cache = model.new_cache(*ids.shape)
    return model.features(ids, cache, cache.advance(ids.size(1), ids.device))


class Reference:
    """What one model predicts on some tokens, for others to be held against."""

    def __init__(self, model: GPT, ids: Sequence[int] | Tokens, context: int) -> None:
        self.model, self.batches = model, list(batches(ids, context, model))
        self.features = [cached_features(model, inputs) for inputs, _ in self.batches]

    @torch.no_grad()
    def score(self, model: GPT) -> dict[str, float]:
        """Means over the tokens: its `loss`, KL(reference ‖ model), and `same_top_token`."""
        sums = torch.zeros(3, dtype=torch.float64)
        size = min(model.config.vocab_size, self.model.config.vocab_size)  # either may be padded
        for (inputs, targets), wanted in zip(self.batches, self.features, strict=True):
            actual = wanted if model is self.model else cached_features(model, inputs)
            slices = (x[targets >= 0].split(LOGIT_ROWS) for x in (wanted, actual, targets))
            for theirs, ours, target in zip(*slices, strict=True):
                logits = model.logits(ours)
                p, q = (x[:, :size].log_softmax(1) for x in (self.model.logits(theirs), logits))
                loss = F.cross_entropy(logits, target.long(), reduction="sum")
                kl = F.kl_div(q, p, reduction="sum", log_target=True)
                sums += torch.stack([loss, kl, (p.argmax(1) == q.argmax(1)).sum()]).cpu()
        means = (sums / sum(int((targets >= 0).sum()) for _, targets in self.batches)).tolist()
        return dict(zip(("loss", "kl", "same_top_token"), means, strict=True))


def text_scores(
    model: GPT, tokenizer: Tokenizer, path: str, context: int, limit: int | None, other: GPT | None
) -> dict[str, float]:
    """Means over a text that is read as it is needed, and the `tokens` and `bytes` predicted."""
    sums, tokens, size = defaultdict[str, float](float), 0, 0
    stride = context * max(1, BATCH_TOKENS // context)
    bar = tqdm(total=limit, unit="token", delay=2, leave=False, disable=None)
    with bar, closing(iter_tokens(path, tokenizer)) as pieces:
        stream = chain.from_iterable(piece.tolist() for piece in pieces)
        ids = list(islice(stream, 1))
        while new := list(islice(stream, min(stride, limit - tokens) if limit else stride)):
            ids = ids[-1:] + new  # the token that was predicted last is the first input
            if other:
                means = Reference(other, ids, context).score(model)
            else:
                means = {"loss": mean_loss(model, ids, context)}
            for name, mean in means.items():
                sums[name] += mean * len(new)
            tokens += len(new)
            size += len(tokenizer.decode_bytes(new))
            bar.update(len(new))
            if not np.isfinite(sums["loss"]):  # the rest cannot mend it
                break
    means = {name: total / tokens for name, total in sums.items()}
    return means | {"tokens": tokens, "bytes": size}
