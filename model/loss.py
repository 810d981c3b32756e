"""Cross-entropy from hidden states, a slice of tokens at a time.

The logits of a whole batch would be the largest tensor of a step. Here each slice's gradient is
taken at once, so its logits need not be kept for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

CPU_SLICE, GPU_SLICE = 1 << 23, 1 << 27  # logits held at once
MOST_ROWS = 8192  # in fp16, the gradient summed over more tokens could overflow


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Smoothed and plain loss of logits x @ weight.T, summed over targets other than -1."""
    wanted = torch.is_grad_enabled()
    losses: Tensor = SlicedLoss.apply(
        x.flatten(0, -2), weight, targets.flatten(), smoothing, wanted
    )
    return torch.stack([losses[0], losses[1].detach()])


class SlicedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, smoothing: float, with_grad: bool
    ) -> Tensor:
        vocab_size = weight.size(0)
        step = min(MOST_ROWS, max(1, (CPU_SLICE if x.is_cpu else GPU_SLICE) // vocab_size))
        dx = torch.empty_like(x) if with_grad else None
        dweight = torch.zeros_like(weight) if with_grad and weight.requires_grad else None
        exact = torch.promote_types(x.dtype, torch.float32)
        losses = x.new_zeros(2, dtype=exact)
        for start in range(0, len(x), step):
            rows, target = x[start : start + step], targets[start : start + step, None]
            counted, target = target >= 0, target.clamp(min=0)
            logits = rows @ weight.T  # in half precision under autocast
            log_p = logits.log_softmax(-1, dtype=exact)
            plain = smoothed = -(log_p.gather(1, target) * counted).sum()
            if smoothing:
                smoothed = plain.lerp(-(log_p.mean(1, keepdim=True) * counted).sum(), smoothing)
            losses += torch.stack([smoothed, plain])
            if dx is None:
                continue
            # The gradient of the logits is the predicted distribution less the wanted one.
            error = log_p.exp_().scatter_add_(
                1, target, log_p.new_full(target.shape, smoothing - 1)
            )
            error = (error.sub_(smoothing / vocab_size) if smoothing else error).type_as(logits)
            dx[start : start + step] = (error @ weight) * counted
            if dweight is not None and dweight.dtype == error.dtype:
                dweight.addmm_(error.T, rows * counted)
            elif dweight is not None:
                dweight += error.T @ (rows * counted)
        ctx.save_for_backward(dx, dweight)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = ctx.saved_tensors
        return dx * grad[0], None if dweight is None else dweight * grad[0], None, None, None
