"""Each device's fastest way to run a few operations. The rest of the model reads without it.

Compiled code gets the plain operations on a CPU. Each function says why it is faster.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

BAND = 32
LONGEST_BANDED = 512  # tokens; the weights that it keeps grow with the square
FEW_ROWS = 64
LARGE_WEIGHT = 1 << 17  # elements; a smaller product is over before a second thread has started
HAS_MKL = torch.backends.mkl.is_available()
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it
ALIGNMENT = 64  # a GPU's matrix products are fastest on sizes that are multiples of this
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def eager_cpu(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32
    return plain and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def on_cuda(x: Tensor) -> bool:
    return x.is_cuda


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return x.to(device, non_blocking=device.type == "cuda")


def product_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`, with no rounding of the result to 16 bits."""
    if a.is_cuda and a.dtype == b.dtype and a.element_size() == 2 and not torch.is_grad_enabled():
        return torch.bmm(a, b, out_dtype=torch.float32)
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        return torch.bmm(a.float(), b.float())


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    thin = weight.numel() >= LARGE_WEIGHT and x.numel() <= FEW_ROWS * weight.size(1)
    if thin and HAS_MKL and not torch.is_grad_enabled() and eager_cpu(x) and weight.is_contiguous():
        from .thin import thin_linear

        return thin_linear(x, weight, bias)
    return F.linear(x, weight, bias)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, training: bool = False
) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, T, d), all from position 0."""
    # Out of training, the fused kernel is as fast, and rounds as transformers does.
    if training and 4 * BAND <= q.size(2) <= LONGEST_BANDED and eager_cpu(q):
        out: Tensor = BandedAttention.apply(q, k, v, scale)
        return out
    return fused_attention(q, k, v, None, scale)


def flash_takes(q: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA's flash kernel runs this, backward too, on every card that has the kernel."""
    if not HAS_FLASH or mask is not None or q.element_size() != 2 or q.size(3) > 192:
        return False
    return bool(torch.cuda.get_device_properties(q.device).major >= 8)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """With no T × T matrix of weights, whatever the kind. Without a mask it is causal from 0."""
    H, G, d = q.size(1), k.size(1), v.size(3)
    if on_cuda(q) and not flash_takes(q, mask):
        # The other fused kernel wants a KV head for each query head, and sizes in eights.
        # Left to itself, PyTorch would give it to MHA, and the T × T kernel to the other kinds.
        k, v = (x if G == H else x.repeat_interleave(H // G, 1) for x in (k, v))
        q, k, v = (F.pad(x, (0, -x.size(3) % 8)) if x.size(3) % 8 else x for x in (q, k, v))
    # With a mask, cuDNN's kernel can give NaN gradients (pytorch#196678).
    with sdpa_kernel(NOT_CUDNN) if on_cuda(q) and mask is not None else nullcontext():
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=k.size(1) != H
        )
    return y if y.size(3) == d else y[..., :d]


def decode_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """One token's queries (B, G, H / G, d) over k and v (B, G, S, d), which stay where they lie."""
    if not on_cuda(q) or flash_takes(q, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # CUDA's masked kernel gives each KV head to one block of threads, which starves MQA.
    return weighted_sum(decode_scores(q, k, mask, scale).softmax(-1), v)


def decode_scores(q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    scores = product_in_fp32(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], -1) * scale
    return scores if mask is None else torch.where(mask, scores, -torch.inf)


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    """On CUDA, a product over one key would need a C compiler (pytorch#196977)."""
    return weights.type_as(v) * v if v.size(2) == 1 else weights.type_as(v) @ v


@contextmanager
def no_cudnn_attention() -> Iterator[None]:
    """For lengths that keep changing: cuDNN builds a plan for each, which takes many steps."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


class BandedAttention(torch.autograd.Function):
    """Takes a band of queries at a time, over the keys that they see, and keeps the weights.

    The fused CPU kernel skips masked keys only in blocks of 512, and works out its weights twice.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        (B, H, T, d), G = q.shape, k.size(1)
        future = q.new_full((BAND, BAND), -torch.inf).triu(1).repeat_interleave(H // G, 0)
        q, k, v = by_group(q, G), (k * scale).flatten(0, 1), v.flatten(0, 1)
        y, weights = q.new_empty(B, T, G, H // G, d), []
        for band, seen in bands(T):
            p = q[:, band].flatten(1, 2) @ k[:, seen].mT
            p[..., band].add_(future[: p.size(1), : p.size(2) - band.start])
            torch.softmax(p, -1, out=p)
            y[:, band] = by_token(narrow_product(p, v[:, seen]), y)
            weights.append(p)
        ctx.save_for_backward(q, k, v, *weights)
        ctx.scale, ctx.kv_heads = scale, G
        return y.view(B, T, H, d).transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, *weights = ctx.saved_tensors
        (B, H, T, d), G = grad.shape, ctx.kv_heads
        grad = by_group(grad, G)
        dq = q.new_empty(B, T, G, H // G, d)
        dk, dv = q.new_zeros(2, B * G, d, T).mT.unbind()  # laid out as `narrow_product` gives them
        for (band, seen), p in zip(bands(T), weights, strict=True):
            dy = grad[:, band].flatten(1, 2)
            dv[:, seen].add_(narrow_product(p.mT, dy))
            ds = (dy @ v[:, seen].mT).float()  # should autocast be on only now
            torch.ops.aten._softmax_backward_data.out(ds, p, -1, p.dtype, grad_input=ds)
            dk[:, seen].add_(narrow_product(ds.mT, q[:, band].flatten(1, 2)), alpha=ctx.scale)
            dq[:, band] = by_token(narrow_product(ds, k[:, seen]), dq)
        return dq.view(B, T, H, d).transpose(1, 2), dk.view(B, G, T, d), dv.view(B, G, T, d), None


def narrow_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. With under 16 columns in b, MKL is four times as fast on the transposed problem."""
    return (b.mT @ a.mT).mT


def by_token(x: Tensor, like: Tensor) -> Tensor:
    """(B × G, tokens × H / G, d) to (B, tokens, G, H / G, d)."""
    B, _, G, heads, d = like.shape
    return x.view(B, G, -1, heads, d).transpose(1, 2)


def bands(length: int) -> list[tuple[slice, slice]]:
    """The positions of each band's queries, and of the keys that they see."""
    return [(slice(first, first + BAND), slice(first + BAND)) for first in range(0, length, BAND)]


def by_group(x: Tensor, groups: int) -> Tensor:
    """(B, H, T, d) to (B × G, T, H / G, d), so that a group's heads share one product."""
    grouped = torch.unflatten(x, 1, (groups, -1))
    return grouped.transpose(2, 3).contiguous().flatten(0, 1)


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
