"""Sliding windows: query i sees key j when i - W < j <= i.

Further shapes: W the window, P tokens from earlier calls, N blocks of C queries.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import KVBuffer, Span
from .fast.kernels import replaceable

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # of q, k, v and a mask


class Ring(KVBuffer):
    """A buffer no longer than the window. Position p lies in slot p % size."""

    def extend(self, span: Span, *parts: Tensor) -> tuple[Tensor, ...]:
        """One token gets the slots as they lie. T tokens get (B, G, P + T, d), oldest first."""
        (stored,) = self.tensors
        size, T, device = stored.size(3), parts[0].size(2), stored.device
        if T == 1:  # a softmax does not mind the order of its keys
            slot = None if span.start is None else span.start % size
            return super().extend(
                Span(span.positions % size, min(span.visible, size), slot), *parts
            )
        seen = parts
        if P := min(size, span.visible - T):
            rows = torch.arange(stored.size(1), device=device)[:, None]
            slots = (span.positions[:, :1] + torch.arange(-P, 0, device=device)) % size
            held = stored[:, rows, :, slots].permute(2, 0, 3, 1, 4)  # (parts, B, G, P, d)
            seen = tuple(torch.cat(pair, 2) for pair in zip(held, parts, strict=True))
        latest = Span(span.positions[:, -size:] % size, size, None)
        super().extend(latest, *(part[:, :, -size:] for part in parts))
        return seen


def window_mask(positions: Tensor, held: int, window: int) -> Tensor:
    """(B or 1, 1, T, P + T), for queries at `positions` over the `held` keys before and theirs."""
    query_at = positions[:, None, :, None]
    key_at = query_at[:, :, :1] + torch.arange(-held, positions.size(1), device=positions.device)
    return (key_at >= 0) & (key_at <= query_at) & (key_at > query_at - window)


@replaceable
def attend_window(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int, attend: Attend
) -> Tensor:
    """Attention of q (B, H, T, d) over k and v (B, G, P + T, d), in time and memory T × W."""
    T, P = q.size(2), k.size(2) - q.size(2)
    # Only the first W queries can see earlier calls' keys, or fewer than W keys.
    mask = window_mask(positions[:, :window], P, window) if P else None
    y = attend(q[:, :, :window], k[:, :, : P + window], v[:, :, : P + window], mask)
    if window >= T:
        return y
    rest = attend_blocks(q[:, :, window:], k[:, :, P:], v[:, :, P:], window, attend)
    return torch.cat([y.transpose(1, 2), rest.transpose(1, 2)], 1).transpose(1, 2)


def attend_blocks(q: Tensor, k: Tensor, v: Tensor, window: int, attend: Attend) -> Tensor:
    """For q (B, H, T, d) and the keys from W before it on, (B, G, W + T, d).

    Each block of queries takes its own block of keys and those behind it. So the blocks are a batch
    for the fused kernel, with one small mask for all.
    """
    B, T = q.size(0), q.size(2)
    C = -(-window // 32) * 16  # half a window: smaller blocks would mask less, and copy more
    N, behind = -(-T // C), -(-window // C)

    def blocks(x: Tensor, before: int) -> Tensor:
        return torch.unflatten(F.pad(x, (0, 0, before, N * C - T)), 2, (-1, C)).transpose(1, 2)

    def with_those_behind(x: Tensor) -> Tensor:
        x = blocks(x, behind * C - window)  # (B, behind + N, G, C, d)
        return torch.cat([x[:, n : n + N] for n in range(behind + 1)], 3).flatten(0, 1)

    mask = window_mask(torch.arange(C, device=q.device)[None] + behind * C, behind * C, window)
    q, k, v = blocks(q, 0).flatten(0, 1), with_those_behind(k), with_those_behind(v)
    y = attend(q, k, v, mask)  # (B × N, H, C, d)
    return y.transpose(1, 2).reshape(B, N * C, q.size(1), -1)[:, :T].transpose(1, 2)
