"""A quantised cache that keeps its first token and its R newest in bfloat16, as KIVI does.

Those take most of the attention, so their rounding would do most of the harm. Every token is packed
as it comes, and a query reads either that copy or the exact one. Slot 0 holds position 0, and the
other R slots are a ring. `extend` returns (B, G, S + 1 + R + T, d): the packed tokens, the exact
slots as the call found them, and the new tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import KVBuffer, Span
from .quantise import Packed, Quantiser
from .window import Attend

QUERIES = 256  # at a time, so that the mask is small and the future is skipped


class RecentQuantiser(Quantiser):
    def extend(self, span: Span, *parts: Tensor) -> tuple[Tensor, ...]:
        joined = []
        for codec, x in zip(self.codecs, parts, strict=True):
            exact = F.pad(codec.turn(x).bfloat16(), (0, 0, 1 + self.recent, 0))
            joined.append(torch.cat([codec(x), codec.restore(exact).type_as(x)], 2))
        return tuple(joined)

    def new_state(self, buffer: type[KVBuffer], batch: int, slots: int) -> Packed:
        state = RecentPacked(self, buffer, batch, slots)
        for codec in self.codecs:
            shape = batch, len(codec.basis), 1 + self.recent, codec.features
            state.tensors += (codec.basis.new_zeros(shape, dtype=torch.bfloat16),)
        return state


class RecentPacked(Packed):
    """Its tensors are the rows of K and of V, and then their exact slots."""

    def store(self, span: Span, *parts: Tensor) -> list[Tensor]:
        seen, recent = super().store(span, *parts), self.tensors[-1].size(2) - 1
        slots = ((span.positions - 1) % recent + 1).where(span.positions > 0, 0)
        for part, (codec, exact) in enumerate(zip(self.codecs, self.tensors[2:], strict=True)):
            new = codec.turn(parts[part]).bfloat16()
            seen[part] = torch.cat([seen[part], exact, new], 2).type_as(seen[part])
            for kept in slice(1), slice(-recent, None):  # in turn, since they may share a slot
                KVBuffer(exact[None]).extend(Span(slots[:, kept], 0, None), new[:, :, kept])
        return seen


def attend_recent(
    q: Tensor, k: Tensor, v: Tensor, span: Span, recent: int, attend: Attend
) -> Tensor:
    """Attention of q (B, H, T, d) over what `extend` returned."""
    T, S = q.size(2), span.visible
    query_at = span.positions
    if span.start is not None:  # calibration shifts the positions that RoPE sees
        query_at = span.start + torch.arange(T, device=q.device)[None]
    start, slot = query_at[:, :1], torch.arange(1 + recent, device=q.device)
    held_at = (start - 1 - (start - 1 - slot) % recent).where(slot > 0, 0)
    held_at = held_at.where(slot < start, S)  # an empty slot lies in every query's future
    packed_at = torch.arange(S, device=q.device).expand(len(start), -1)
    key_at, new, outputs = torch.cat([packed_at, held_at, query_at], 1), S + 1 + recent, []
    for first in range(0, T, QUERIES):
        last = min(T, first + QUERIES)
        spans = (0, S - T + last), (S, new + 1), (new + max(1, first - recent), new + last)
        columns = torch.cat([torch.arange(*each, device=q.device) for each in spans])
        keys, queries = key_at[:, None, None, columns], query_at[:, None, first:last, None]
        is_exact = (keys == 0) | (keys > queries - recent)
        mask = (keys <= queries) & (is_exact == (columns >= S))
        seen = k.index_select(2, columns), v.index_select(2, columns)
        outputs.append(attend(q[:, :, first:last], *seen, mask))
    return torch.cat(outputs, 2)
