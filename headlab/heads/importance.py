"""How much the loss depends on each head (Michel, Levy and Neubig 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.model import GPT

from .known import require_known
from .probes import frozen, gated, heads_per_layer

BATCH_TOKENS = 1024


def head_importance(model: GPT, windows: Tensor) -> Tensor:
    """Importance (N,) on windows of ids (examples, T + 1), scaled to length 1 in each layer."""
    require_known(model.config, "heads")
    return within_layers(model, sensitivity(model, windows))


def within_layers(model: GPT, scores: Tensor) -> Tensor:
    return torch.cat([F.normalize(layer, dim=0) for layer in scores.split(heads_per_layer(model))])


@torch.enable_grad()
def sensitivity(model: GPT, windows: Tensor) -> Tensor:
    """The mean over examples of |∂loss/∂gate|, with a gate on each head's output."""
    heads, length = sum(heads_per_layer(model)), windows.size(1) - 1
    total = model.head_weight.new_zeros(heads)
    for batch in windows.to(total.device).split(max(1, BATCH_TOKENS // length)):
        # Each example has gates of its own, or gradients of opposite sign would cancel.
        gates = total.new_ones(len(batch), heads).requires_grad_()
        with frozen(model), gated(model, gates):
            loss = model(batch[:, :-1], targets=batch[:, 1:])[0]
            total += torch.autograd.grad(loss, gates)[0].abs().sum(0)
    return total.cpu() / (len(windows) * length)
