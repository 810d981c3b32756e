"""The calibrated method: one layer at a time, merge the KV heads and repair what that changed.

Each layer is fitted on what the converted layers below it produce, and aims at the original's
residual stream, so it also makes up for their errors.

The stream is held flat, (tokens, D): N windows of T tokens, and then M openers.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from headlab.heads.gradients import (
    SINK_WEIGHT,
    Sample,
    choose_openers,
    frozen,
    observe,
    spread_positions,
)
from headlab.model import GPT, Span

from .merge import Side, choose_groups, damped_root

GRADIENT_TOKENS = 4096
BATCH_TOKENS = 1024
OPENER_SHARE = 1 / 8  # openers for each token of the windows, at most
RIDGE_TOKENS = 0.8  # the old output weights count as this many tokens for each unknown


def calibrate(model: GPT, new: GPT, windows: Tensor, samples: list[Sample] | None = None) -> None:
    """Overwrite the attention weights of `new`, a copy of `model` with fewer KV heads."""
    # MPS has neither float64 nor complex linear algebra.
    home = model.head_weight.device
    device = torch.device("cpu") if home.type == "mps" else home
    old, new, windows = frozen(model).to(device), new.to(device), windows.to(device)
    samples = samples or observe(old, windows[:: max(1, windows.numel() // GRADIENT_TOKENS)])
    ids = windows[:, :-1]
    openers = choose_openers(ids, math.ceil(OPENER_SHARE * ids.numel()))
    x, _ = old.inputs(ids, spread_positions(ids, model.config))
    slots = torch.arange(ids.size(1), device=device)[None]
    _, rotations = old.inputs(ids[:1], slots)
    first, _ = old.inputs(openers, openers * 0)
    actual = wanted = torch.cat([x.flatten(0, 1), first])
    layers: list[Any] = list(zip(old.blocks, new.blocks, samples, strict=True))
    for before, after, sample in tqdm(layers, "calibrating", leave=False, disable=None):
        span = Span(slots, ids.size(1), 0, rotations[before.attn.rotary_dim])
        wanted = wanted + before.attn.out(head_outputs(before, wanted, ids.shape, span))
        x, first = after.attn_norm(actual).split([ids.numel(), len(openers)])
        merge_heads(before.attn, after.attn, x, first, sample.sensitivity())
        heads = head_outputs(after, actual, ids.shape, span)
        # A norm follows, so an error counts for less in a token whose stream is unusually large.
        size = wanted.norm(dim=-1, keepdim=True) + 1e-12
        refit(after.attn.out, heads, wanted - actual, (size.median() / size).clamp(max=1))
        actual = add_mlp(after, actual + after.attn.out(heads))
        wanted = add_mlp(before, wanted)
    new.to(home)


def merge_heads(old: Any, new: Any, x: Tensor, first: Tensor, sensitivity: Tensor) -> None:
    """Set `new` to the merged heads of `old` that suit its inputs: x, and `first` at position 0."""
    d, biased = old.head_dim, old.qkv.bias is not None
    # With biases the mean is free: softmax ignores the keys', and the values' moves to the output.
    mean = x.mean(0) if biased else torch.zeros_like(x[0])
    x, first = x - mean, first - mean
    root = damped_root(x.T @ x / len(x) + SINK_WEIGHT * first.T @ first / len(first))

    qkv = torch.cat([old.qkv.weight, old.qkv(mean)[:, None]], 1)  # the last column is the mean
    q, k, v = qkv.unflatten(0, (-1, d)).split([old.heads, old.kv_heads, old.kv_heads])
    out = old.out.weight.T.unflatten(0, (-1, d))  # (H, d, D)
    of_keys, of_values = sensitivity.to(root)
    keys = Side(k[..., :-1], root, of_keys, rotary=old.rotary_dim > 0)
    values = Side(v[..., :-1], root, of_values, rotary=False)
    groups = choose_groups([keys, values], new.kv_heads)
    new_k, new_q = keys.merge(groups, q)
    new_v, new_out = values.merge(groups, out)

    new.qkv.weight.copy_(torch.cat([new_q[:, :-1], new_k, new_v]))
    new.out.weight.copy_(new_out.T)
    if biased:
        means = F.pad(new_q[:, -1], (0, len(new_k) + len(new_v)))
        new.qkv.bias.copy_(means - new.qkv.weight @ mean)
        mean_values = v[..., -1].repeat_interleave(old.heads // old.kv_heads, 0)
        new.out.bias.copy_(old.out(mean_values.flatten()))


def refit(linear: Any, x: Tensor, target: Tensor, token_weights: Tensor) -> None:
    """Least squares for linear(x) = target, held back towards the weights that it has."""
    error = (target - linear(x)) * token_weights
    if linear.bias is not None:
        x = F.pad(x, (0, 1), value=1.0)
    x = x * token_weights
    gram = (x.T @ x).double()
    energy = gram.diagonal()
    energy += RIDGE_TOKENS * x.size(1) / len(x) * energy.median() + 1e-6 * energy.max() + 1e-20
    change = torch.linalg.solve(gram, (x.T @ error).double()).T
    linear.weight += change[:, : linear.weight.size(1)]
    if linear.bias is not None:
        linear.bias += change[:, -1]


def head_outputs(block: Any, stream: Tensor, shape: torch.Size, span: Span) -> Tensor:
    """What the output projection reads, (tokens, H·d)."""
    x = block.attn_norm(stream)
    windows, openers = x[: shape.numel()].unflatten(0, shape), x[shape.numel() :, None]
    batches = windows.split(max(1, BATCH_TOKENS // shape[1]))
    heads = [block.attn.mix(batch, span, None) for batch in batches]
    # RoPE leaves position 0 as it is.
    heads.append(block.attn.mix(openers, Span(span.positions[:, :1], 1, 0), None))
    return torch.cat([batch.transpose(1, 2).flatten(2).flatten(0, 1) for batch in heads])


def add_mlp(block: Any, stream: Tensor) -> Tensor:
    return torch.cat([x + block.mlp(block.mlp_norm(x)) for x in stream.split(BATCH_TOKENS)])
