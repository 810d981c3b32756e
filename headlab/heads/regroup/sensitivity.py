"""Which errors the loss feels: second moments of its gradient."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headlab.model import GPT


@dataclass
class Sensitivity:
    """Of one layer. A small error e in a head's key or value costs about e·M·e."""

    keys: Tensor  # (G, d, d), before RoPE
    values: Tensor  # (G, d, d)


def measure(model: GPT, windows: Tensor) -> list[Sensitivity]:
    d, heads = model.config.head_dim, model.attentions[0].heads
    projected: list[Tensor] = []
    moments = model.head_weight.new_zeros(())  # becomes (layers, 2·G, d, d)

    def watch(_module: Any, _inputs: Any, qkv: Tensor) -> None:
        projected.append(qkv.requires_grad_())

    with ExitStack() as hooks:
        for attention in model.attentions:
            hooks.enter_context(attention.get_submodule("qkv").register_forward_hook(watch))
        for window in windows.split(1):
            projected.clear()
            with torch.enable_grad():
                loss = model(window[:, :-1], targets=window[:, 1:])[0]
                gradients = torch.autograd.grad(loss, projected)
            # Position 0 is left out: as the attention sink it would drown all the others.
            kv = torch.cat(gradients)[:, 1:, heads * d :].unflatten(-1, (-1, d))
            moments = moments + torch.einsum("ltgi,ltgj->lgij", kv, kv)
    return [Sensitivity(*layer.chunk(2)) for layer in moments]
