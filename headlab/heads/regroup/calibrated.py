"""The calibrated method: one layer at a time, merge the KV heads and repair what that changed.

Each layer is fitted on what the converted layers below it produce, and aims at the original's
residual stream, so it also makes up for their errors. N counts windows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from headlab.errors import UserError
from headlab.model import GPT

from .merge import Side, choose_groups, damped_root
from .sensitivity import Sensitivity, measure

GRADIENT_TOKENS = 4096
BATCH_TOKENS = 1024
# Position 0 is one token in hundreds, but most heads park their attention on it.
SINK_WEIGHT = 0.1
RIDGE_TOKENS = 0.8  # the old output weights count as this many tokens for each unknown

# headlab.model exports neither its blocks' types nor RoPE's.
Block = Attention = Rotation = Any


def calibrate(old: GPT, new: GPT, windows: Tensor) -> None:
    """Overwrite the attention weights of `new`, a copy of `old` with fewer KV heads."""
    sensitivities = measure(old, windows[:: max(1, windows.numel() // GRADIENT_TOKENS)])
    if not all(layer.keys.isfinite().all() for layer in sensitivities):
        raise UserError("the model's loss on this text is not finite. Its weights may be damaged")
    wanted, rotation = first_block_input(old, windows[:, :-1])  # (N, T, D)
    actual = wanted
    layers: list[tuple[Block, Block, Sensitivity]]
    layers = list(zip(old.blocks, new.blocks, sensitivities, strict=True))
    for before, after, sensitivity in tqdm(layers, "calibrating", leave=False, disable=None):
        wanted = wanted + before.attn.out(head_outputs(before, wanted, rotation))
        merge_heads(before.attn, after.attn, after.attn_norm(actual), sensitivity, bool(rotation))
        heads = head_outputs(after, actual, rotation)
        # A norm follows, so an error counts for less in a token whose stream is unusually large.
        size = wanted.norm(dim=-1, keepdim=True) + 1e-12
        refit(after.attn.out, heads, wanted - actual, (size.median() / size).clamp(max=1))
        actual = in_batches(partial(add_mlp, after), actual + after.attn.out(heads))
        wanted = in_batches(partial(add_mlp, before), wanted)


def merge_heads(
    old: Attention, new: Attention, x: Tensor, sensitivity: Sensitivity, rotary: bool
) -> None:
    """Set `new` to the merged heads of `old` that are best for the inputs x (N, T, D)."""
    d, biased = old.head_dim, old.qkv.bias is not None
    # With biases the mean is free: softmax ignores the keys', and the values' moves to the output.
    mean = x.mean((0, 1)) if biased else torch.zeros_like(x[0, 0])
    every, first = (x - mean).flatten(0, 1), x[:, 0] - mean
    root = damped_root(every.T @ every / len(every) + SINK_WEIGHT * first.T @ first / len(first))

    qkv = torch.cat([old.qkv.weight, old.qkv(mean)[:, None]], 1)  # the last column is the mean
    q, k, v = qkv.unflatten(0, (-1, d)).split([old.heads, old.kv_heads, old.kv_heads])
    out = old.out.weight.T.unflatten(0, (-1, d))  # (H, d, D)
    keys = Side(k[..., :-1], root, sensitivity.keys, rotary)
    values = Side(v[..., :-1], root, sensitivity.values, rotary=False)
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
    error = ((target - linear(x)) * token_weights).flatten(0, 1)
    if linear.bias is not None:
        x = F.pad(x, (0, 1), value=1.0)
    x = (x * token_weights).flatten(0, 1)
    gram = (x.T @ x).double()
    energy = gram.diagonal()
    energy += RIDGE_TOKENS * x.size(1) / len(x) * energy.median() + 1e-6 * energy.max() + 1e-20
    change = torch.linalg.solve(gram, (x.T @ error).double()).T
    linear.weight += change[:, : linear.weight.size(1)]
    if linear.bias is not None:
        linear.bias += change[:, -1]


def first_block_input(model: GPT, ids: Tensor) -> tuple[Tensor, Rotation]:
    x = model.embed(ids)
    if model.embed_positions is not None:
        return x + model.embed_positions.weight[: ids.size(1)], None
    passed: list[Rotation] = []
    with model.blocks[0].register_forward_pre_hook(lambda _, inputs: passed.append(inputs[1])):
        model(ids[:1], last_only=True)
    return x, passed[0]


def head_outputs(block: Block, stream: Tensor, rotation: Rotation) -> Tensor:
    """What the output projection reads, (N, T, H·d)."""
    heads = in_batches(lambda x: block.attn.mix(block.attn_norm(x), rotation, None), stream)
    return heads.transpose(1, 2).flatten(2)


def add_mlp(block: Block, stream: Tensor) -> Tensor:
    added: Tensor = block.mlp(block.mlp_norm(stream))
    return stream + added


def in_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.cat([function(batch) for batch in x.split(max(1, BATCH_TOKENS // x.size(1)))])
