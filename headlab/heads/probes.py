"""Hooks that look inside a model. They are gone afterwards, so no other path pays for them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from headlab.model import GPT

from .known import require_known

Head = tuple[int, int]  # layer, head


def head_names(model: GPT) -> list[Head]:
    """(layer, head) for each of the N heads, counted from 0."""
    layers = enumerate(model.attentions)
    return [(layer, head) for layer, attention in layers for head in range(attention.heads)]


def heads_per_layer(model: GPT) -> list[int]:
    return [attention.heads for attention in model.attentions]


def hooks(handles: Iterable[RemovableHandle]) -> ExitStack:
    """These hooks, until the end of a `with` block."""
    stack = ExitStack()
    for handle in handles:
        stack.enter_context(handle)
    return stack


@torch.no_grad()
def attention_patterns(model: GPT, ids: Tensor) -> Tensor:
    """Attention weights (B, N, T, T) for ids (B, T), on the CPU. A row is one query's weights."""
    require_known(model.config, "heads")
    layers = []

    def record(attention: Any, arguments: tuple[Any, ...]) -> None:
        q, k, sees = attention.query_key_mask(*arguments[:2])
        if k.size(1) != q.size(1):
            k = k.repeat_interleave(torch.tensor(attention.groups, device=k.device), 1)
        scores = ((q @ k.mT).float() * attention.scale).masked_fill_(~sees, -math.inf)
        weights = scores.softmax(-1)
        if attention.sinks is not None:  # each takes a share of its head's weight
            weights *= (scores.logsumexp(-1, True) - attention.sinks[:, None, None]).sigmoid()
        layers.append(weights.cpu())

    with hooks(a.register_forward_pre_hook(record) for a in model.attentions if a.heads):
        model(ids.to(model.head_weight.device), last_only=True)
    return torch.cat(layers, 1)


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


@contextmanager
def frozen(model: GPT) -> Iterator[None]:
    """No gradients for the weights, which halves the cost of a backward pass."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
