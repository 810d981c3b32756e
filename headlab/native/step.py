"""Hand a model's weights and cache to decode.c, which reads them where they lie."""

import ctypes
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from headlab.model import GPT, KVCache

from .build import compiler, library

Pointer, Size, Float = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
MOST_ROWS = 16  # past this, arithmetic is the limit, and PyTorch's matrix products are as fast

# The fields of decode.c's Layer, and the module of a block that each stands for.
MODULES = {
    "attn_norm": "attn_norm",
    "qkv": "attn.qkv",
    "latent_norm": "attn.latent_norm",
    "expand": "attn.expand",
    "out": "attn.out",
    "mlp_norm": "mlp_norm",
    "up": "mlp.up",
    "down": "mlp.down",
}


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Weights(ctypes.Structure):
    _fields_ = fields(Pointer, "weight bias")


class Layer(ctypes.Structure):
    _fields_ = (
        *fields(Weights, " ".join(MODULES)),
        ("cache", Pointer),
        ("first_head", ctypes.POINTER(Size)),
        ("kv_heads", Size),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        *fields(Weights, "norm head"),
        *fields(Size, "layer_count batch capacity width mlp_width vocab_size most_heads head_dim"),
        *fields(Size, "latent_dim rope_dim gpt2"),
        *fields(Float, "norm_eps latent_eps scale"),
    )


def why_not(model: GPT, batch: int) -> str | None:
    """Why PyTorch has to decode this model, or None if the C step can."""
    if not all(p.is_cpu and p.dtype == torch.float32 for p in model.parameters()):
        return "the C step is for fp32 on a CPU"
    if not all(p.is_contiguous() for p in model.parameters()):
        return "the C step needs contiguous weights"
    if model.config.attention not in ("grouped", "latent"):
        return f"the C step does not know attention {model.config.attention!r}"
    if model.training:
        return "the model is in training mode"
    if batch > MOST_ROWS:
        return f"the C step is for {MOST_ROWS} rows or fewer"
    if sys.platform != "linux":
        return "the C step is built on Linux only"
    if compiler() in ("", "none"):
        return "HEADLAB_CC switches the C step off"
    built = library(compiler())
    return f"the C step could not be built: {built}" if isinstance(built, str) else None


def make_step(model: GPT, cache: KVCache) -> Callable[[Tensor], Tensor] | None:
    """For `Generation`: a step from ids (B, 1) to logits (B, V), or None. It runs no hooks."""
    return None if why_not(model, len(cache.lengths)) else Step(model, cache)


class Step:
    def __init__(self, model: GPT, cache: KVCache) -> None:
        self.model, self.cache, config = model, cache, model.config
        built = library(compiler())
        assert not isinstance(built, str)
        self.decode = built.decode
        self.decode.argtypes = [ctypes.POINTER(Model), *[Pointer] * 5, ctypes.c_int]
        self.tensors = model.state_dict()  # keeps the memory behind the pointers alive
        self.struct = Model(
            layers=(Layer * config.layers)(*map(self.layer, range(config.layers))),
            norm=self.weights("norm"),
            head=Weights(model.head_weight.data_ptr()),
            layer_count=config.layers,
            batch=len(cache.lengths),
            capacity=cache.capacity,
            width=config.width,
            mlp_width=config.mlp_width,
            vocab_size=config.vocab_size,
            most_heads=max(attention.heads for attention in model.attentions),
            head_dim=config.head_dim,
            gpt2=config.block == "gpt2",
            norm_eps=config.norm_eps,
            scale=model.attentions[0].scale,
        )
        if config.attention == "latent":
            self.struct.latent_dim, self.struct.rope_dim = config.latent_dim, config.rope_dim
            self.struct.latent_eps = model.get_submodule("blocks.0.attn.latent_norm").eps

    def weights(self, module: str) -> Weights:
        found = (self.tensors.get(f"{module}.{name}") for name in ("weight", "bias"))
        return Weights(*(None if tensor is None else tensor.data_ptr() for tensor in found))

    def layer(self, index: int) -> Layer:
        attention, stored = self.model.attentions[index], self.cache.layers[index]
        # C checks no bounds, so a cache that was made for another model must end here.
        parts, heads, features = attention.cache_shape()
        shape = parts, len(self.cache.lengths), heads, self.cache.capacity, features
        plain = stored.is_cpu and stored.dtype == torch.float32 and stored.is_contiguous()
        if not plain or stored.shape != shape:
            raise ValueError("the C step needs a whole cache from this model's new_cache")
        return Layer(
            *(self.weights(f"blocks.{index}.{module}") for module in MODULES.values()),
            cache=stored.data_ptr(),
            first_head=(Size * (heads + 1))(0, *accumulate(attention.groups)),
            kv_heads=heads,
        )

    def __call__(self, ids: Tensor) -> Tensor:
        batch = self.struct.batch
        if ids.shape != (batch, 1):
            raise ValueError(f"the C step takes ids of shape {batch, 1}, not {tuple(ids.shape)}")
        positions = self.cache.advance(1).positions.expand(batch, 1).contiguous()
        x, rotation = self.model.inputs(ids, positions)
        cos, sin = (part.data_ptr() for part in rotation) if rotation else (None, None)
        logits = x.new_empty(batch, self.struct.vocab_size)
        arguments = x.data_ptr(), positions.data_ptr(), cos, sin, logits.data_ptr()
        if self.decode(self.struct, *arguments, torch.get_num_threads()):
            raise MemoryError("no memory is left for a decoding step")
        return logits
