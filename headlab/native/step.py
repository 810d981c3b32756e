"""Hand a model's weights and cache to decode.c, which reads them where they lie."""

import ctypes
from itertools import accumulate
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from headlab.model import GPT, GroupedAttention, KVCache

from .build import compiler, library

Pointer, Size, Float = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float

# The fields of decode.c's Layer, and the module of a block that each stands for.
MODULES = {
    "attn_norm": "attn_norm",
    "qkv": "attn.qkv",
    "q_norm": "attn.q_norm",
    "k_norm": "attn.k_norm",
    "latent_norm": "attn.latent_norm",
    "expand": "attn.expand",
    "gate": "attn.gate",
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
        *fields(Size, "kv_heads slots borrows"),
    )


class Model(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(Layer)),
        *fields(Weights, "norm head"),
        *fields(Size, "layer_count batch width mlp_width vocab_size most_heads head_dim"),
        *fields(Size, "rotary_dim latent_dim rope_dim gpt2"),
        *fields(Float, "norm_eps latent_eps scale"),
    )


class Step:
    """For a model that `why_not` has passed."""

    def __init__(self, model: GPT, cache: KVCache) -> None:
        self.model, self.cache, config = model, cache, model.config
        built = library(compiler())
        assert not isinstance(built, str)
        self.decode = built.decode
        self.decode.argtypes = [ctypes.POINTER(Model), *[Pointer] * 5, ctypes.c_int]
        # These keep the memory behind the pointers alive.
        self.tensors, self.stored = model.state_dict(), cache.tensors
        self.states = list(cache.layers)
        self.struct = Model(
            layers=(Layer * config.layers)(*map(self.layer, range(config.layers))),
            norm=self.weights("norm"),
            head=Weights(model.head_weight.data_ptr()),
            layer_count=config.layers,
            batch=len(cache.lengths),
            width=config.width,
            mlp_width=config.mlp_width,
            vocab_size=config.vocab_size,
            most_heads=max(sum(config.group_sizes(layer)) for layer in range(config.layers)),
            head_dim=config.head_dim,
            rotary_dim=config.rotary_dim,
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
        config, groups = self.model.config, self.model.config.group_sizes(index)
        layout = GroupedAttention.Options.of(config, index)
        stored = self.stored[owner := layout.owner(config, index)]
        slots = min(self.cache.capacity, layout.window or self.cache.capacity)
        # C checks no bounds, so a cache that was made for another model must end here.
        parts, features = 2, config.head_dim
        if config.attention == "latent":
            parts, features = 1, (config.latent_dim or 0) + (config.rope_dim or 0)
        shape = parts, len(self.cache.lengths), len(groups), slots, features
        plain = stored.is_cpu and stored.dtype == torch.float32 and stored.is_contiguous()
        if not plain or stored.shape != shape:
            raise ValueError("the C step needs a whole cache from this model's new_cache")
        return Layer(
            *(self.weights(f"blocks.{index}.{module}") for module in MODULES.values()),
            cache=stored.data_ptr(),
            first_head=(Size * (len(groups) + 1))(0, *accumulate(groups)),
            kv_heads=len(groups),
            slots=slots,
            borrows=owner != index,
        )

    def __call__(self, ids: Tensor) -> Tensor:
        batch = self.struct.batch
        if ids.shape != (batch, 1):
            raise ValueError(f"the C step takes ids of shape {batch, 1}, not {tuple(ids.shape)}")
        if any(map(is_not, self.cache.layers, self.states)):
            raise ValueError("the cache's tensors were replaced: make a new step")
        positions = self.cache.advance(1, ids.device).positions.expand(batch, 1).contiguous()
        x, rotation = self.model.inputs(ids, positions)
        if (rotation[0].numel() if rotation else 0) != batch * self.struct.rotary_dim:
            raise ValueError("the C step turns as many features as the config says")
        cos, sin = (part.data_ptr() for part in rotation) if rotation else (None, None)
        logits = x.new_empty(batch, self.struct.vocab_size)
        arguments = x.data_ptr(), positions.data_ptr(), cos, sin, logits.data_ptr()
        if self.decode(self.struct, *arguments, torch.get_num_threads()):
            raise MemoryError("no memory is left for a decoding step")
        return logits
