"""Cross-entropy from hidden states, a slice of tokens at a time.

The logits of a whole batch would be the largest tensor of a step. Here each slice's gradient is
taken at once, so its logits need not be kept for the backward pass. Compiled code takes the plain
formula instead, which fuses into two passes over the logits. `F.linear_cross_entropy` does the
same job, but torch 2.11 lacks it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernels

CPU_SLICE, GPU_SLICE = 1 << 23, 1 << 27  # logits held at once


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Smoothed and plain loss of logits x @ weight.T, summed over targets other than -1."""
    x, targets, vocab_size = x.flatten(0, -2), targets.flatten(), weight.size(0)
    compiling = torch.compiler.is_compiling()
    if compiling or kernels.on_cuda(x):  # the padding's logits never reach the softmax
        weight = F.pad(weight, (0, 0, 0, -vocab_size % kernels.ALIGNMENT))
    if compiling:
        logits = F.linear(x, weight)[:, :vocab_size].float()
        wanted = wanted_logits(logits, targets[:, None], smoothing)
        losses = (logits.logsumexp(1, keepdim=True) - wanted).where(targets[:, None] >= 0, 0).sum(0)
    else:
        losses = SlicedLoss.apply(
            x, weight, targets, vocab_size, smoothing, torch.is_grad_enabled()
        )
    return torch.stack([losses[0], losses[1].detach()])


def wanted_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """For logits (N, V) and targets (N, 1). Each of the two losses is the log-sum-exp less this."""
    plain = logits.gather(1, targets.clamp(min=0))
    smoothed = plain.lerp(logits.mean(1, keepdim=True), smoothing) if smoothing else plain
    return torch.cat([smoothed, plain], 1)


@kernels.replaceable
def sliced_loss(
    x: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, smoothing: float, with_grad: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The two losses, and the first one's gradients for x and the weight."""
    exact = torch.promote_types(x.dtype, torch.float32)
    step = max(1, (CPU_SLICE if x.is_cpu else GPU_SLICE) // vocab_size)
    dx = torch.empty_like(x) if with_grad else None
    dweight = torch.zeros_like(weight, dtype=exact) if with_grad and weight.requires_grad else None
    losses = x.new_zeros(2, dtype=exact)
    for start in range(0, len(x), step):
        rows, target = x[start : start + step], targets[start : start + step, None]
        logits = rows @ weight.T  # in half precision under autocast
        logits[:, vocab_size:] = -torch.inf
        p = logits.to(exact)
        wanted = wanted_logits(p[:, :vocab_size], target, smoothing)
        counted, target = target >= 0, target.clamp(min=0)
        top = p.amax(1, keepdim=True)
        torch.softmax(p, 1, out=p)
        # Read off the likeliest token, to spare a second pass of exponentials.
        log_total = top - p.amax(1, keepdim=True).log()
        losses += (log_total - wanted).where(counted, 0).sum(0)
        if dx is None:
            continue
        # The gradient of the logits is the predicted distribution less the wanted one.
        error = p.scatter_add_(1, target, p.new_full(target.shape, smoothing - 1))
        error = (error.sub_(smoothing / vocab_size) if smoothing else error).type_as(logits)
        dx[start : start + step] = (error @ weight) * counted
        if dweight is not None and dweight.dtype == error.dtype:
            dweight.addmm_(error.T, rows * counted)
        elif dweight is not None:  # in fp16, a sum over so many tokens could overflow
            inputs = (rows * counted).type_as(error)
            dweight += kernels.product_in_fp32(error.T[None], inputs[None])[0]
    return losses, dx, dweight


class SlicedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        losses, *gradients = sliced_loss(*arguments)
        ctx.save_for_backward(*gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        return dx * grad[0], None if dweight is None else dweight * grad[0], *[None] * 4
