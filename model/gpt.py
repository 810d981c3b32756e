"""The decoder: embeddings, pre-norm blocks and an output head."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import Attention
from .cache import KVCache, LayerState, Span
from .config import ModelConfig
from .errors import ModelError
from .fast import kernels
from .fast.loss import linear_cross_entropy
from .kinds import attention_class
from .layers import MLP, Embedding, Linear, make_norm
from .rope import Rotation, rotation


def make_attention(config: ModelConfig, layer: int, seed: int | None) -> Attention:
    """Whatever torch modules a kind is made of, they follow the seed and are saved whole."""
    torch.default_generator.manual_seed(zlib.crc32(f"{seed}/blocks.{layer}.attn".encode()))
    attention: Attention = attention_class(config.spec(layer).kind)(config, layer)
    if config.cache_bits:
        from .quantise import add_quantiser

        add_quantiser(attention)
    for module in attention.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, buffer, persistent=True)
        if loose := [name for name, value in vars(module).items() if isinstance(value, Tensor)]:
            raise ModelError(
                f"{type(module).__name__}.{loose[0]} would be neither saved nor moved to a GPU. "
                "Make it an nn.Parameter, or use register_buffer"
            )
    return attention


class Block(nn.Module):
    def __init__(self, config: ModelConfig, attention: Attention) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.attn_norm = make_norm(config)
        self.attn = attention
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, span: Span, state: LayerState | None) -> Tensor:
        x = x + F.dropout(self.attn(self.attn_norm(x), span, state), self.dropout, self.training)
        return x + F.dropout(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class SharingBlock(Block):
    """Takes K and V, or else returns its own after x.

    They cross as plain arguments, since blocks are checkpointed, compiled and sharded one by one.
    """

    def forward(self, x: Tensor, span: Span, state: LayerState | None, *kv: Tensor) -> Any:
        shared = list(kv)
        x = super().forward(x, replace(span, shared=shared), state)
        if kv:
            return (x,)
        # FSDP warns of outputs that are views. A cache's must stay views.
        return x, *(part.clone() if state is None else part for part in shared)


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, seed: int | None = 0) -> None:
        """With `seed=None` the weights are arbitrary, for the caller to fill."""
        super().__init__()
        self.config = config
        rows, width = config.vocab_size, config.width
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            self.embed = Embedding(rows, width)
            self.embed_positions = None if config.rotary_dim else Embedding(config.context, width)
            self.blocks = nn.ModuleList()
            for layer in range(config.layers):
                attention = make_attention(config, layer, seed)
                block = SharingBlock if attention.shares_kv else Block
                self.blocks.append(block(config, attention))
            self.norm = make_norm(config)
            self.head = None if config.tie_embeddings else Embedding(rows, width)
        self.needs_mask = any(attention.reads_mask for attention in self.attentions)
        self.rotary_dims = [attention.rotary_dim for attention in self.attentions]
        if seed is not None:
            self.seed_weights(seed)

    @classmethod
    def from_weights(cls, config: ModelConfig, weights: Mapping[str, Tensor]) -> "GPT":
        """A model in eval mode that takes over these tensors, in fp32."""
        with torch.device("meta"):
            model = cls(config, seed=None)
        exact = {k: w.float() if w.is_floating_point() else w for k, w in weights.items()}
        model.load_state_dict({k: w.contiguous() for k, w in exact.items()}, assign=True)
        return model.eval()

    @property
    def attentions(self) -> list[Attention]:
        return [block.attn for block in self.blocks if isinstance(block, Block)]

    @property
    def matrices(self) -> list[tuple[Tensor, tuple[int, ...]]]:
        """The weights that Muon trains, each with the rows of the matrices stacked in it."""
        left_out = [getattr(a, name) for a in self.attentions for name in a.adamw_modules]
        return [
            (m.weight, tuple(m.parts.values()) if isinstance(m, Linear) else (m.out_features,))
            for m in self.blocks.modules()
            if isinstance(m, Linear | nn.Linear) and m not in left_out
        ]

    @property
    def capturable(self) -> bool:
        return all(attention.capturable for attention in self.attentions)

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
        span = None if cache is None else cache.advance(ids.size(1), ids.device)
        x = self.features(ids, cache, span)
        if targets is not None:
            return linear_cross_entropy(self.norm(x), self.head_weight, targets, label_smoothing)
        return self.logits(x[:, -1:] if last_only else x)

    def features(self, ids: Tensor, cache: KVCache | None, span: Span | None) -> Tensor:
        """The residual stream (B, T, D) after the last block."""
        config, length = self.config, ids.size(1)
        if length > config.context:
            raise ModelError(f"{length} tokens do not fit a context of {config.context}")
        span = span or Span(torch.arange(length, device=ids.device)[None], length, 0)
        x, rotations = self.inputs(ids, span.positions)
        x = F.dropout(x, config.dropout, self.training)
        mask = span.causal_mask() if self.needs_mask else None
        spans = {dim: replace(span, rotation=by, mask=mask) for dim, by in rotations.items()}
        shared: dict[int, list[Tensor]] = {}  # K and V, by the layer that made them
        for layer, block in enumerate(self.blocks):
            span = spans[self.rotary_dims[layer]]
            state = None if cache is None else cache.layers[layer]
            if not isinstance(block, SharingBlock):
                x = block(x, span, state)
            else:
                borrowed = shared.get(block.attn.owner, ())  # empty in the owner itself
                x, *own = block(x, span, state, *borrowed)
                shared[layer] = own
        return x

    def inputs(self, ids: Tensor, positions: Tensor) -> tuple[Tensor, dict[int, Rotation | None]]:
        """Embeddings (B, T, D) with any learned positions, and RoPE for each `rotary_dim`."""
        x, base, scaling = self.embed(ids), self.config.rope_base, self.config.rope_scaling
        if self.embed_positions is not None:
            x = x + self.embed_positions(positions)
        sizes = dict.fromkeys(self.rotary_dims)
        return x, {dim: rotation(positions, dim, base, scaling) if dim else None for dim in sizes}

    def logits(self, features: Tensor) -> Tensor:
        """In fp32 for a 16-bit model, whose rounding would often tie the two likeliest tokens."""
        x, weight = self.norm(features), self.head_weight
        if weight.element_size() > 2:
            return kernels.linear(x, weight, None)
        logits = kernels.product_in_fp32(x.reshape(1, -1, x.size(-1)), weight.T[None])
        return logits.view(*x.shape[:-1], -1)

    def new_cache(self, batch: int, capacity: int | None = None) -> KVCache:
        """An empty cache for `capacity` tokens per row, by default the whole context."""
        capacity = min(capacity or self.config.context, self.config.context)
        states = [attention.new_state(batch, capacity) for attention in self.attentions]
        return KVCache(states, [0] * batch, capacity)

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
