"""Faster ways to run three operations on a CPU. Elsewhere, and when compiled, the plain ones run.

The rest of the model reads the same without this file. docs/speed.md has the measurements.
"""

import ctypes
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64
LARGE_WEIGHT = 1 << 17  # elements; a smaller product is over before a second thread has started
HAS_MKL = torch.backends.mkl.is_available()


def eager_cpu(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32
    return plain and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    thin = outputs * inputs >= LARGE_WEIGHT and x.numel() <= FEW_ROWS * inputs
    if not (thin and HAS_MKL and not torch.is_grad_enabled() and eager_cpu(x)):
        return F.linear(x, weight, bias)
    # With few rows the time goes into reading the weights, and MKL may leave that to one thread.
    # A batched product gives each thread a slab of them.
    slabs = torch.get_num_threads()
    while outputs % slabs:
        slabs -= 1
    rows = x.reshape(1, -1, inputs).expand(slabs, -1, -1)
    y = torch.bmm(rows, weight.view(slabs, -1, inputs).mT)  # (slabs, rows, outputs / slabs)
    y = y.transpose(0, 1).reshape(*x.shape[:-1], outputs)
    return y if bias is None else y.add_(bias)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not eager_cpu(x):
        return F.rms_norm(x.type_as(weight), weight.shape, weight, eps)
    if torch.is_grad_enabled():
        out: Tensor = FusedRMSNorm.apply(x, weight, eps)
        return out
    return (x * inverse_rms(x, eps)).mul_(weight)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.size(-1)).rsqrt_()


class FusedRMSNorm(torch.autograd.Function):
    """The CPU has no fused backward pass for RMSNorm, so this borrows LayerNorm's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = inverse_rms(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        # LayerNorm also centres its input. Give back what that took from the gradient.
        return dx.add_((grad @ weight)[..., None] * scale, alpha=1 / x.size(-1)), dweight, None


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) × up, for x = [gate, up]."""
    if torch.is_grad_enabled() and eager_cpu(x):
        out: Tensor = FusedSwiGLU.apply(x)
        return out
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


class FusedSwiGLU(torch.autograd.Function):
    """Writes both halves of the gradient in place; autograd would make each and then join them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        active = F.silu(gate)
        ctx.save_for_backward(x, active)
        return active * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, active = ctx.saved_tensors
        dx = torch.empty_like(x)
        (gate, up), (dgate, dup) = x.chunk(2, -1), dx.chunk(2, -1)
        torch.mul(grad, active, out=dup)
        torch.mul(grad, up, out=dgate)
        torch.ops.aten.silu_backward.grad_input(dgate, gate, grad_input=dgate)
        return dx


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's memory to the system, only to fault it in again.

    This holds for the whole process, so it is for entry points to call.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)
