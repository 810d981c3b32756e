"""MHA, GQA and MQA: one class, since they differ in the number of KV heads alone."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .cache import LayerCache
from .config import ModelConfig
from .layers import Linear
from .rope import Rotation, rotate


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, training: bool = False
) -> Tensor:
    """Causal attention of q (B, H, T, d) over k and v (B, G, S, d), which are never repeated."""
    B, H, T, d = q.shape
    if T == 1:
        # A group's heads become the rows of one query, so that its keys are read once.
        folded = q.reshape(B, k.size(1), -1, d)
        y = F.scaled_dot_product_attention(folded, k, v, mask, scale=scale)
        return y.reshape(B, H, 1, -1)
    if mask is None:  # is_causal aligns top left, which is right only from position 0
        return kernels.causal_attention(q, k, v, scale, training)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.size(1) != H)


class Attention(nn.Module):
    """What the block, the cache and the planner ask of every kind of attention."""

    out: Linear  # reads the heads side by side, (B, T, H * d)

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.groups = config.group_sizes(layer)
        self.heads = sum(self.groups)
        self.head_dim = config.head_dim
        self.key_dim = config.head_dim + (config.rope_dim or 0)
        self.scale: float = self.key_dim**-0.5

    def cache_shape(self) -> tuple[int, int, int]:
        """What is cached for a token: (parts, heads, features)."""
        raise NotImplementedError

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, ·), keys and values (B, G, T, ·) for x (B, T, D)."""
        raise NotImplementedError

    def mix(self, x: Tensor, rotation: Rotation | None, cache: LayerCache | None) -> Tensor:
        """Each head's output, (B, H, T, d)."""
        raise NotImplementedError

    def forward(self, x: Tensor, rotation: Rotation | None, cache: LayerCache | None) -> Tensor:
        # Pruning can leave a layer no heads.
        y = self.mix(x, rotation, cache).transpose(1, 2).flatten(2) if self.heads else x[..., :0]
        out: Tensor = self.out(y)
        return out


class GroupedAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.kv_heads = len(self.groups)
        self.even = len(set(self.groups)) == 1
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.qkv = Linear(config.width, config.bias, q=queries, k=keys, v=keys)
        self.out = Linear(queries, config.bias, out=config.width)

    def cache_shape(self) -> tuple[int, int, int]:
        return 2, self.kv_heads, self.head_dim

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        H, G = self.heads, self.kv_heads
        qkv = self.qkv(x).view(*x.shape[:2], H + 2 * G, self.head_dim)
        qk, v = qkv.split_with_sizes([H + G, G], 2)
        q, k = rotate(qk, rotation).split_with_sizes([H, G], 2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def mix(self, x: Tensor, rotation: Rotation | None, cache: LayerCache | None) -> Tensor:
        q, k, v = self.project(x, rotation)
        mask = None
        if cache is not None:
            (k, v), mask = cache.extend(k, v), cache.mask
        if self.even:
            return attend(q, k, v, mask, self.scale, self.training)
        groups = zip(q.split(list(self.groups), 1), k.split(1, 1), v.split(1, 1), strict=True)
        return torch.cat([attend(*group, mask, self.scale, self.training) for group in groups], 1)
