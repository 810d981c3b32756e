"""Whether the C step may stand in for PyTorch's."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from headlab.model import GPT, KVCache

from . import source
from .build import compiler, library
from .step import FORMATS, KNOWN, Step, outline, stock_model

MOST_ROWS = 16  # past this, arithmetic is the limit, and PyTorch's matrix products are as fast


def make_step(model: GPT, cache: KVCache) -> Callable[[Tensor], Tensor] | None:
    """For `Generation`: a step from ids (B, 1) to logits (B, V), or None."""
    return None if why_not(model, len(cache.lengths)) else Step(model, cache)


def why_not(model: GPT, batch: int) -> str | None:
    """Why PyTorch has to decode this model, or None if the C step can."""
    if model.head_weight.dtype not in FORMATS or not model.head_weight.is_cpu:
        return "the C step is for a CPU, and for weights in fp32, bf16 or fp16"
    for spec in model.config.pattern[: model.config.layers]:
        if spec.kind not in KNOWN:
            return f"the C step does not know attention {spec.kind!r}"
        if unknown := spec.options.keys() - KNOWN[spec.kind].split():
            return f"the C step does not know attn.{min(unknown)}"
    if model.training:
        return "the model is in training mode"
    if batch > MOST_ROWS:
        return f"the C step is for {MOST_ROWS} rows or fewer"
    if sys.platform == "win32":
        return "the C step is not built on Windows"
    if compiler() in ("", "none"):
        return "HEADLAB_CC switches the C step off"
    if changed := source.difference() or alteration(model):
        return changed
    built = library(compiler())
    return f"the C step could not be built: {built}" if isinstance(built, str) else None


def alteration(model: GPT) -> str | None:
    """How the model differs from what its config builds, apart from the values of its weights."""
    hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
    hooks += [m._forward_hooks or m._forward_pre_hooks for m in model.modules()]
    if any(hooks):
        return "the model has hooks"
    stock = dict(stock_model(model.config, model.head_weight.dtype).named_modules())
    for name, module in model.named_modules():
        ours = type(module).__module__.startswith((source.PACKAGE, "torch.nn."))
        if not ours or name not in stock or describe(module) != describe(stock[name]):
            return f"{name or 'the model'} is not as its config builds it"
        levels: Any = getattr(module, "levels", ())  # C computes those of more than 4 bits
        if len(levels) > 16 and levels.tolist() != list(range(-128, 128, 256 // len(levels))):
            return f"{name} has uneven levels"
    if not all(t.is_cpu and t.is_contiguous() for t in model.state_dict().values()):
        return "some weights are not contiguous, or not on the CPU"
    return None


def describe(module: torch.nn.Module) -> object:
    """Its class, its settings and any methods set on it, its parts, and its tensors' shapes."""
    settings = {name: repr(value) for name, value in vars(module).items() if name[0] != "_"}
    tensors = outline([*module.parameters(recurse=False), *module.buffers(recurse=False)])
    return type(module), settings, list(module._modules), tensors
