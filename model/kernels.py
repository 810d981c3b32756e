"""Faster ways to run four operations on a CPU. Elsewhere, and when compiled, the plain ones run.

The rest of the model reads the same without this file. docs/speed.md has the measurements.
"""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BAND = 64
FEW_ROWS = 64
LARGE_WEIGHT = 1 << 17  # elements; a smaller product is over before a second thread has started
HAS_MKL = torch.backends.mkl.is_available()


def eager_cpu(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32
    return plain and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    thin = outputs * inputs >= LARGE_WEIGHT and x.numel() <= FEW_ROWS * inputs
    if not (
        thin and HAS_MKL and not torch.is_grad_enabled() and eager_cpu(x) and weight.is_contiguous()
    ):
        return F.linear(x, weight, bias)
    # With few rows the time goes into reading the weights. MKL leaves that to one thread, or first
    # repacks them through memory. As a batch of slabs they are shared out, and stay in the cache.
    rows = x.numel() // inputs
    slab = 16 if 4 <= rows <= 16 else 32
    count, rest = divmod(outputs, slab)
    slabs = weight.as_strided((count, inputs, slab), (slab * inputs, 1, inputs))
    y = torch.bmm(x.reshape(rows, inputs).expand(count, -1, -1), slabs)  # (count, rows, slab)
    y = (y.transpose(0, 1) if rows > 1 else y).reshape(*x.shape[:-1], count * slab)
    if rest:
        y = torch.cat([y, F.linear(x, weight[-rest:])], -1)
    return y if bias is None else y.add_(bias)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, T, d), all from position 0."""
    T, grouped = q.size(2), k.size(1) != q.size(1)
    attention = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=grouped)
    if not (grouped and 256 <= T <= 512 and eager_cpu(q)):
        return attention(q, k, v, is_causal=True)
    # The CPU kernel skips masked keys only in blocks of 512, so here it would work out the whole
    # square. A band of queries at a time leaves out most of the masked half, and pays off when
    # there are few keys to slice.
    future, bands = q.new_full((T, T), -torch.inf).triu(1), []
    for first, band in zip(range(0, T, BAND), q.split(BAND, 2), strict=True):
        seen = slice(first + BAND)
        y = attention(band, k[:, :, seen], v[:, :, seen], future[first : first + BAND, seen])
        bands.append(y.transpose(1, 2))
    return torch.cat(bands, 1).transpose(1, 2)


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
