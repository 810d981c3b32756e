"""Hooks that look inside a model. They are gone afterwards, so no other path pays for them."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from headlab.errors import UserError
from headlab.model import GPT, Span

from .known import require_known

Head = tuple[int, int]  # layer, head
BATCH_TOKENS = 1024
TOLERANCE = 0.02  # of the largest value; bf16 rounds to 0.004
EDITED = (
    "this model's attention is not the softmax that heads knows. If you edited model/, "
    "pass through attend_to, and make the same change in headlab/heads/probes.py"
)


def head_names(model: GPT) -> list[Head]:
    """(layer, head) for each of the N heads, counted from 0."""
    layers = enumerate(model.attentions)
    return [(layer, head) for layer, attention in layers for head in range(attention.heads)]


def heads_per_layer(model: GPT) -> list[int]:
    return [attention.heads for attention in model.attentions]


def hooks(handles: Iterable[Any]) -> ExitStack:
    """These hooks or patches, until the end of a `with` block."""
    stack = ExitStack()
    for handle in handles:
        stack.enter_context(handle)
    return stack


@torch.no_grad()
def attention_patterns(model: GPT, ids: Tensor) -> Tensor:
    """Attention weights (B, N, T, T) for ids (B, T), on the CPU. A row is one query's weights."""
    require_known(model.config, "heads")
    found = []

    # The fused kernel keeps no weights. They are computed from what it is given, and held to what
    # it returns, so that an edit to model/ is either followed or refused.
    def record(attend_to: Any, q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        y: Tensor = attend_to(q, k, v, span)
        k, v = (t.float().repeat_interleave(q.size(1) // t.size(1), 1) for t in (k, v))
        weights = softmax_weights(attend_to.__self__, q.float() @ k.mT)
        if (weights @ v - y).abs().max() > TOLERANCE * v.abs().max():
            raise UserError(EDITED)
        found.append(weights.cpu())
        return y

    layers: list[Any] = model.attentions
    with hooks(patch.object(a, "attend_to", partial(record, a.attend_to)) for a in layers):
        model(ids.to(model.head_weight.device), last_only=True)
    if sum(weights.size(1) for weights in found) != len(head_names(model)):
        raise UserError(EDITED)
    return torch.cat(found, 1)


def softmax_weights(attention: Any, products: Tensor) -> Tensor:
    """From the products of queries and keys, (B, H, T, T)."""
    window = attention.window or products.size(-1)
    sees = torch.ones_like(products[0, 0], dtype=torch.bool).tril().triu(1 - window)
    scores: Tensor = (products * attention.scale).where(sees, -torch.inf)
    if attention.sinks is None:
        return scores.softmax(-1)
    sinks = attention.sinks[:, None, None].expand_as(scores[..., :1])
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


@torch.no_grad()
def residual_stream(model: GPT, ids: Tensor) -> Tensor:
    """The terms of the stream, (1 + 2L, B, T, D): the embedding, then attention and MLP in turn."""
    ids = ids.to(model.head_weight.device)
    terms = [model.inputs(ids, torch.arange(ids.size(1), device=ids.device)[None])[0]]
    parts = [block.get_submodule(name) for block in model.blocks for name in ("attn", "mlp")]
    with hooks(part.register_forward_hook(lambda _, __, y: terms.append(y)) for part in parts):
        model(ids, last_only=True)
    return torch.stack(terms)


def gated(model: GPT, gates: Tensor) -> ExitStack:
    """Multiply each head's output by its gate. `gates` is (B, N), or (1, N) for all rows."""

    def scale(gate: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        heads: Tensor = arguments[0].unflatten(-1, (gate.size(1), -1))  # (B, T, H, d)
        return (heads * gate[:, None, :, None]).flatten(2)

    layers = zip(model.attentions, gates.split(heads_per_layer(model), 1), strict=True)
    return hooks(a.out.register_forward_pre_hook(partial(scale, g)) for a, g in layers if a.heads)


def head_importance(model: GPT, windows: Tensor) -> Tensor:
    """How much the loss depends on each head (Michel, Levy and Neubig 2019).

    (N,) for windows of ids (examples, T + 1), scaled to length 1 in each layer.
    """
    require_known(model.config, "heads")
    return within_layers(model, sensitivity(model, windows))


def within_layers(model: GPT, scores: Tensor) -> Tensor:
    return torch.cat([F.normalize(layer, dim=0) for layer in scores.split(heads_per_layer(model))])


def summed_loss(model: GPT, windows: Tensor, frozen: bool) -> Tensor:
    """If `frozen`, on detached weights, which halves the cost of a backward pass."""
    weights = model.state_dict() if frozen else {}
    loss: Tensor = functional_call(model, weights, windows[:, :-1], {"targets": windows[:, 1:]})[0]
    return loss


@torch.enable_grad()
def sensitivity(model: GPT, windows: Tensor) -> Tensor:
    """The mean over examples of |∂loss/∂gate|, with a gate on each head's output."""
    heads, length = sum(heads_per_layer(model)), windows.size(1) - 1
    total = model.head_weight.new_zeros(heads)
    for batch in windows.to(total.device).split(max(1, BATCH_TOKENS // length)):
        # Each example has gates of its own, or gradients of opposite sign would cancel.
        gates = total.new_ones(len(batch), heads).requires_grad_()
        with gated(model, gates):
            loss = summed_loss(model, batch, frozen=True)
            total += torch.autograd.grad(loss, gates)[0].abs().sum(0)
    return total.cpu() / (len(windows) * length)
