"""A causal decoder in plain PyTorch. Read gpt.py, kinds/grouped.py, cache.py, generate.py.

Shapes: B batch, T new tokens, S tokens attended to, D width, H query heads, G KV heads,
d head size, V vocabulary.
"""

from .attention import Attention, Cost, Dimensions, attend
from .cache import KVCache, LayerState, Span
from .check import check_model
from .config import CACHE_BITS, UNQUANTISED, Bits, ModelConfig, RopeScaling, with_attention
from .cost import (
    cache_bytes,
    cache_bytes_per_token,
    cache_elements_per_token,
    count_parameters,
    forward_flops,
    layer_costs,
    skeleton,
)
from .errors import ModelError
from .fast.kernels import keep_freed_memory
from .fast.loss import linear_cross_entropy
from .generate import Generation, Sampling
from .gpt import GPT
from .kinds import attention_class
from .kinds.grouped import GroupedAttention
from .layout import LayerSpec, Layout, default_kv_heads, divisors
from .rope import Rotation, rotate, rotation
