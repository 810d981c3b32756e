"""A causal decoder in plain PyTorch. Read config.py, attention.py, cache.py, gpt.py, generate.py.

Shapes: B batch, T new tokens, S tokens attended to, D width, H query heads, G KV heads,
d head size, V vocabulary.
"""

from .cache import KVCache
from .config import ModelConfig, ModelError, default_kv_heads, divisors
from .cost import cache_elements_per_token, count_parameters, forward_flops, match_mha_parameters
from .generate import Generation, Sampling
from .gpt import GPT
from .kernels import keep_freed_memory

__all__ = [
    "GPT",
    "Generation",
    "KVCache",
    "ModelConfig",
    "ModelError",
    "Sampling",
    "cache_elements_per_token",
    "count_parameters",
    "default_kv_heads",
    "divisors",
    "forward_flops",
    "keep_freed_memory",
    "match_mha_parameters",
]
