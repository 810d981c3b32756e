"""Multi-head latent attention (MLA), as in DeepSeek-V2.

Further shapes: c the latent's width, r the rotary key's. A head's query and key are d + r wide.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import Attention, attend
from ..cache import Span
from ..config import ModelConfig
from ..errors import LIMITS, ModelError, require_range
from ..layers import Linear, RMSNorm
from ..layout import default_kv_heads
from ..rope import Rotation, rotate
from ..window import window_mask

LATENT_NORM_EPS = 1e-6  # DeepSeek's value, which its config cannot change


class LatentAttention(Attention, kind="latent", capturable=True):
    has_kv_heads = False

    @dataclass(frozen=True)
    class Options:
        latent_dim: int | None = None  # what makes the cache as large as the default GQA's
        rope_dim: int | None = None  # half a head

        def __post_init__(self) -> None:
            require_range(self, "latent_dim", 2 * LIMITS["width"])
            require_range(self, "rope_dim", LIMITS["head_dim"])
            if self.rope_dim and self.rope_dim % 2:
                raise ValueError(f"RoPE turns pairs of features: use rope_dim={self.rope_dim + 1}")

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        if config.rope_features or config.qkv_bias:
            raise ModelError("MLA takes neither rope_features nor qkv_bias")
        self.latent_dim: int = self.options.latent_dim
        self.rope_dim: int = self.options.rope_dim
        self.rotary_dim = self.rope_dim if self.rotary_dim else 0
        self.key_dim = self.head_dim + self.rope_dim
        self.scale = self.key_dim**-0.5
        values = self.heads * self.head_dim
        self.qkv = Linear(
            config.width,
            config.bias,
            q=values,
            q_rope=self.heads * self.rope_dim,
            k_rope=self.rope_dim,
            latent=self.latent_dim,
        )
        self.latent_norm = RMSNorm(self.latent_dim, LATENT_NORM_EPS)
        self.expand = Linear(self.latent_dim, False, k=values, v=values)
        self.out = Linear(values, config.bias, out=config.width)

    def cache_shape(self) -> tuple[int, int, int]:
        return 1, len(self.groups), self.latent_dim + self.rope_dim

    def compress(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, ...]:
        """Queries (B, H, T, d) and (B, H, T, r); the latent (B, 1, T, c); its key (B, 1, T, r)."""
        H, d, r = self.heads, self.head_dim, self.rope_dim
        q, rotary, latent = self.qkv(x).split([H * d, (H + 1) * r, self.latent_dim], -1)
        q_rope, k_rope = rotate(rotary.unflatten(-1, (H + 1, r)), rotation).split([H, 1], 2)
        latent = self.latent_norm(latent).type_as(q)[:, :, None]
        return tuple(t.transpose(1, 2) for t in (q.unflatten(-1, (H, d)), q_rope, latent, k_rope))

    def decompress(self, *compressed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, q_rope, latent, k_rope = compressed
        kv = self.expand(latent[:, 0]).unflatten(-1, (2, self.heads, self.head_dim))
        k, v = (part.transpose(1, 2) for part in kv.unbind(2))
        return torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand_as(q_rope)], -1), v

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        q, q_rope, *cached = self.compress(x, rotation)
        if self.quantiser:
            (codec,) = self.quantiser.codecs
            cached = codec(torch.cat(cached, -1)).split([self.latent_dim, self.rope_dim], -1)
        return self.decompress(q, q_rope, *cached)

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, q_rope, latent, k_rope = self.compress(x, span.rotation)
        if state is not None:
            entry = torch.cat([latent, k_rope], -1)  # (B, 1, T, c + r)
            if span.start != 0:
                return self.absorbed(q, q_rope, entry, span, state)
            (seen,) = state.extend(span, entry)
            if self.quantiser:
                latent, k_rope = seen.split([self.latent_dim, self.rope_dim], -1)
        q, k, v = self.decompress(q, q_rope, latent, k_rope)
        # The fused kernel wants values as wide as keys.
        y = attend(q, k, F.pad(v, (0, self.rope_dim)), None, self.scale, self.training)
        return y[..., : self.head_dim]

    def absorbed(self, q: Tensor, q_rope: Tensor, entry: Tensor, span: Span, state: Any) -> Tensor:
        """MQA on the cache itself: the expansion moves to the query and past the weighted sum."""
        to_key, to_value = self.expand.weight.view(2, self.heads, self.head_dim, -1)  # (H, d, c)
        q = torch.cat([torch.einsum("bhtd,hdc->bhtc", q, to_key), q_rope], -1)
        mixed = attend_latent(q, entry, span, state, self.scale)[..., : self.latent_dim]
        return torch.einsum("bhtc,hdc->bhtd", mixed, to_value)

    def query_key_mask(self, x: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        q, k, _ = self.project(x, span.rotation)
        return q, k, window_mask(span.positions, 0, x.size(1))

    @classmethod
    def default_sizes(cls, options: Mapping[str, Any], heads: int, head_dim: int) -> dict[str, Any]:
        rope_dim = options.get("rope_dim", max(2, head_dim // 4 * 2))
        latent_dim = 2 * default_kv_heads(heads) * head_dim - rope_dim
        return {"latent_dim": latent_dim, "rope_dim": rope_dim}

    @classmethod
    def scaled(
        cls, options: dict[str, Any], heads: float, head_dim: float, window: float
    ) -> dict[str, Any]:
        cached = round((options["latent_dim"] + options["rope_dim"]) * heads * head_dim)
        rope_dim = max(2, round(options["rope_dim"] * head_dim / 2) * 2)
        return options | {"latent_dim": max(1, cached - rope_dim), "rope_dim": rope_dim}


def attend_latent(q: Tensor, latent: Tensor, span: Span, state: Any, scale: float) -> Tensor:
    """Cache a latent (B, 1, T, c), and attend with q (B, H, T, c) over all as keys and values."""
    if not hasattr(state, "codecs"):
        (seen,) = state.extend(span, latent)
        return attend(q, seen, seen, span.mask, scale)
    # In a quantised cache, turning the query and the sum spares a c × c product for each token.
    (codec,), (seen,) = state.codecs, state.store(span, latent)
    mixed: Tensor = codec.restore(attend(q @ codec.inverse.mT, seen, seen, span.mask, scale))
    return mixed
