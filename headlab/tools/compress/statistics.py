"""What each layer's keys and values are made from, and which errors in them the loss feels.

An error e in one token's keys and values costs about e·F·e / 2, where F is the second moment of
the loss's gradient. Every way to shrink the cache is priced from that, without running it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from headlab.errors import UserError
from headlab.heads.windows import NOT_FINITE, choose_openers, spread_positions
from headlab.model import GPT, Span, attend, linear_cross_entropy, rotate

OPENERS = 256


class Probe(nn.Module):
    """Stands in for plain MHA or GQA, and adds errors of zero whose gradients can be taken."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor, span: Span, _state: None) -> Any:
        inner, d = self.attention, self.attention.head_dim
        sizes = [inner.heads, inner.kv_heads, inner.kv_heads]
        q, k, v = inner.qkv(x).unflatten(-1, (-1, d)).split(sizes, 2)
        parts = 3 if span.rotation else 2
        self.x, self.errors = x.detach(), k.new_zeros(*x.shape[:2], parts, *k.shape[2:])
        errors = self.errors.requires_grad_().unbind(2)
        k, v = k + errors[0], v + errors[-1]
        if span.rotation:  # and a key without RoPE, as a latent would give it
            q = torch.cat([rotate(q, span.rotation), q], -1)
            k = torch.cat([rotate(k, span.rotation), errors[1]], -1)
        q, k, v = (t.transpose(1, 2) for t in (q, k, F.pad(v, (0, k.size(3) - d))))
        y = attend(q, k, v, None, inner.scale)[..., :d]
        return inner.out(y.transpose(1, 2).flatten(2))


@dataclass(frozen=True)
class Sample:
    """What one layer saw in N windows of T tokens. On the CPU in bfloat16, to save memory."""

    inputs: Tensor  # (N, T, D)
    gradients: Tensor  # (N, T, parts, G, d): keys before RoPE; keys without it, if any; values
    openers: Tensor  # (M, D): the inputs of M different tokens at position 0


@torch.no_grad()
def observe(model: GPT, windows: Tensor) -> list[Sample]:
    """One forward and backward pass of plain MHA or GQA over token ids (N, T + 1)."""
    config, ids = model.config, windows[:, :-1].to(model.head_weight.device)
    copy = GPT.from_weights(config, model.state_dict()).requires_grad_(False)
    probes = [Probe(attention) for attention in copy.attentions]
    for block, probe in zip(copy.blocks, probes, strict=True):
        block.attn = probe
    copy.features(choose_openers(ids, OPENERS)[:, None], None, None)
    samples = [
        Sample(
            torch.empty(*ids.shape, config.width, dtype=torch.bfloat16, device="cpu"),
            torch.empty(*ids.shape, *probe.errors.shape[2:], dtype=torch.bfloat16, device="cpu"),
            probe.x[:, 0].cpu(),
        )
        for probe in probes
    ]
    positions = spread_positions(ids, config)
    for row in tqdm(range(len(ids)), "calibrating", leave=False, disable=None):
        with torch.enable_grad():
            x = copy.features(ids[row, None], None, Span(positions[row, None], ids.size(1), 0))
            targets = windows[row, 1:].to(ids)
            loss = linear_cross_entropy(copy.norm(x), copy.head_weight, targets, 0.0)[0]
            gradients = torch.autograd.grad(loss, [probe.errors for probe in probes])
        if not loss.isfinite():
            raise UserError(NOT_FINITE)
        for sample, probe, gradient in zip(samples, probes, gradients, strict=True):
            sample.inputs[row], sample.gradients[row] = probe.x[0], gradient[0]
    return samples
