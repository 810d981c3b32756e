"""The decoder: embeddings, pre-norm blocks and an output head."""

import zlib
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .attention import Attention, GroupedAttention
from .cache import KVCache, LayerCache, Span
from .config import ModelConfig, ModelError
from .latent import LatentAttention
from .layers import MLP, Embedding, Linear, make_norm
from .loss import linear_cross_entropy
from .rope import Rotation, rotation

ATTENTION: dict[str, type[Attention]] = {"grouped": GroupedAttention, "latent": LatentAttention}


def drop(x: Tensor, rate: float, training: bool) -> Tensor:
    return F.dropout(x, rate) if training and rate else x


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = make_norm(config)
        self.attn = ATTENTION[config.attention](config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rotation: Rotation | None, cache: LayerCache | None) -> Tensor:
        x = x + drop(self.attn(self.attn_norm(x), rotation, cache), self.dropout, self.training)
        return x + drop(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, seed: int | None = 0) -> None:
        """With `seed=None` the weights are left empty."""
        super().__init__()
        if config.attention not in ATTENTION:
            raise ModelError(f"attention must be one of {list(ATTENTION)}: {config.attention!r}")
        self.config = config
        self.embed = Embedding(config.vocab_size, config.width)
        self.embed_positions = (
            None if config.rotary_dim else Embedding(config.context, config.width)
        )
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = make_norm(config)
        self.head = None if config.tie_embeddings else Embedding(config.vocab_size, config.width)
        if seed is not None:
            self.seed_weights(seed)

    @classmethod
    def from_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> "GPT":
        """A model in eval mode that takes over these tensors, in fp32."""
        with torch.device("meta"):
            model = cls(config, seed=None)
        model.load_state_dict({k: w.float().contiguous() for k, w in weights.items()}, assign=True)
        return model.eval()

    @property
    def attentions(self) -> list[Attention]:
        return [block.attn for block in self.blocks if isinstance(block, Block)]

    @property
    def linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embed).weight

    def forward(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        *,
        last_only: bool = False,
        targets: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> Tensor:
        """Logits (B, T, V) for ids (B, T), or (B, 1, V) with `last_only`.

        With `targets` (B, T), two sums over the tokens whose target is not -1: the loss to train
        on, and the same without label smoothing.
        """
        x = self.features(ids, cache, None if cache is None else cache.advance(ids.size(1)))
        if targets is not None:
            return linear_cross_entropy(self.norm(x), self.head_weight, targets, label_smoothing)
        return self.logits(x[:, -1:] if last_only else x)

    def features(self, ids: Tensor, cache: KVCache | None, span: Span | None) -> Tensor:
        """The residual stream (B, T, D) after the last block."""
        config = self.config
        if ids.size(1) > config.context:
            raise ModelError(f"{ids.size(1)} tokens do not fit a context of {config.context}")
        positions = span.positions if span else torch.arange(ids.size(1), device=ids.device)[None]
        x, turn = self.inputs(ids, positions)
        x = drop(x, config.dropout, self.training)
        mask = span.mask() if span else None
        for layer, block in enumerate(self.blocks):
            share = LayerCache(cache.layers[layer], span, mask) if cache and span else None
            x = block(x, turn, share)
        return x

    def inputs(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """Embeddings (B, T, D). Learned positions are added in; rotary ones come beside them."""
        if self.embed_positions is not None:
            return self.embed(ids) + self.embed_positions(positions), None
        return self.embed(ids), rotation(positions, self.config.rotary_dim, self.config.rope_base)

    def logits(self, features: Tensor) -> Tensor:
        return kernels.linear(self.norm(features), self.head_weight, None)

    def new_cache(self, batch: int, capacity: int | None = None) -> KVCache:
        """An empty cache for `capacity` tokens a row, by default the whole context."""
        capacity = min(capacity or self.config.context, self.config.context)
        shapes = [attention.cache_shape() for attention in self.attentions]
        # Zeros, because a masked slot still meets a weight of 0, and 0 × NaN is NaN.
        layers = [self.head_weight.new_zeros(n, batch, G, capacity, d) for n, G, d in shapes]
        return KVCache(layers, [0] * batch)

    @torch.no_grad()
    def seed_weights(self, seed: int) -> None:
        """Seed each matrix by its name, so that models of different shapes start out paired."""
        for name, module in self.named_modules():
            if isinstance(module, Embedding):
                fill_normal(module.weight, f"{seed}/{name}", 0.02)
            elif isinstance(module, Linear):
                matrices = module.weight.split(list(module.parts.values()))
                for part, matrix in zip(module.parts, matrices, strict=True):
                    if part in ("out", "down"):  # each block starts as the identity
                        matrix.zero_()
                    else:  # a scale that followed the heads would unpair the overlapping entries
                        fill_normal(matrix, f"{seed}/{name}/{part}", 0.5 * self.config.width**-0.5)


def fill_normal(matrix: Tensor, key: str, std: float, tile: int = 256) -> None:
    """Entry [i, j] depends on the key, i and j, and not on the size of the matrix."""
    for row in range(0, matrix.size(0), tile):
        for column in range(0, matrix.size(1), tile):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{key}/{row}/{column}".encode()))
            target = matrix[row : row + tile, column : column + tile]
            noise = torch.randn(tile, tile, generator=generator)
            target.copy_(noise[: target.size(0), : target.size(1)] * std)
