"""Whether the C step may stand in for PyTorch's."""

import sys
from collections.abc import Callable

import torch
from torch import Tensor

from headlab.model import GPT, KVCache, LayerState
from headlab.model.quantise import Packed

from .build import compiler, library
from .shapes import has_stock_weights
from .step import Step
from .structs import KINDS

MOST_ROWS = 16  # past this, arithmetic is the limit, and PyTorch's matrix products are as fast
# Of the largest logit. Rounding gives about 1e-5 in fp32; in 16 bits it is mostly PyTorch's.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}


def make_step(model: GPT, cache: KVCache) -> Callable[[Tensor], Tensor] | None:
    """For `Generation`: a step from ids (B, 1) to logits (B, V), or None."""
    return None if why_not(model, len(cache.lengths)) else Step(model, cache)


def why_not(model: GPT, batch: int) -> str | None:
    """Why PyTorch has to decode this model, or None if the C step can."""
    dtype = model.head_weight.dtype
    if dtype not in TOLERANCES or not all(
        p.is_cpu and p.dtype == dtype for p in model.parameters()
    ):
        return "the C step is for a CPU, and for weights that are all fp32, bf16 or fp16"
    if unknown := model.config.kinds - set(KINDS):
        return f"the C step does not know attention {min(unknown)!r}"
    if len(model.config.kinds) > 1 or len(set(model.rotary_dims)) > 1:
        return "the C step does not know this pattern"
    if model.training:
        return "the model is in training mode"
    if batch > MOST_ROWS:
        return f"the C step is for {MOST_ROWS} rows or fewer"
    if sys.platform != "linux":
        return "the C step is built on Linux only"
    if compiler() in ("", "none"):
        return "HEADLAB_CC switches the C step off"
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.modules()):
        return "the model has hooks"
    if not has_stock_weights(model):
        return "the model's weights are not those that the C step reads"
    if isinstance(built := library(compiler()), str):
        return f"the C step could not be built: {built}"
    return None if agrees(model) else "the C step gives other logits than this model's code"


@torch.inference_mode()
def agrees(model: GPT) -> bool:
    """Try a few tokens both ways, since people edit model/ and decode.c does not follow."""
    length = min(4, model.config.context)
    cache = model.new_cache(1, length)
    if not any(isinstance(state, Packed) for state in cache.layers):
        return same_logits(model, cache)
    # Two ways may round an entry differently, by far more than the tolerance. So one trial has
    # no rounding, and in the other the C step reads what PyTorch has packed.
    plain = [unpacked(state, model.head_weight) for state in model.new_cache(1, length).layers]
    return same_logits(model, KVCache(plain, [0], length)) and same_logits(model, cache, True)


def unpacked(state: Tensor | LayerState, like: Tensor) -> Tensor | LayerState:
    if not isinstance(state, Packed):
        return state
    shape = len(state.codecs), *state.tensors[0].shape[:3], state.codecs[0].features
    return state.buffer(like.new_zeros(shape))


def same_logits(model: GPT, cache: KVCache, frozen: bool = False) -> bool:
    ids = torch.arange(1, cache.capacity + 1)[None] % model.config.vocab_size
    expected = model(ids, cache, last_only=True)[:, 0]
    cache.lengths = [cache.capacity - 1]
    try:
        step = Step(model, cache, bits=32)
        step.struct.frozen = frozen
        error = (step(ids[:, -1:]) - expected).abs().max()
    except ValueError:  # the cache or the rotation has another shape
        return False
    return bool(error <= TOLERANCES[model.head_weight.dtype] * (1 + expected.abs().max()))
