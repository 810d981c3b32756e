"""Copying: how much easier a span of text is when the model has seen it earlier in its context.

    repeated:  SPAN  ...filler...  SPAN
    control:   other ...filler...  SPAN

The score is the loss on the last SPAN in the control, minus that in the repeated window. A model
that cannot copy scores about 0, however well it knows the language.
"""

import numpy as np
import torch

from headlab.model import GPT
from headlab.tools.evaluation import Tokens

SPAN = 16
SAMPLES = 32  # for each distance; the same ones for every model
BATCH_TOKENS = 4096


def span_length(context: int) -> int:
    return min(SPAN, context // 4)


def distances(context: int) -> list[int]:
    """From a span's start to its copy's: up to four, evenly spaced on a log scale."""
    span = span_length(context)
    # At least half a span of filler, so that both windows lead into the copy with the same words.
    step = span // 2
    steps = np.geomspace(3, (context - span) // step, 4).round()
    return sorted({int(count) * step for count in steps})


@torch.inference_mode()
def copying(model: GPT, tokens: Tokens, context: int) -> dict[int, float]:
    """Nats saved on each token of the copy, by distance."""
    span = span_length(context)
    # Each distance hides the same spans, at the end of the same stretches of text.
    rng = np.random.default_rng(0)
    spans, filler = (
        tokens[rng.integers(len(tokens) - length + 1, size=(SAMPLES, 1)) + np.arange(length)]
        for length in (span, context)
    )
    others = np.roll(spans, 1, 0)
    scores = {}
    for distance in distances(context):
        between = filler[:, context - (distance - span) :]
        control = copy_loss(model, np.hstack([others, between, spans]), span)
        scores[distance] = control - copy_loss(model, np.hstack([spans, between, spans]), span)
    return scores


def copy_loss(model: GPT, windows: Tokens, span: int) -> float:
    """The mean over the last span, less its first token: nothing says that a copy begins there."""
    ids = torch.from_numpy(windows.astype(np.int64)).to(model.head_weight.device)
    total = 0.0
    for batch in ids.split(max(1, BATCH_TOKENS // ids.size(1))):
        targets = batch[:, 1:].clone()
        targets[:, : -(span - 1)] = -1
        total += model(batch[:, :-1], targets=targets)[1].item()
    return total / (len(ids) * (span - 1))
