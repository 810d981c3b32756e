"""The KV cache: allocated once, passed to the model, advanced once a call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .config import ModelError


@dataclass(frozen=True)
class Span:
    """Where the tokens of one call sit in the cache."""

    positions: Tensor  # (B, T), or (1, T) when all rows share them
    visible: int  # S: how many slots are read
    start: int | None  # the first position, when all rows share it

    def mask(self) -> Tensor | None:
        """(B or 1, 1, T, S), true where a query sees a key. None where the kernel needs none."""
        if self.start is not None and (self.start == 0 or self.positions.size(1) == 1):
            return None
        slots = torch.arange(self.visible, device=self.positions.device)
        return slots <= self.positions[:, None, :, None]


@dataclass(frozen=True)
class LayerCache:
    """One layer's share of the cache, for one call."""

    tensor: Tensor  # (parts, B, G, capacity, d)
    span: Span
    mask: Tensor | None

    def extend(self, *parts: Tensor) -> tuple[Tensor, ...]:
        """Store the new entries, each (B, G, T, d). Return all so far, as views (B, G, S, d)."""
        span = self.span
        stored = self.tensor.narrow(3, 0, span.visible)
        new = torch.stack(parts).type_as(stored)
        if span.start is not None:
            stored.narrow(3, span.start, new.size(3)).copy_(new)
        else:
            stored.scatter_(3, span.positions[None, :, None, :, None].expand_as(new), new)
        return stored.unbind()


@dataclass
class KVCache:
    """Made by `GPT.new_cache`. Each row fills its own slots from 0, so no row is padded."""

    layers: list[Tensor]  # each (parts, B, G, capacity, d); the parts are K and V, or MLA's latent
    lengths: list[int]  # tokens held, for each row

    @property
    def capacity(self) -> int:
        return self.layers[0].size(3)

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def advance(self, tokens: int) -> Span:
        """Claim the next `tokens` slots of every row."""
        starts, device = self.lengths, self.layers[0].device
        visible = max(starts) + tokens
        if visible > self.capacity:
            raise ModelError(f"{visible} tokens do not fit a cache of {self.capacity}")
        self.lengths = [start + tokens for start in starts]
        if len(set(starts)) == 1:
            return Span(torch.arange(starts[0], visible, device=device)[None], visible, starts[0])
        offsets = torch.arange(tokens, device=device)
        return Span(torch.tensor(starts, device=device)[:, None] + offsets, visible, None)

    def restart(self, first: int, last: int) -> "KVCache":
        """An empty cache on the memory of rows `first` to `last` - 1, to prefill them alone."""
        return KVCache([layer[:, first:last] for layer in self.layers], [0] * (last - first))
