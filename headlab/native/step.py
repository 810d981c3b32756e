"""Hand a model's layers and cache to decode.c."""

import ctypes
import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from headlab.model import GPT, KVCache, ModelConfig, rotation, skeleton
from headlab.model.attention import BLOCK

from .build import compiler, library
from .copies import smallest, weight_bits
from .structs import Arguments, Layer, Linear, Matrix, Norm, Part

SOFTMAX_OPTIONS = "window share qk_norm gate conv sink nope"
KNOWN = {  # the kinds, in the order of their enum, and their options
    "grouped": SOFTMAX_OPTIONS,
    "latent": f"{SOFTMAX_OPTIONS} latent_dim rope_dim",
    "lowrank": "rank rotary centred",
    "delta": "value_heads key_heads key_dim value_dim conv_width negative",
}
FORMATS = torch.float32, torch.bfloat16, torch.float16  # in the order of their enum
PACKED = {1: 7, 2: 3, 3: 3, 4: 4, 5: 4, 6: 4, 8: 5}  # the rest of that enum, by bits
BLOCKS_OF_4 = 6
BUFFERS = "normed projected queries phases mixed spare partial peaks sums scalars"
MOST_PROMPT_TOKENS = 32  # past this, arithmetic is the limit, and a BLAS knows the CPU better
CHUNK = 192  # cached tokens in one task
UNPACKED = 1 << 15  # floats of a packed chunk: they must stay in a core's cache, and on its stack


@lru_cache(16)
def stock_model(config: ModelConfig, dtype: torch.dtype) -> GPT:
    """C checks no bounds, so a model and its cache must have the shapes that this one has."""
    return skeleton(config).to(dtype).eval()


def outline(tensors: Iterable[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


class Step:
    """For a model that `why_not` has passed."""

    def __init__(self, model: GPT, cache: KVCache) -> None:
        self.model, self.cache, self.bits = model, cache, weight_bits(model)
        self.states, self.batch = list(cache.layers), len(cache.lengths)
        stock = stock_model(model.config, model.head_weight.dtype)
        expected = stock.new_cache(self.batch, cache.capacity).layers
        same = [outline(s.held) for s in self.states] == [outline(s.held) for s in expected]
        whole = all(tensor.is_cpu and tensor.is_contiguous() for tensor in cache.tensors)
        if not (same and whole and cache.capacity <= model.config.context):
            raise ValueError("the C step needs a whole cache from this model's new_cache")
        self.library: Any = library(compiler())
        self.bind()

    def bind(self) -> None:
        """Describe the model to C. It is done again whenever a weight changes."""
        model = self.model
        self.versions = [
            (t, t._version) for t in model.state_dict().values() if not t.is_inference()
        ]
        self.kept: list[Tensor] = []  # keeps the memory behind the pointers alive
        self.saved_bytes = 0  # that a step need not read, thanks to smaller copies
        self.turns = {dim: self.address(self.angles(dim)) for dim in set(model.rotary_dims)}
        self.layers = (Layer * len(model.blocks))(*map(self.layer, model.blocks))
        ends = self.norm(model.norm), self.linear(model.head or model.embed)
        self.arguments = Arguments(ctypes.addressof(self.layers), len(self.layers), *ends)

    def layer(self, block: Any) -> Any:
        attention = block.attn
        made = Layer(kind=list(KNOWN).index(attention.kind), turns=self.turns[attention.rotary_dim])
        readers: Any = {Norm: self.norm, Linear: self.linear, ctypes.c_void_p: self.address}
        for name, kind in takewhile(lambda field: field[0] != "kind", Layer._fields_):
            for owner in block, attention, block.mlp:
                if (found := getattr(owner, name, None)) is not None:
                    setattr(made, name, readers[kind](found) if kind in readers else found)
        if conv := getattr(attention, "conv", None):
            made.filter, made.taps = self.address(conv.weight[:, 0].T), conv.weight.size(2)
            made.tail = self.matrix(self.states[attention.layer].held[-1])
        if attention.kind == "delta":
            made.memory = self.address(self.states[attention.layer].tensors[0])
            made.negative = attention.options.negative
        elif attention.heads:
            self.add_cache(made, attention)
        return made

    def add_cache(self, made: Any, attention: Any) -> None:
        state, n = self.states[attention.owner], attention.cache_shape()[2]
        if codecs := getattr(state, "codecs", ()):
            parts = list(map(self.packed, state.tensors, codecs))
            for part, exact in zip(parts, state.tensors[len(parts) :], strict=False):
                part.exact = self.matrix(exact)
        else:
            parts = [Part(self.matrix(rows)) for rows in state.tensors[0]]
        made.keys, made.values = parts[0], parts[-1]
        made.groups, made.slots, made.features = len(attention.groups), state.tensors[0].size(-2), n
        made.first_head = self.address([0, *accumulate(attention.groups)], torch.int64)
        # In its codec's basis, MLA's latent is mixed with its rotary key.
        made.value_features = n if codecs else n - made.rope_dim
        made.chunk = min(CHUNK, 1 + made.recent + UNPACKED // n) if codecs else CHUNK
        made.expansions = made.heads
        if attention.kind == "lowrank":  # whose KV heads are in its expansion, and not in its cache
            made.expansions, made.groups = made.groups, 1
            made.first_head = self.address([0, made.heads], torch.int64)
        if made.rotary:
            pairs = made.rotary_dim // 2  # PyTorch takes an index below 0, too
            made.frequencies = self.address(attention.frequencies % pairs, torch.int64)

    def packed(self, rows: Tensor, codec: Any) -> Any:
        n, bits = codec.features, codec.bits
        part = Part(self.matrix(rows, bits, n))
        part.rows.levels = self.address(codec.levels.repeat(256 >> bits), torch.int8)
        part.nearest = self.address(codec.nearest, torch.uint8)
        part.tries, part.try_count = self.address(codec.tries, torch.int32), len(codec.tries)
        same = torch.eye(n, device="cpu")  # as when `convert` has folded them into the weights
        if codec.centre.any() or (codec.basis != same).any() or (codec.inverse != same).any():
            part.basis = self.weights(codec.basis.flatten(0, 1), max(16, self.bits))
            part.inverse = self.weights(codec.inverse.flatten(0, 1), max(16, self.bits))
            part.centre = self.address(codec.centre)
        return part

    def angles(self, dim: int) -> Tensor:
        positions, config = torch.arange(self.cache.capacity, device="cpu"), self.model.config
        cos, sin = rotation(positions, dim, config.rope_base, config.rope_scaling)
        return torch.cat([cos[..., : dim // 2], sin[..., dim // 2 :]], -1)

    def norm(self, module: Any) -> Any:
        bias = self.address(getattr(module, "bias", None))
        return Norm(self.address(module.weight), bias, len(module.weight), module.eps)

    def linear(self, module: Any) -> Any:
        bias = self.address(getattr(module, "bias", None))
        return Linear(self.weights(module.weight, self.bits), bias, *module.weight.shape)

    def weights(self, weight: Tensor, bits: int) -> Any:
        used = smallest(weight.detach(), bits)
        self.saved_bytes += weight.nbytes - used.nbytes
        return self.matrix(used, 8, weight.size(1))

    def matrix(self, rows: Tensor, bits: int = 0, features: int = 0) -> Any:
        """`bits` and `features` count only if the rows are packed."""
        format = FORMATS.index(rows.dtype) if rows.is_floating_point() else PACKED[bits]
        if bits == 4 and features % BLOCK == 0:
            format = BLOCKS_OF_4
        stride, scales = rows.size(-1) * rows.itemsize, math.ceil(features * bits / 8)
        return Matrix(self.address(rows, rows.dtype), stride, format, bits, scales)

    def address(self, values: Any, dtype: torch.dtype = torch.float32) -> int | None:
        if values is None:
            return None
        self.kept.append(torch.as_tensor(values, dtype=dtype, device="cpu").detach().contiguous())
        return self.kept[-1].data_ptr()

    def __call__(self, ids: Tensor) -> Tensor:
        if ids.shape != (self.batch, 1) or len(self.cache.lengths) != self.batch:
            raise ValueError(f"the C step takes ids of shape {self.batch, 1}, not {(*ids.shape,)}")
        self.check()
        return self.run(ids, self.cache.advance(1, ids.device).positions, 0)

    def prefill(self, ids: Tensor, first: int) -> Tensor | None:
        """The last logits of short prompts (B, T), which restart the cache's rows from `first`."""
        count, length = ids.shape
        if not 0 <= first <= self.batch - count:
            raise ValueError(f"the cache has no {count} rows from row {first}")
        # In a shorter ring, later tokens would overwrite what earlier ones read.
        fewest_slots = min(each.recent or each.slots or self.cache.capacity for each in self.layers)
        if not 0 < ids.numel() <= MOST_PROMPT_TOKENS or length > fewest_slots:
            return None
        self.check()
        part = self.cache.restart(first, first + count)
        positions = part.advance(length, ids.device).positions
        self.cache.rejoin(first, part)
        return self.run(ids, positions, first)

    def check(self) -> None:
        if self.cache.layers != self.states:
            raise ValueError("the cache's tensors were replaced: make a new step")
        if any(tensor._version != version for tensor, version in self.versions):
            self.bind()

    @torch.no_grad()
    def run(self, ids: Tensor, positions: Tensor, first: int) -> Tensor:
        model, given, positions = self.model, self.arguments, positions.expand_as(ids).contiguous()
        x = model.embed(ids).float()
        if model.embed_positions:
            x += model.embed_positions(positions)
        logits: Tensor = x.new_empty(len(ids), given.head.outputs)
        if given.rows != ids.numel():
            self.make_room(ids.numel())
        given.x, given.logits, given.positions = (t.data_ptr() for t in (x, logits, positions))
        given.rows, given.tokens, given.first = ids.numel(), ids.size(1), first
        given.last = max(self.cache.lengths[first : first + len(ids)]) - 1
        self.library.decode(ctypes.byref(given), torch.get_num_threads())
        return logits

    def make_room(self, rows: int) -> None:
        """Each buffer could hold the widest row that any stage writes. Few pages get touched."""
        widths = []
        for layer in self.layers:
            chunks = 2 + layer.slots // max(1, layer.chunk)
            widths += [layer.qkv.outputs, layer.out.outputs, layer.up.outputs]
            widths += [layer.heads * (layer.features * chunks + layer.key_dim)]
        self.room = [
            torch.empty(rows * max(widths), dtype=torch.float32, device="cpu")
            for _ in BUFFERS.split()
        ]
        for name, buffer in zip(BUFFERS.split(), self.room, strict=True):
            setattr(self.arguments, name, buffer.data_ptr())
