"""What each layer's keys and values are made from, and which errors in them the loss feels.

An error e in one token's keys and values costs about e·F·e / 2, where F is the second moment of
the loss's gradient. Every way to shrink the cache is priced from that, without running it.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, Span, linear_cross_entropy, rotate

OPENERS = 256
# Position 0 is one token in hundreds, but most heads park their attention on it.
SINK_WEIGHT = 0.1


def choose_openers(ids: Tensor, count: int) -> Tensor:
    """Distinct tokens, each to stand alone at position 0.

    A model turns whatever comes first into its attention sink. Fitted on the windows' few first
    tokens, it fails to do so for some others, and is then lost for the whole sequence.
    """
    distinct: Tensor = ids.unique()
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0), device="cpu")
    return distinct[order[:count]]


def spread_positions(ids: Tensor, config: ModelConfig) -> Tensor:
    """(N, T). Short windows take turns at the later learned positions, or none would fit those."""
    N, T = ids.shape
    context = T if config.rotary_dim else config.context
    starts = torch.arange(N, device=ids.device) % math.ceil(context / T) * T
    positions = starts.clamp(max=context - T)[:, None] + torch.arange(T, device=ids.device)
    positions[:, 0] = 0
    return positions


def frozen(model: GPT) -> GPT:
    """The same tensors, without gradients or dropout, whatever mode `model` is in."""
    return GPT.from_weights(model.config, model.state_dict()).requires_grad_(False)


def loss_at(model: GPT, window: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    """The summed loss of ids (T + 1,) at these positions (T,). `weights` scale its gradients."""
    ids = window.to(model.head_weight.device)
    x = model.features(ids[None, :-1], None, Span(positions[None].to(ids), len(positions), 0))
    if weights is not None:
        x = x.detach().lerp(x, weights[:, None].to(x))
    loss = linear_cross_entropy(model.norm(x), model.head_weight, ids[1:], 0.0)[0]
    if not loss.isfinite():
        raise UserError("the loss on this text is not finite. The model's weights may be damaged")
    return loss


class Probe(nn.Module):
    """Stands in for MHA or GQA, and adds errors of zero whose gradients can be taken."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, x: Tensor, span: Span, _state: None) -> Any:
        inner, d = self.attention, self.attention.head_dim
        q, k, v = (t.transpose(1, 2) for t in inner.project(x, None))  # before RoPE
        parts = 3 if span.rotation else 2
        self.x, self.errors = x.detach(), k.new_zeros(*x.shape[:2], parts, *k.shape[2:])
        errors = self.errors.requires_grad_().unbind(2)
        k, v = k + errors[0], v + errors[-1]
        if span.rotation:  # and a key without RoPE, as a latent would give it
            q = torch.cat([rotate(q, span.rotation), q], -1)
            k = torch.cat([rotate(k, span.rotation), errors[1]], -1)
        q, k, v = (t.transpose(1, 2) for t in (q, k, F.pad(v, (0, k.size(3) - d))))
        y = inner.attend_to(q, k, v, span)[..., :d]
        return inner.out(y.transpose(1, 2).flatten(2))


class Sample(NamedTuple):
    """What one layer saw in N windows of T tokens. On the CPU in bfloat16, to save memory."""

    inputs: Tensor  # (N, T, D)
    gradients: Tensor  # (N, T, parts, G, d): keys before RoPE; keys without it, if any; values
    openers: Tensor  # (M, D): the inputs of M different tokens at position 0

    def sensitivity(self) -> Tensor:
        """F for each head's keys, and for its values, (2, G, d, d)."""
        # Position 0 is left out: as the attention sink it would drown all the others.
        g = self.gradients[:, 1:, [0, -1]].float()
        return torch.einsum("ntpgi,ntpgj->pgij", g, g)


@torch.no_grad()
def observe(model: GPT, windows: Tensor) -> list[Sample]:
    """One forward and backward pass of MHA or GQA over token ids (N, T + 1)."""
    config, ids = model.config, windows[:, :-1].to(model.head_weight.device)
    copy = frozen(model)
    probes = [Probe(attention) for attention in copy.attentions]
    for block, probe in zip(copy.blocks, probes, strict=True):
        block.attn = probe
    copy.features(choose_openers(ids, OPENERS)[:, None], None, None)
    empty = partial(torch.empty, *ids.shape, dtype=torch.bfloat16, device="cpu")
    samples = [
        Sample(empty(config.width), empty(*probe.errors.shape[2:]), probe.x[:, 0].cpu())
        for probe in probes
    ]
    positions = spread_positions(ids, config)
    for row in tqdm(range(len(ids)), "calibrating", leave=False, disable=None):
        with torch.enable_grad():
            loss = loss_at(copy, windows[row], positions[row])
            gradients = torch.autograd.grad(loss, [probe.errors for probe in probes])
        for sample, probe, gradient in zip(samples, probes, gradients, strict=True):
            sample.inputs[row], sample.gradients[row] = probe.x[0], gradient[0]
    return samples
