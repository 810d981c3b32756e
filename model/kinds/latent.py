"""Multi-head latent attention (MLA), as in DeepSeek-V2.

Further shapes: c the latent's width, r the rotary key's. A head's query and key are d + r wide.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..attention import Dimensions
from ..cache import Span
from ..config import ModelConfig
from ..errors import LIMITS, ModelError, require_range
from ..layers import Linear, RMSNorm
from ..layout import default_kv_heads
from ..rope import Rotation, rotate
from ..softmax import SoftmaxAttention, SoftmaxOptions

LATENT_NORM_EPS = 1e-6  # DeepSeek's value, which its config cannot change


class LatentAttention(SoftmaxAttention, kind="latent", capturable=True):
    """A layer that borrows takes the latent and its rotary key, and expands them in its own way."""

    has_kv_heads = False

    @dataclass(frozen=True)
    class Options(SoftmaxOptions):
        latent_dim: int | None = None  # what makes the cache as large as the default GQA's
        rope_dim: int | None = None  # half a head

        def __post_init__(self) -> None:
            super().__post_init__()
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
        self.scale *= (self.head_dim / self.key_dim) ** 0.5  # 1 / √(d + r)
        values = self.heads * self.head_dim
        cached = {} if self.borrows_kv else {"k_rope": self.rope_dim, "latent": self.latent_dim}
        self.add_matrices(config, q=values, q_rope=self.heads * self.rope_dim, **cached)
        self.expand = Linear(self.latent_dim, False, k=values, v=values)
        if self.qk_norm:
            self.q_norm = RMSNorm(self.key_dim, config.norm_eps)
        if not self.borrows_kv:
            self.latent_norm = RMSNorm(self.latent_dim, LATENT_NORM_EPS)
            # The rest of a key comes from the normed latent. To norm it again, head by head,
            # every step would have to expand the whole cache.
            self.k_norm = RMSNorm(self.rope_dim, config.norm_eps) if self.qk_norm else None

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, q_rope, *entry = self.compress(x, span.rotation, state)
        if span.start != 0:  # there are earlier tokens, in the cache
            return self.apply_gate(self.absorbed(q, q_rope, entry, span, state), x)
        q, k, v = self.decompress(q, q_rope, *self.remember(span, state, *entry))
        return self.apply_gate(self.attend_to(q, k, v, span), x)

    def compress(self, x: Tensor, rotation: Rotation | None, state: Any = None) -> list[Tensor]:
        """Queries (B, H, T, d) and (B, H, T, r), and what it caches, if any: (B, 1, T, c + r)."""
        H, d, r = self.heads, self.head_dim, self.rope_dim
        q, q_rope, *cached = self.projections(x, state).split(list(self.qkv.parts.values()), -1)
        q, q_rope = q.unflatten(-1, (H, d)), q_rope.unflatten(-1, (H, r))
        if self.qk_norm:
            q, q_rope = self.q_norm(torch.cat([q, q_rope], -1)).type_as(q).split([d, r], -1)
        parts = [q, rotate(q_rope, rotation)]
        if cached:
            k_rope, latent = (part[:, :, None] for part in cached)
            k_rope = rotate(self.k_norm(k_rope) if self.k_norm else k_rope, rotation)
            parts.append(torch.cat([self.latent_norm(latent), k_rope], -1).type_as(q))
        return [part.transpose(1, 2) for part in parts]

    def decompress(self, q: Tensor, q_rope: Tensor, entry: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each head's query and key (B, H, T, d + r), and its value (B, H, T, d)."""
        latent, k_rope = entry.split([self.latent_dim, self.rope_dim], -1)
        kv = self.expand(latent[:, 0]).unflatten(-1, (2, self.heads, self.head_dim))
        k, v = (part.transpose(1, 2) for part in kv.unbind(2))
        return torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand_as(q_rope)], -1), v

    def absorbed(
        self, q: Tensor, q_rope: Tensor, entry: list[Tensor], span: Span, state: Any
    ) -> Tensor:
        """MQA on the cache itself: the expansion moves to the query and past the weighted sum."""
        to_key, to_value = self.expand.weight.view(2, self.heads, self.head_dim, -1)  # (H, d, c)
        q = torch.cat([torch.einsum("bhtd,hdc->bhtc", q, to_key), q_rope], -1)
        if hasattr(state, "codecs") and not self.shares_kv and self.sinks is None:
            # In a quantised cache, turning the query and the sum spares turning every token.
            (codec,), (seen,) = state.codecs, state.store(span, *entry)
            mixed = codec.restore(self.attend_to(q @ codec.inverse.mT, seen, seen, span))
        else:
            (seen,) = self.remember(span, state, *entry)
            mixed = self.attend_to(q, seen, seen, span)
        return torch.einsum("bhtc,hdc->bhtd", mixed[..., : self.latent_dim], to_value)

    def cache_shape(self) -> tuple[int, int, int]:
        return 1, 0 if self.borrows_kv else len(self.groups), self.latent_dim + self.rope_dim

    def project(self, x: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """As MHA would hold them, in a layer that does not borrow."""
        return self.decompress(*self.compress(x, rotation))

    @classmethod
    def default_sizes(cls, options: Mapping[str, Any], heads: int, head_dim: int) -> dict[str, Any]:
        rope_dim = options.get("rope_dim", max(2, head_dim // 4 * 2))
        latent_dim = 2 * default_kv_heads(heads) * head_dim - rope_dim
        return {"latent_dim": latent_dim, "rope_dim": rope_dim}

    @classmethod
    def scaled(cls, options: dict[str, Any], old: Dimensions, new: Dimensions) -> dict[str, Any]:
        heads, head_dim = new.heads / old.heads, new.head_dim / old.head_dim
        cached = round((options["latent_dim"] + options["rope_dim"]) * heads * head_dim)
        rope_dim = max(2, round(options["rope_dim"] * head_dim / 2) * 2)
        sizes = {"latent_dim": max(1, cached - rope_dim), "rope_dim": rope_dim}
        return super().scaled(options, old, new) | sizes
