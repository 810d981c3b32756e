"""Each device's fastest way to run a few operations. The rest of the model reads without it.

Compiled code gets the plain operations on a CPU. Each function says why it is faster.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

FEW_ROWS = 64
LARGE_WEIGHT = 1 << 17  # elements; a smaller product is over before a second thread has started
HAS_MKL = torch.backends.mkl.is_available()
HAS_FLASH = torch.backends.cuda.is_flash_attention_available()  # Windows builds lack it
ALIGNMENT = 64  # a GPU's matrix products are fastest on sizes that are multiples of this
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
STAND_INS: dict[str, Callable[..., Any]] = {}  # headlab/native/training.py has some in C
Function = TypeVar("Function", bound=Callable[..., Any])


def replaceable(function: Function) -> Function:
    """Its stand-in, if it has one, is asked first, and may decline by returning None."""
    name = function.__qualname__

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        asked = not torch.compiler.is_compiling() and name in STAND_INS and not kwargs
        y = STAND_INS[name](*args) if asked else None
        return function(*args, **kwargs) if y is None else y

    return cast(Function, call)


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


@replaceable
def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, T, ·), all from position 0."""
    return fused_attention(q, k, v, None, scale)


def flash_takes(q: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA's flash kernel runs this, backward too, on every card that has the kernel."""
    if not HAS_FLASH or mask is not None or q.element_size() != 2 or q.size(3) > 192:
        return False
    return bool(torch.cuda.get_device_properties(q.device).major >= 8)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """With no T × T matrix of weights, whatever the kind. Without a mask it is causal from 0."""
    H, G, d = q.size(1), k.size(1), v.size(3)
    if d < k.size(3):  # as in MLA. The fused kernels want values as wide as keys
        v = F.pad(v, (0, k.size(3) - d))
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


@replaceable
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if torch.is_grad_enabled() or not eager_cpu(x):
        return F.rms_norm(x.type_as(weight), weight.shape, weight, eps)
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    inverse = torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.size(-1)).rsqrt_()
    return (x * inverse).mul_(weight)


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's memory to the system, only to fault it in again.

    This holds for the whole process, so it is for entry points to call.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)
