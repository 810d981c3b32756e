"""Hand a model's weights and cache to decode.c."""

from itertools import accumulate
from operator import is_not

import torch
from torch import Tensor

from headlab.model import GPT, KVCache, rotation
from headlab.model.attention import row_bytes
from headlab.model.quantise import Packed

from .build import built
from .copies import smallest, weight_bits
from .shapes import LayerShape, layer_shape
from .structs import (
    FORMATS,
    KINDS,
    LINEARS,
    NORMS,
    Inputs,
    Layer,
    Linear,
    Matrix,
    Model,
    Norm,
    Part,
    Size,
)

MOST_PROMPT_TOKENS = 32  # past this, arithmetic is the limit, and a BLAS knows the CPU better
EVEN_LEVELS = torch.arange(-128, 128, dtype=torch.int8, device="cpu")
CODEC = {"centre": torch.float32, "basis": torch.float32, "inverse": torch.float32}
CODEC |= {"nearest": torch.uint8, "tries": torch.int32}


def matrix(rows: Tensor, bits: int = 8, features: int = 0, levels: int | None = None) -> Matrix:
    """The arguments after `rows` are for packed ones."""
    stride, scales = rows.size(-1) * rows.element_size(), -(-features * bits // 8)
    return Matrix(rows.data_ptr(), stride, FORMATS.index(rows.dtype), bits, scales, levels)


class Step:
    """For a model that `why_not` has passed."""

    def __init__(self, model: GPT, cache: KVCache, bits: int | None = None) -> None:
        self.model, self.cache, self.bits = model, cache, bits or weight_bits(model)
        self.states, self.batch = list(cache.layers), len(cache.lengths)
        self.decode, self.tensors = built().decode, model.state_dict()
        self.bind()

    def bind(self) -> None:
        model, config = self.model, self.model.config
        self.kept: list[Tensor] = []  # keeps the memory behind the pointers alive
        self.copied: list[tuple[Tensor, int]] = []  # originals, with their counts of changes
        self.saved_bytes = 0  # that a step need not read, thanks to smaller copies
        self.struct = Model(
            layers=(Layer * config.layers)(*map(self.layer, range(config.layers))),
            norm=self.norm("norm"),
            head=self.linear("embed" if config.tie_embeddings else "head"),
            layer_count=config.layers,
            width=config.width,
            head_dim=config.head_dim,
            rotary_dim=model.rotary_dims[0],
            gpt2=config.block == "gpt2",
            norm_eps=config.norm_eps,
            scale=model.attentions[0].scale,
        )
        if config.kinds == {"latent"}:
            self.struct.latent_eps = model.get_submodule("blocks.0.attn.latent_norm").eps
        layers = self.struct.layers[: config.layers]
        self.fewest_slots = min(layer.slots for layer in layers)
        if any(layer.key_mean for layer in layers):
            slots, n = torch.arange(self.cache.capacity, device="cpu"), config.rotary_dim
            cos, sin = rotation(slots, n, config.rope_base, config.rope_scaling)
            turns = torch.cat([cos[..., : n // 2], sin[..., n // 2 :]], -1)
            self.struct.turns = self.keep(turns, turns)

    def keep(self, original: Tensor, used: Tensor) -> int:
        if used is not original and not original.is_inference():
            self.copied.append((original, original._version))
        self.kept.append(used)
        return used.data_ptr()

    def pointer(self, name: str, dtype: torch.dtype = torch.float32) -> int | None:
        tensor = self.tensors.get(name)
        return None if tensor is None else self.keep(tensor, tensor.to(dtype))

    def norm(self, module: str) -> Norm:
        return Norm(self.pointer(f"{module}.weight"), self.pointer(f"{module}.bias"))

    def linear(self, module: str) -> Linear:
        if (weight := self.tensors.get(f"{module}.weight")) is None:
            return Linear()
        self.keep(weight, used := smallest(weight, self.bits))
        self.saved_bytes += weight.nbytes - used.nbytes
        rows = matrix(used, 8, weight.size(1), EVEN_LEVELS.data_ptr())
        return Linear(rows, self.pointer(f"{module}.bias"), *weight.shape)

    def layer(self, index: int) -> Layer:
        config, block = self.model.config, f"blocks.{index}"
        shape = layer_shape(config, index)
        slots = min(self.cache.capacity, shape.layout.window or self.cache.capacity)
        parts = self.parts(shape, slots)
        turns = self.tensors.get(f"{block}.attn.frequencies", EVEN_LEVELS[:0]).tolist()
        if not all(0 <= turn < config.rotary_dim // 2 for turn in turns):
            raise ValueError("the C step needs frequencies that are among the model's")
        return Layer(
            *(self.norm(f"{block}.{module}") for module in NORMS),
            *(self.linear(f"{block}.{module}") for module in LINEARS),
            keys=parts[0],
            values=parts[-1],
            first_head=(Size * (len(shape.groups) + 1))(0, *accumulate(shape.groups)),
            frequencies=(Size * len(turns))(*turns),
            key_mean=self.pointer(f"{block}.attn.key_mean"),
            kind=KINDS.index(shape.kind),
            kv_heads=len(shape.groups),
            slots=slots,
            key_dim=shape.features,
            # In its codec's basis, MLA's latent is mixed with its rotary key.
            value_dim=shape.features if parts[0].basis else shape.latent_dim or shape.features,
            rope_dim=shape.rope_dim,
            group=sum(shape.groups) // (shape.expansions or 1),
            borrows=shape.owner != index,
        )

    def parts(self, shape: LayerShape, slots: int) -> list[Part]:
        """C checks no bounds, so a cache that was made for another model must end here."""
        state = self.cache.layers[shape.owner] if shape.owner < len(self.states) else None
        stored, rows = state.tensors if state else (), (self.batch, len(shape.groups), slots)
        expected: list[tuple[int, ...]]
        if isinstance(state, Packed):
            expected = [(*rows, row_bytes(shape.features, bits)) for bits in shape.bits]
            known = [c.bits for c in state.codecs] == list(shape.bits)
            known &= all(tensor.dtype == torch.uint8 for tensor in stored)
        else:
            expected = [(shape.parts, *rows, shape.features)]
            known = all(tensor.dtype in FORMATS[:-1] for tensor in stored)
        whole = all(tensor.is_cpu and tensor.is_contiguous() for tensor in stored)
        if not (known and whole and [tensor.shape for tensor in stored] == expected):
            raise ValueError("the C step needs a whole cache from this model's new_cache")
        self.kept += stored
        if not isinstance(state, Packed):
            return [Part(matrix(part)) for part in stored[0]]
        return [self.packed(shape, part, tensor) for part, tensor in enumerate(stored)]

    def packed(self, shape: LayerShape, part: int, rows: Tensor) -> Part:
        codec, bits = f"blocks.{shape.owner}.attn.quantiser.{part}", shape.bits[part]
        levels = self.tensors[f"{codec}.levels"]
        if bits > 4 and not torch.equal(levels, EVEN_LEVELS[:: 256 >> bits]):
            raise ValueError("the C step needs evenly spaced levels past 4 bits")
        table = self.keep(levels, levels.to(torch.int8).repeat(256 >> bits))
        buffers = (self.pointer(f"{codec}.{name}", dtype) for name, dtype in CODEC.items())
        tries = len(self.tensors[f"{codec}.tries"])
        return Part(matrix(rows, bits, shape.features, table), *buffers, tries)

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
        if not 0 < ids.numel() <= MOST_PROMPT_TOKENS or length > self.fewest_slots:
            return None
        self.check()
        self.cache.lengths[first : first + count] = [length] * count
        return self.run(ids, torch.arange(length, device=ids.device)[None], first)

    def check(self) -> None:
        if any(map(is_not, self.cache.layers, self.states)):
            raise ValueError("the cache's tensors were replaced: make a new step")
        if any(tensor._version != version for tensor, version in self.copied):
            self.bind()

    def run(self, ids: Tensor, positions: Tensor, first: int) -> Tensor:
        positions = positions.expand_as(ids).contiguous()
        x, turns = self.model.inputs(ids, positions)
        turn = turns[self.model.rotary_dims[0]]
        if (turn[0].numel() if turn else 0) != ids.numel() * self.struct.rotary_dim:
            raise ValueError("the C step turns as many features as the config says")
        x = x.float()
        logits = x.new_empty(len(ids), self.struct.head.outputs)
        tensors = x, logits, positions, *(turn or ())
        inputs = Inputs(
            *(t.data_ptr() for t in tensors), rows=ids.numel(), tokens=ids.size(1), first=first
        )
        if self.decode(self.struct, inputs, torch.get_num_threads()):
            raise MemoryError("no memory is left for a decoding step")
        return logits
