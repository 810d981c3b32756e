"""A cache of fewer bits. Further shapes: n features in a cached vector, R bytes in its row.

`ModelConfig.cache_bits` gives a layer an `attention.quantiser`: one `Codec` for each part of its
`cache_shape()`, so K and V, or one latent. `mix` is then always handed a state, even with no
cache, and must attend over what `state.extend` returns. The model's weights do not change.
recent.py can keep a few tokens exact beside it.
headlab/tools/compress/bits.py gives a model a format (`with_cache_bits`) and fits it (`calibrate`).

A vector x of KV head g is stored as y = (x - centre[g]) @ basis[g], and read back as
y @ inverse[g] + centre[g]. So attention can run on the stored y: a query becomes inverse[g] @ q,
the keys' centre cancels in the softmax, and the weighted sum of values is read back once.

`Packed.tensors` holds a uint8 tensor (B, G, slots, R) for each part. At b bits, a row is:

    ceil(n·b / 8) bytes   codes: number i is bits i·b to i·b + b - 1 of a little-endian stream
    2 · ceil(n / 32)      scales: a little-endian bfloat16 for each block of 32 features

and y[i] = levels[code i] × scale[i // 32], where `levels` are 2**b int8 values.

To encode a block in fp32, take its `peak`, the first entry of the largest magnitude, sign and all.
For each t in `tries`, code i is nearest[clamp(floor(y[i] / peak × 2t), -256, 255) + 256]. With c
the codes' levels, keep the first try with the largest (y·c)² / (c·c). The scale is (y·y) / (y·c),
rounded to nearest. In a block of zeros the peak counts as 1, and the scale is 0.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import BLOCK, Attention, row_bytes
from .cache import KVBuffer, LayerState, Span
from .errors import ModelError

# Fitted by Lloyd's method to blocks of Gaussian entries. The peak takes the longer, negative side.
LEVELS: dict[int, Sequence[int]] = {
    1: (-127, 127),
    2: (-127, -43, 19, 89),
    3: (-127, -77, -45, -18, 7, 33, 62, 101),
    4: (-127, -100, -78, -60, -46, -33, -20, -8, 3, 15, 27, 40, 53, 68, 85, 107),
    **{bits: range(-128, 128, 256 >> bits) for bits in (5, 6, 8)},
}
TRIES = {  # where a block's peak may land among the levels
    1: (-127,),
    2: (-127, -155, -185, -220),
    3: (-114, -129, -145, -163),
    4: (-111, -122, -132, -143),
    5: (-114, -121, -128, -134),
    6: (-120, -124, -128, -131),
    8: (-127,),  # fp32 could not tell which of several is best
}


def mixing(n: int) -> Tensor:
    """An orthogonal (n, n) matrix that spreads each feature over all, for any n (Hartley's)."""
    index = torch.arange(n, device="cpu")
    angles = (index[:, None] * index % n).double() * (2 * math.pi / n)
    signs = torch.randint(2, (n, 1), generator=torch.Generator().manual_seed(0), device="cpu")
    return ((angles.cos() + angles.sin()) * (2 * signs - 1) / math.sqrt(n)).float()


def regroup(x: Tensor, old: int, new: int, count: int) -> Tensor:
    """Read numbers of `old` bits (…, m) as one stream, and cut `count` of `new` bits from it."""
    word = math.lcm(old, new)
    words, *others = blocks(x.int() if word < 32 else x.long(), word // old).unbind(-1)
    for index, other in enumerate(others, 1):
        words = words | (other << index * old)
    cut = [(words >> shift) & (2**new - 1) for shift in range(0, word, new)]
    return torch.stack(cut, -1).flatten(-2)[..., :count]


def blocks(x: Tensor, size: int = BLOCK) -> Tensor:
    """(…, n) to (…, blocks, size), filled up with zeros."""
    spare = -x.size(-1) % size
    return torch.unflatten(F.pad(x, (0, spare)) if spare else x, -1, (-1, size))


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, in a fraction of its time on a CPU."""
    return table.index_select(0, index.flatten()).view(index.shape)


class Codec(nn.Module):
    """The format of one part of a layer's cache. It starts uncalibrated: a rotation alone."""

    centre: Tensor  # (G, 1, n)
    basis: Tensor  # (G, n, n)
    inverse: Tensor
    levels: Tensor  # int8
    nearest: Tensor  # uint8: the code for each half step from -128 to 128
    tries: Tensor  # int32, since DDP cannot send int16

    def __init__(self, heads: int, features: int, bits: int) -> None:
        super().__init__()
        self.features, self.bits = features, bits
        levels = torch.tensor(LEVELS[bits], device="cpu")
        steps = torch.arange(-256, 256, device="cpu")
        turn = mixing(features)
        buffers = {
            "centre": turn.new_zeros(heads, 1, features),
            "basis": turn.repeat(heads, 1, 1),
            "inverse": turn.T.repeat(heads, 1, 1),
            "levels": levels.to(torch.int8),
            "nearest": torch.bucketize(steps, levels[:-1] + levels[1:], right=True).byte(),
            "tries": torch.tensor(TRIES[bits], dtype=torch.int32, device="cpu"),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.to(torch.get_default_device()))

    def turn(self, x: Tensor) -> Tensor:
        """y (B, G, T, n) before it is rounded, in fp32."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return ((x - self.centre) @ self.basis.type_as(x)).float()

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Codes (B, G, T, n) and bfloat16 scales (B, G, T, blocks) for x (B, G, T, n)."""
        y = blocks(self.turn(x.detach()))
        peak = y.gather(-1, y.abs().argmax(-1, keepdim=True))
        unit = (y / peak.where(peak != 0, 1.0)).nan_to_num()[..., None, :]
        steps = (unit * (2 * self.tries[:, None])).floor().clamp(-256, 255).int() + 256
        codes = look_up(self.nearest.int(), steps)  # (B, G, T, blocks, tries, 32)
        c = look_up(self.levels.float(), codes)
        if spare := -self.features % BLOCK:
            c[..., -1, :, -spare:].zero_()
        dot = (unit * c).sum(-1, keepdim=True)
        best = (dot.square() / c.square().sum(-1, keepdim=True)).argmax(-2, keepdim=True)
        # Least squares would shrink every vector a little, and that error does not average out.
        scales = unit.square().sum(-1, keepdim=True) / dot.gather(-2, best)
        scales = (scales.flatten(-3).nan_to_num() * peak[..., 0]).bfloat16()
        codes = codes.gather(-2, best.expand_as(unit))
        return codes.flatten(-3)[..., : self.features], scales

    def decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The stored y (B, G, S, n), in the model's precision."""
        y = blocks(look_up(self.levels.float(), codes)) * scales[..., None]
        return y.flatten(-2)[..., : self.features].type_as(self.inverse)

    def restore(self, y: Tensor) -> Tensor:
        return y.type_as(self.inverse) @ self.inverse + self.centre

    def pack(self, x: Tensor) -> Tensor:
        """Rows (B, G, T, R) for x (B, G, T, n)."""
        codes, scales = self.encode(x)
        packed = regroup(codes, self.bits, 8, -(-self.features * self.bits // 8))
        halves = scales.view(torch.int16).int() & 0xFFFF
        return torch.cat([packed.byte(), regroup(halves, 16, 8, 2 * halves.size(-1)).byte()], -1)

    def unpack(self, rows: Tensor) -> Tensor:
        """The stored y (B, G, S, n) of rows (B, G, S, R)."""
        count = -(-self.features // BLOCK)
        codes = regroup(rows[..., : -2 * count], 8, self.bits, self.features)
        scales = (regroup(rows[..., -2 * count :], 8, 16, count) << 16).view(torch.float32)
        return self.decode(codes, scales)

    def forward(self, x: Tensor) -> Tensor:
        """x as a cache would return it. Gradients pass straight through."""
        rounded = self.restore(self.decode(*self.encode(x))).type_as(x)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


class Quantiser(nn.Module):
    """A layer's codecs. In a pass without a cache it is the layer's state, and only rounds."""

    def __init__(self, heads: int, features: int, bits: Sequence[int], recent: int) -> None:
        super().__init__()
        self.recent = recent
        self.codecs = tuple(Codec(heads, features, each) for each in bits)
        for part, codec in enumerate(self.codecs):
            self.add_module(str(part), codec)

    def extend(self, span: Span, *parts: Tensor) -> tuple[Tensor, ...]:
        return tuple(codec(x) for codec, x in zip(self.codecs, parts, strict=True))

    def new_state(self, buffer: type[KVBuffer], batch: int, slots: int) -> "Packed":
        return Packed(self, buffer, batch, slots)


class Packed(LayerState):
    """Rows of bytes, in the slots that `buffer`, a `KVBuffer` or a `Ring`, would give vectors."""

    def __init__(
        self, quantiser: Quantiser, buffer: type[KVBuffer], batch: int, slots: int
    ) -> None:
        self.codecs, self.buffer = quantiser.codecs, buffer
        shapes = ((batch, len(c.basis), slots, row_bytes(c.features, c.bits)) for c in self.codecs)
        super().__init__(*map(self.codecs[0].nearest.new_zeros, shapes))

    def store(self, span: Span, *parts: Tensor) -> list[Tensor]:
        """Pack the new entries, each (B, G, T, n). Return the stored y of all so far."""
        return [
            codec.unpack(*self.buffer(rows[None]).extend(span, codec.pack(x)))
            for codec, rows, x in zip(self.codecs, self.tensors, parts, strict=False)
        ]

    def extend(self, span: Span, *parts: Tensor) -> tuple[Tensor, ...]:
        seen = zip(self.codecs, self.store(span, *parts), parts, strict=True)
        return tuple(codec.restore(y).type_as(x) for codec, y, x in seen)


def add_quantiser(attention: Attention) -> None:
    """For a layer with `cache_bits`. One that keeps nothing for each token gets none."""
    bits, cost = attention.cache_bits, attention.cost()
    if not (bits and cost.per_token):
        return
    if cost.bits:
        parts, heads, features = attention.cache_shape()
        each = bits if isinstance(bits, tuple) else (bits,) * parts
        if len(each) != parts:
            raise ModelError("K and V are not cached apart here: give --cache-bits one number")
        from .recent import RecentQuantiser

        quantiser = RecentQuantiser if attention.recent else Quantiser
        attention.quantiser = quantiser(heads, features, each, attention.recent)
    if not isinstance(attention.new_state(1, 1), Packed):
        raise ModelError(
            f"attn={attention.kind} has its own new_state or cost, so it cannot be quantised. "
            "Leave out --cache-bits, or have the kind define cache_shape and use state.extend"
        )
