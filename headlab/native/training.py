"""Kernels in C for training on a CPU. Each function here stands in for its namesake in model/.

It lays out the arrays for training.c, or returns None to leave the work to PyTorch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int, c_int64
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.model import attend
from headlab.model.fast.kernels import STAND_INS, eager_cpu
from headlab.model.layers import MLP, Linear

from .build import compiler, library
from .source import difference

BLOCK = 64  # as in training.c
# Outside these limits, PyTorch's products catch up.
MOST_KEY_FLOATS = 1 << 15  # of one head
MOST_STATE_FLOATS = 1 << 18  # of one head's states, over all its tokens
MOST_WEIGHT_FLOATS, WIDTHS = 1 << 19, (64, 128)
LEAST_TOKENS = 256  # for each thread, since each has weights and gradients of its own


@contextmanager
def training_kernels() -> Iterator[None]:
    """Within this, any fp32 model on the CPU uses the kernels, if they can be built."""
    outermost = not STAND_INS
    if not isinstance(library(compiler(), "training"), str):
        for name, (function, *files) in KERNELS.items():
            if not difference(files):
                STAND_INS[name] = function
    try:
        yield
    finally:
        if outermost:
            STAND_INS.clear()


def in_c(name: str, sizes: Any, shape: Any, *inputs: Tensor, scratch: int = 0) -> Any:
    """A kernel's output, of this shape. The first axis of every array counts the tasks."""
    too_few = 2 * shape[0] < torch.get_num_threads()  # PyTorch would use all the threads
    if too_few or len(shape) < 2 or not all(eager_cpu(x) and x.numel() for x in inputs):
        return None
    arrays = (x.contiguous() for x in inputs)
    return Kernel.apply((name, sizes, scratch), shape, *arrays)  # type: ignore[no-untyped-call]


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, shape: Any, *inputs: Tensor) -> Tensor:
        ctx.call, y = call, inputs[0].new_empty(shape)
        ctx.save_for_backward(*inputs)
        run(call, inputs, [], y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Any:
        inputs = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in inputs]
        run(ctx.call, inputs, grads, dy.contiguous())
        return None, None, *grads


def run(call: tuple[str, Any, int], inputs: Any, grads: Any, y: Tensor) -> None:
    """With `grads`, y is the output's gradient. A thread has `scratch` floats of its own."""
    name, sizes, scratch = call
    threads = torch.get_num_threads()
    # In the order of KERNEL in training.c. y fills the places of inputs that a kernel lacks.
    arrays = [y.new_empty(threads, scratch), y, *inputs, *[y] * (3 - len(inputs)), *grads]
    built: Any = library(compiler(), "training")
    numbers = [x.data_ptr() for x in arrays], [x.stride(0) for x in arrays], sizes
    built.run(getattr(built, name), *((c_int64 * 8)(*each) for each in numbers), len(y), threads)


def tile() -> int:
    """TILE in training.c, which depends on the CPU."""
    return c_int.in_dll(library(compiler(), "training"), "tile").value  # type: ignore[arg-type]


def padded(x: Tensor, multiple: int) -> Tensor:
    """(B, heads, T, d), with zeros up to whole tiles of tokens and a multiple of features."""
    tokens, features = -x.size(2) % tile(), -x.size(3) % multiple
    return F.pad(x, (0, features, 0, tokens)) if tokens or features else x


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0) -> Any:
    (B, H, T, dk), G, dv = q.shape, k.size(1), v.size(3)
    fits = k.shape == (B, G, T, dk) and v.shape == (B, G, T, dv) and H % G == 0
    if not fits or T * dk > MOST_KEY_FLOATS:
        return None
    q, k, v = padded(q, 4), padded(k, 4), padded(v, 8)
    sizes = q.size(2), H, G, k.size(3), v.size(3), window or T, round(scale * 2**40)
    scratch = sizes[0] * (2 * tile() + (1 + 2 * G) * (dk + 8))
    y = in_c("attention", sizes, (B, sizes[0], H, v.size(3)), q, k, v, scratch=scratch)
    return None if y is None else y[:, :T, :, :dv].transpose(1, 2)


def attend_window(q: Tensor, k: Tensor, v: Tensor, _: Tensor, window: int, softmax: Any) -> Any:
    plain = getattr(softmax, "func", None) is attend  # with no sinks
    return causal_attention(q, k, v, softmax.keywords["scale"], window) if plain else None


def chunked(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_alpha: Tensor, memory: Any) -> Any:
    (B, H, T, dk), dv, TILE = q.shape, v.size(3), tile()
    if memory is not None or T * dk * dv > MOST_STATE_FLOATS:
        return None
    x = torch.cat([q, k, v, beta, log_alpha.exp()], 3).reshape(B * H, -1)
    if spare := -len(x) % TILE:
        x = F.pad(x, (0, 0, 0, spare))
    x = x.view(-1, TILE * x.size(1))
    scratch = 2 * x.size(1) + TILE * dv * (T + (T + 2) * dk)
    y = in_c("delta_rule", (T, dk, dv), (len(x), TILE * T * dv), x, scratch=scratch)
    return None if y is None else y.view(-1, T, dv)[: B * H].view(B, H, T, dv)


def short_conv(module: Any, x: Tensor, tail: Tensor | None = None) -> Any:
    taps = module.weight[:, 0].T
    if tail is not None or x.shape[2:] != taps.shape[1:]:
        return None
    y = in_c("short_conv", (*x.shape[1:], len(taps)), x.shape, x, taps.expand(len(x), -1, -1))
    return x + y if module.residual and y is not None else y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    # Each task gets a copy of the weight, so autograd adds up the gradients, always in one order.
    B, D = len(x), x.size(-1)
    sizes = x.shape[1:-1].numel(), D
    return in_c("rms_norm", sizes, x.shape, x, weight.expand(B, D), x.new_full([B], eps))


def in_blocks(x: Tensor, fill: int = 0) -> Tensor:
    """Tokens (N, D) as one task for each thread, (threads, T, D), with T in whole blocks."""
    threads = torch.get_num_threads()
    if spare := -len(x) % (BLOCK * threads):
        x = F.pad(x, (0, 0, 0, spare), value=fill)
    return x.view(threads, -1, x.size(1))


def for_each_task(weight: Tensor) -> Tensor:
    """With its rows in fours. Autograd adds up the copies' gradients."""
    weight = F.pad(weight, (0, 0, 0, -weight.size(-2) % 4))
    return weight.expand(torch.get_num_threads(), *weight.shape)


def is_small(x: Tensor, weight: Tensor) -> bool:
    tokens = x.shape[:-1].numel() // torch.get_num_threads()
    fits = weight.numel() <= MOST_WEIGHT_FLOATS and weight.size(1) in WIDTHS
    return fits and tokens >= LEAST_TOKENS and eager_cpu(x)


def mlp(module: MLP, x: Tensor) -> Any:
    up, down, D = module.up, module.down, x.size(-1)
    plain = all(type(m) is Linear and m.bias is None and not m._forward_hooks for m in (up, down))
    if not (type(module) is MLP and module.gated and plain and is_small(x, up.weight)):
        return None
    tokens = in_blocks(x.reshape(-1, D))
    weights = for_each_task(up.weight.view(2, -1, D)), for_each_task(down.weight.T)
    sizes = tokens.size(1), D, weights[1].size(1)
    y = in_c("mlp", sizes, tokens.shape, tokens, *weights, scratch=3 * BLOCK * sizes[2])
    return None if y is None else y.view(-1, D)[: x.numel() // D].view_as(x)


def swiglu(x: Tensor) -> Any:
    half = x.size(-1) // 2
    return in_c("swiglu", (x.shape[1:-1].numel(), half), (*x.shape[:-1], half), x)


def sliced_loss(
    x: Tensor, weight: Tensor, targets: Tensor, V: int, smoothing: float, with_grad: bool
) -> Any:
    if smoothing or not is_small(x, weight) or targets.max() >= V:
        return None
    given = in_blocks(x), for_each_task(weight), in_blocks(targets[:, None].float(), -1)
    inputs = [each.contiguous() for each in given]
    losses, grads = torch.empty_like(inputs[2]), [*map(torch.empty_like, inputs[:2])]
    call = "cross_entropy", (*inputs[0].shape[1:], V), BLOCK * inputs[1].size(1)
    run(call, inputs, grads if with_grad else [], losses)
    total = losses.where(inputs[2] >= 0, 0).sum().repeat(2)
    return total, grads[0].flatten(0, 1)[: len(x)], grads[1].sum(0)[:V]


def rotate(x: Tensor, by: Any) -> Any:
    B, T, _, d = x.shape
    if by is None or by[0].shape[1:] != (T, 1, d) or by[0].requires_grad:
        return None
    return in_c("rotate", x.shape[1:], x.shape, x, *(each.expand(B, T, 1, d) for each in by))


# What each stands in for, and the files whose edit switches it off, since C would not follow.
KERNELS: dict[str, Any] = {
    "causal_attention": (causal_attention, "fast/kernels.py"),
    "attend_window": (attend_window, "window.py", "attention.py", "fast/kernels.py"),
    "chunked": (chunked, "kinds/delta.py"),
    "ShortConv.forward": (short_conv, "conv.py"),
    "rms_norm": (rms_norm, "fast/kernels.py"),
    "rotate": (rotate, "rope.py"),
    "MLP.forward": (mlp, "layers.py", "fast/kernels.py"),
    "swiglu": (swiglu, "layers.py"),
    "sliced_loss": (sliced_loss, "fast/loss.py"),
}
