"""Kernels in C for training on a CPU. Each function here stands in for its namesake in model/.

It lays out the arrays for training.c, or returns None to leave the work to PyTorch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_int64
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headlab.model import attend
from headlab.model.fast.kernels import STAND_INS, eager_cpu

from .build import compiler, library
from .source import difference

TILE = 8  # as in training.c
MOST_KEY_FLOATS = 1 << 15  # of one head. Past these two limits, PyTorch's products catch up
MOST_STATE_FLOATS = 1 << 18  # of one head's states, over all its tokens
# An edit to any of these files switches the kernels off, since C would not follow it.
FILES = "fast/kernels.py", "attention.py", "window.py", "kinds/delta.py"


@contextmanager
def training_kernels() -> Iterator[None]:
    """Within this, any fp32 model on the CPU uses the kernels, if they can be built."""
    outermost = not STAND_INS
    if not difference(FILES) and not isinstance(library(compiler(), "training"), str):
        for function in causal_attention, attend_window, chunked, rms_norm, swiglu:
            STAND_INS[function.__name__] = function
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


def padded(x: Tensor) -> Tensor:
    """(B, heads, T, d), with zeros up to whole tiles of tokens and features."""
    tokens, features = -x.size(2) % TILE, -x.size(3) % TILE
    return F.pad(x, (0, features, 0, tokens)) if tokens or features else x


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window: int = 0) -> Any:
    (B, H, T, dk), G, dv = q.shape, k.size(1), v.size(3)
    fits = k.shape == (B, G, T, dk) and v.shape == (B, G, T, dv) and H % G == 0
    if not fits or T * dk > MOST_KEY_FLOATS:
        return None
    q, k, v = padded(q).transpose(1, 2), padded(k * scale), padded(v)
    sizes = q.size(1), H, G, k.size(3), v.size(3), window or T
    y = in_c("attention", sizes, (*q.shape[:3], v.size(3)), q, k, v, scratch=2 * TILE * q.size(1))
    return None if y is None else y[:, :T, :, :dv].transpose(1, 2)


def attend_window(q: Tensor, k: Tensor, v: Tensor, _: Tensor, window: int, softmax: Any) -> Any:
    plain = getattr(softmax, "func", None) is attend  # with no sinks
    return causal_attention(q, k, v, softmax.keywords["scale"], window) if plain else None


def chunked(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_alpha: Tensor, memory: Any) -> Any:
    (B, H, T, dk), dv = q.shape, v.size(3)
    if memory is not None or T * dk * dv > MOST_STATE_FLOATS:
        return None
    x = torch.cat([q, k, v, beta, log_alpha.exp()], 3).reshape(B * H, -1)
    if spare := -len(x) % TILE:
        x = F.pad(x, (0, 0, 0, spare))
    x = x.view(-1, TILE * x.size(1))
    scratch = 2 * x.size(1) + TILE * dv * (T + (T + 2) * dk)
    y = in_c("delta_rule", (T, dk, dv), (len(x), TILE * T * dv), x, scratch=scratch)
    return None if y is None else y.view(-1, T, dv)[: B * H].view(B, H, T, dv)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    # Each task gets a copy of the weight, so autograd adds up the gradients, always in one order.
    B, D = len(x), x.size(-1)
    sizes = x.shape[1:-1].numel(), D
    return in_c("rms_norm", sizes, x.shape, x, weight.expand(B, D), x.new_full([B], eps))


def swiglu(x: Tensor) -> Any:
    half = x.size(-1) // 2
    return in_c("swiglu", (x.shape[1:-1].numel(), half), (*x.shape[:-1], half), x)
