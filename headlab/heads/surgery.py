"""Cutting heads out of the weights."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from headlab.errors import UserError
from headlab.model import GPT, ModelConfig

from .known import require_known
from .probes import Head, head_names


def kv_head_of(config: ModelConfig, layer: int) -> list[int]:
    """The KV head that each query head of a layer reads."""
    return [group for group, size in enumerate(config.group_sizes(layer)) for _ in range(size)]


def remove_heads(model: GPT, heads: Iterable[Head]) -> GPT:
    """A copy without these (layer, head)s. A KV head goes with the last head that reads it."""
    gone, config = set(heads), model.config
    require_known(config, "prune")
    if unknown := gone.difference(head_names(model)):
        raise UserError("the model has no head {}.{}".format(*min(unknown)))
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    groups = []
    for layer, attention in enumerate(model.attentions):
        reads = kv_head_of(config, layer)
        queries = [(layer, head) not in gone for head in range(attention.heads)]
        left = [group for group, stays in zip(reads, queries, strict=True) if stays]
        sizes = [left.count(group) for group in range(len(attention.groups))]
        groups.append(tuple(size for size in sizes if size))
        if all(queries):  # also a layer that has no heads
            continue
        # MLA expands a key and a value for each query head, from a latent that all of them share.
        keys = queries if attention.kind == "latent" else [size > 0 for size in sizes]
        kept = {"q": queries, "q_rope": queries, "gate": queries, "k": keys, "v": keys}
        prefix = f"blocks.{layer}.attn"
        for name, weight in attention.named_parameters():
            # Norms serve all heads, have no parts, and stay whole.
            matrix = attention.get_submodule(name.split(".")[0])
            if parts := getattr(matrix, "parts", None):
                rows = torch.cat(
                    [per_feature(kept.get(part, [True]), n) for part, n in parts.items()]
                )
                weights[f"{prefix}.{name}"] = weight.detach()[rows]
        out = f"{prefix}.out.weight"
        weights[out] = weights[out][:, per_feature(queries, weights[out].size(1))]
    return GPT.from_weights(replace(config, groups=tuple(groups)) if gone else config, weights)


def per_feature(kept: list[bool], features: int) -> Tensor:
    """One flag a head becomes one for each of the head's features. It can index any device."""
    return torch.tensor(kept, device="cpu").repeat_interleave(features // len(kept))
