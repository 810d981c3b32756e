"""What a shape costs. Each figure is read off the real modules, built without their memory."""

import torch

from .attention import Cost
from .config import ModelConfig
from .gpt import GPT


def skeleton(config: ModelConfig) -> GPT:
    with torch.device("meta"):
        return GPT(config, seed=None)


def count_parameters(config: ModelConfig, unused: int = 0) -> int:
    """Less the `unused` ones, which `check_model` finds."""
    return sum(parameter.numel() for parameter in skeleton(config).parameters()) - unused


def layer_costs(config: ModelConfig) -> list[Cost]:
    return [attention.cost() for attention in skeleton(config).attentions]


def cache_elements_per_token(config: ModelConfig) -> int:
    """Over all layers, until a window fills. `cache_bytes` counts windows and fixed states."""
    return sum(cost.per_token for cost in layer_costs(config))


def cache_bytes_per_token(config: ModelConfig) -> int:
    """The bytes of those elements in a 16-bit model, with the scales of a quantised cache."""
    return sum(cost.packed(cost.per_token, 2) for cost in layer_costs(config))


def cache_bytes(config: ModelConfig, context: int, itemsize: int = 2) -> int:
    """All that one row holds after `context` tokens, by default in a 16-bit model."""
    return sum(cost.nbytes(context, itemsize) for cost in layer_costs(config))


def forward_flops(config: ModelConfig, tokens: int) -> int:
    """FLOPs of one sequence: two for each multiply-add, with the whole tokens × tokens square."""
    model = skeleton(config)
    weights = sum(p.numel() for p in model.blocks.parameters() if p.ndim > 1)
    mixing = sum(attention.cost().flops(tokens) for attention in model.attentions)
    return tokens * (2 * (weights + model.head_weight.numel()) + mixing)
