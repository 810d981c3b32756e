"""Attention whose cache is one linear latent per layer. `convert --ratio` makes such layers.

Unlike MLA it has no norm on the latent, and it keeps the model's own heads and RoPE, so at full
rank it can compute exactly what MHA or GQA does. Further shapes: c the rank.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import Attention, Dimensions, attend
from ..cache import Span
from ..config import ModelConfig
from ..errors import LIMITS, ModelError, require_range
from ..fast.kernels import product_in_fp32
from ..layers import Linear
from ..quantise import Packed
from ..rope import Rotation, rotate, rotation


class LowRankAttention(Attention, kind="lowrank", capturable=True):
    """Keys and values are linear in the latent.

    With RoPE, the latent's first `rotary` features are pairs that turn, each at one of the model's
    frequencies. A key then has two halves: one meets the turned query, and one the plain query.
    Most of a trained key's power can be its mean, which `centred` keeps out of the cache.
    """

    @dataclass(frozen=True)
    class Options:
        rank: int | None = None  # features cached per token; by default half of K and V
        rotary: int | None = None  # how many of them RoPE turns; by default half, if there is RoPE
        centred: bool = False  # a learned mean is added to the keys before RoPE, and is not cached

        def __post_init__(self) -> None:
            require_range(self, "rank", 2 * LIMITS["width"])
            require_range(self, "rotary", 2 * LIMITS["width"], least=0)

    frequencies: Tensor

    @classmethod
    def scaled(cls, options: dict[str, Any], old: Dimensions, new: Dimensions) -> dict[str, Any]:
        ratio = new.heads * new.head_dim / (old.heads * old.head_dim)
        sizes = {name: options[name] for name in ("rank", "rotary") if options.get(name)}
        return options | {name: 2 * max(1, round(n * ratio / 2)) for name, n in sizes.items()}

    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config, layer)
        if len(set(self.groups)) != 1:
            raise ModelError("attn=lowrank needs the same number of query heads for each KV head")
        queries, keys = self.heads * self.head_dim, len(self.groups) * self.head_dim
        self.rank: int = self.options.rank or keys
        usual = self.rank // 4 * 2 if config.rotary_dim else 0
        self.rotary: int = usual if self.options.rotary is None else self.options.rotary
        if self.rotary and not config.rotary_dim:
            raise ModelError("rotary needs block=llama, which has RoPE")
        if self.rotary % 2 or self.rotary > self.rank:
            raise ModelError(f"rotary must be even and at most rank={self.rank}, not {self.rotary}")
        if self.options.centred and not self.rotary:
            raise ModelError("centred needs rotary above 0: without RoPE, softmax ignores a mean")
        # Biases in either block, so that the cache holds no constant: the values' mean is in `out`.
        self.qkv = Linear(config.width, True, q=queries, latent=self.rank)
        self.out = Linear(queries, True, out=config.width)
        turned = {"k_rope": keys} if self.rotary else {}
        self.expand = Linear(self.rank, False, **turned, k=keys, v=keys)
        if self.rotary:
            self.key_dim = 2 * self.head_dim
            pairs = torch.arange(self.rotary // 2)
            self.register_buffer("frequencies", pairs % (config.rotary_dim // 2))
        self.key_mean = nn.Parameter(torch.zeros(keys)) if self.options.centred else None
        self.rope = config.rotary_dim, config.rope_base, config.rope_scaling

    def cache_shape(self) -> tuple[int, int, int]:
        return 1, 1, self.rank

    def compress(self, x: Tensor, turn: Rotation | None) -> tuple[Tensor, Tensor]:
        """Queries (B, H, T, d), or with RoPE (B, H, T, 2d), and the latent (B, 1, T, c)."""
        q, latent = self.qkv(x).split_with_sizes([self.heads * self.head_dim, self.rank], -1)
        q, latent = q.unflatten(-1, (self.heads, -1)), latent[:, :, None]
        if self.rotary:
            q = torch.cat([rotate(q, turn), q], -1)
            latent = rotate(latent, turn and self.own_rotation(turn))
        return q.transpose(1, 2), latent.transpose(1, 2)

    def own_rotation(self, turn: Rotation) -> Rotation:
        """Feature i pairs with feature i + rotary / 2, and turns at `frequencies[i]`."""
        cos, sin = (t.unflatten(-1, (2, -1))[..., self.frequencies].flatten(-2) for t in turn)
        return cos, sin

    def mean_keys(self, turn: Rotation | None) -> Tensor:
        """The keys' mean as RoPE turns it, (B or 1, T, G, d)."""
        assert self.key_mean is not None
        places = turn[0].shape[:2] if turn else (1, 1)
        return rotate(self.key_mean.view(-1, self.head_dim).expand(*places, -1, -1), turn)

    def mix(self, x: Tensor, span: Span, state: Any) -> Tensor:
        q, latent = self.compress(x, span.rotation)
        if state is not None:
            if span.start != 0:
                return self.absorbed(q, latent, span, state)
            (latent,) = state.extend(span, latent)  # rounded, if the cache is quantised
        kv = self.expand(latent[:, 0]).unflatten(-1, (-1, len(self.groups), self.head_dim))
        if self.key_mean is not None:
            kv[:, :, 0] += self.mean_keys(span.rotation)
        *halves, v = kv.transpose(1, 3).unbind(2)  # each (B, G, T, d)
        return attend(q, torch.cat(halves, -1), v, None, self.scale)

    def absorbed(self, q: Tensor, latent: Tensor, span: Span, state: Any) -> Tensor:
        """MQA on the cache itself: the expansion moves to the query and past the weighted sum."""
        G, d = len(self.groups), self.head_dim
        *to_keys, to_value = self.expand.weight.view(-1, G, d, self.rank)  # each (G, d, c)
        halves = q.unflatten(1, (G, -1)).split(d, -1)
        pairs = zip(halves, to_keys, strict=True)
        q = torch.stack([torch.einsum("bgntd,gdc->bgntc", *pair) for pair in pairs]).sum(0)
        offsets = None
        if self.key_mean is not None:
            slots = torch.arange(span.visible, device=q.device)[None]
            means = self.mean_keys(rotation(slots, *self.rope))[0]
            offsets = torch.einsum("bgntd,sgd->bgnts", halves[0].float(), means.float())
            offsets = offsets.flatten(1, 2)
        mixed = self.attend_latent(q.flatten(1, 2), latent, offsets, span, state)
        return torch.einsum("bgntc,gdc->bgntd", mixed.unflatten(1, (G, -1)), to_value).flatten(1, 2)

    def attend_latent(
        self, q: Tensor, latent: Tensor, offsets: Tensor | None, span: Span, state: Any
    ) -> Tensor:
        """Cache the latent, and attend over all of them. `offsets` (B, H, T, S) join the scores."""
        # In a quantised cache, turning the query and the sum spares turning every token.
        codec = state.codecs[0] if isinstance(state, Packed) else None
        (seen,) = state.store(span, latent) if codec else state.extend(span, latent)
        q = q @ codec.inverse.mT if codec else q
        if offsets is None:
            mixed = attend(q, seen, seen, span.mask, self.scale)
        else:
            scores = product_in_fp32(q.flatten(1, 2), seen[:, 0].mT).view_as(offsets) + offsets
            if span.mask is not None:
                scores = scores.where(span.mask, -torch.inf)
            weights = (scores * self.scale).softmax(-1).type_as(seen)
            mixed = (weights.flatten(1, 2) @ seen[:, 0]).view_as(q)
        return codec.restore(mixed) if codec else mixed
