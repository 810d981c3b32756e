"""The KV cache: a state for each layer, allocated once, and a length for each row."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .errors import ModelError
from .fast.kernels import upload
from .rope import Rotation


@dataclass(frozen=True)
class Span:
    """Where the tokens of one call sit. `GPT.features` adds the rotation and the mask."""

    positions: Tensor  # (B, T), or (1, T) when all rows share them
    visible: int  # S: how many slots are read
    start: int | None  # the first position, when all rows share it
    rotation: Rotation | None = None  # None in a layer without RoPE
    mask: Tensor | None = None
    shared: list[Tensor] | None = None  # K and V: the first layer of a run fills it for the rest

    def causal_mask(self, slots: int | None = None) -> Tensor | None:
        """(B or 1, 1, T, S), true where a query sees a key. None where the kernel needs none."""
        if self.start is not None and (self.start == 0 or self.positions.size(1) == 1):
            return None
        key_at = torch.arange(slots or self.visible, device=self.positions.device)
        return key_at <= self.positions[:, None, :, None]


class LayerState:
    """What a layer remembers between calls: tensors (B, …) that start at 0 and change in place."""

    tail: Tensor | None = None  # the last few inputs of a convolution, beside keys and values

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    @property
    def held(self) -> tuple[Tensor, ...]:
        return self.tensors if self.tail is None else (*self.tensors, self.tail)

    def restart(self, rows: slice) -> Self:
        """These rows, cleared, on the same memory."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), tensors=tuple(t[rows].zero_() for t in self.tensors))
        return view


class KVBuffer(LayerState):
    """A slot for each token, in one tensor (parts, B, G, capacity, d): K and V, or MLA's latent."""

    def restart(self, rows: slice) -> Self:
        return type(self)(self.tensors[0][:, rows])  # a slot is written before it is seen

    def extend(self, span: Span, *parts: Tensor) -> tuple[Tensor, ...]:
        """Store the new entries, each (B, G, T, d). Return all so far, as views (B, G, S, d)."""
        (stored,) = self.tensors
        new = torch.stack(parts).type_as(stored)
        if span.start is not None:
            stored.narrow(3, span.start, new.size(3)).copy_(new)
        else:  # by index, since compiled code would copy the whole buffer for `scatter_`
            rows = torch.arange(new.size(1), device=new.device)[:, None]
            stored[:, rows, :, span.positions] = new.permute(1, 3, 0, 2, 4)
        return stored.narrow(3, 0, span.visible).unbind()


@dataclass
class KVCache:
    """Made by `GPT.new_cache`. Each row fills its own slots from 0, so no row is padded."""

    layers: list[LayerState]
    lengths: list[int]  # tokens held, for each row
    capacity: int

    @property
    def tensors(self) -> list[Tensor]:
        return [t for state in self.layers for t in state.held]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def advance(self, tokens: int, device: torch.device | None = None) -> Span:
        """Claim the next `tokens` slots of every row."""
        starts, device = self.lengths, device or self.tensors[0].device
        visible = max(starts) + tokens
        if visible > self.capacity:
            raise ModelError(f"{visible} tokens do not fit a cache of {self.capacity}")
        self.lengths = [start + tokens for start in starts]
        if len(set(starts)) == 1:
            return Span(torch.arange(starts[0], visible, device=device)[None], visible, starts[0])
        return Span(
            upload(torch.tensor(starts)[:, None] + torch.arange(tokens), device), visible, None
        )

    def keep(self, rows: Collection[int]) -> None:
        """Give up the other rows. They ride along in the next step, and must restart after it."""
        spare = min(self.lengths[row] for row in rows)
        self.lengths = [n if row in rows else spare for row, n in enumerate(self.lengths)]

    def restart(self, first: int, last: int) -> "KVCache":
        """An empty cache on the memory of rows `first` to `last` - 1, to prefill them alone."""
        states = [state.restart(slice(first, last)) for state in self.layers]
        for part, whole in zip(states, self.layers, strict=True):
            part.tail = None if whole.tail is None else whole.tail[first:last].zero_()
        return KVCache(states, [0] * (last - first), self.capacity)

    def rejoin(self, first: int, part: "KVCache") -> None:
        """Take back the rows that `restart` lent out."""
        self.lengths[first : first + len(part.lengths)] = part.lengths
