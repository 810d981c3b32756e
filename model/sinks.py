"""Attention sinks: a logit for each head that joins its softmax, and has no value."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import attend
from .fast import kernels


def attend_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, sinks: Tensor
) -> Tensor:
    """As `attend`, with `sinks` (H,)."""
    (B, H, T, d), G = q.shape, k.size(1)
    if T == 1:
        scores = kernels.decode_scores(q.reshape(B, G, -1, d), k, mask, scale)  # (B, G, H / G, S)
        scores = torch.cat([scores, sinks.view(G, -1, 1).expand(B, -1, -1, -1)], 3)
        return kernels.weighted_sum(scores.softmax(3)[..., :-1], v).reshape(B, H, 1, -1)
    # The fused kernels take no sinks. So put a token first, whose score is the head's sink. Each
    # vector gains a channel for that: it holds the sink in a query, 1 in that key, and else 0.
    logits = (sinks / scale).type_as(q)[:, None, None].expand(B, H, T, 1)
    q = F.pad(torch.cat([q, logits], 3), (0, 0, 1, 0))
    k, v = (F.pad(x, (0, 1, 1, 0)) for x in (k, v))
    k[:, :, 0, -1] = 1
    mask = None if mask is None else F.pad(mask, (1, 0, 1, 0), value=True)
    return attend(q, k, v, mask, scale)[:, :, 1:, :-1]
