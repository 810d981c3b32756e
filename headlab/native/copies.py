"""Smaller copies of matrices, since a decoding step's time goes into reading them."""

import os
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from headlab.devices import memory_bytes
from headlab.errors import UserError
from headlab.model import GPT
from headlab.model.attention import BLOCK

# By the memory of the original, so models on the same weights share a copy, and it goes with them.
# Each is held with the original's fingerprint, and is None where no copy would do.
COPIES: WeakKeyDictionary[UntypedStorage, dict[object, tuple[Tensor, Tensor | None]]]
COPIES = WeakKeyDictionary()


def weight_bits(model: GPT) -> int:
    """32 makes no copies, 16 those that lose nothing, and 8 rounds."""
    chosen = os.environ.get("HEADLAB_WEIGHT_BITS", "").strip()
    if chosen not in ("", "8", "16", "32"):
        raise UserError(f"HEADLAB_WEIGHT_BITS is {chosen!r}. Set it to 8, 16 or 32, or unset it")
    needed = 2 * sum(parameter.nbytes for parameter in model.parameters())
    roomy = needed <= (memory_bytes(torch.device("cpu")) or needed)
    return int(chosen or (16 if roomy else 32))


def smallest(weight: Tensor, bits: int) -> Tensor:
    """The matrix itself or a copy, which is made again only if the matrix has changed."""
    if bits >= 8 * weight.element_size() or not weight.numel():
        return weight
    # PyTorch does not count the changes made through `.data`. A product shows them, at the speed
    # of memory: all but those that are lost in its rounding.
    columns = weight.size(1)
    fingerprint = weight @ (2 + torch.arange(columns, device="cpu").sin()).type_as(weight)
    held = COPIES.setdefault(weight.untyped_storage(), {})
    key = weight.storage_offset(), weight.shape, bits
    if key not in held or not torch.equal(held[key][0], fingerprint):
        rounds = bits == 8 and columns % BLOCK == 0
        held[key] = fingerprint, in_8_bits(weight) if rounds else in_16_bits(weight)
    copy = held[key][1]
    return weight if copy is None else copy


def in_16_bits(weight: Tensor) -> Tensor | None:
    for dtype in (torch.bfloat16, torch.float16) if weight.dtype == torch.float32 else ():
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in pieces(weight)):
            return weight.to(dtype)
    return None


def in_8_bits(weight: Tensor) -> Tensor:
    """Rows as an 8-bit cache has them: codes that are 128 at 0, and then the blocks' scales."""
    packed = []
    for rows in pieces(weight):
        blocks = rows.float().view(len(rows), -1, BLOCK)
        scales = (blocks.abs().amax(-1, keepdim=True) / 127).bfloat16()
        codes = (blocks / scales).nan_to_num_().round_().clamp_(-128, 127).add_(128).byte()
        packed.append(torch.cat([codes.flatten(1), scales.flatten(1).view(torch.uint8)], 1))
    return torch.cat(packed)


def pieces(weight: Tensor) -> tuple[Tensor, ...]:
    """Rows in pieces that stay in a CPU's cache."""
    return torch.split(weight, 1 + (1 << 17) // weight.size(1))
