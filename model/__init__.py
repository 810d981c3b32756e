"""A causal decoder in plain PyTorch. Read config.py, attention.py, cache.py, gpt.py, generate.py.

Shapes: B batch, T new tokens, S tokens attended to, D width, H query heads, G KV heads,
d head size, V vocabulary.
"""

from . import (
    delta as delta,  # registers Gated DeltaNet
    latent as latent,  # registers MLA
    lowrank as lowrank,  # registers the linear latent
)
from .attention import (
    Attention,
    Cost,
    GroupedAttention,
    attend,
    attention_class as attention_class,
    with_attention,
)
from .cache import KVCache, LayerState, Span
from .config import (
    BUILT_IN as BUILT_IN,
    CACHE_BITS as CACHE_BITS,
    UNQUANTISED as UNQUANTISED,
    Bits as Bits,
    LayerSpec,
    ModelConfig,
    ModelError,
    RopeScaling,
    default_kv_heads,
    default_latent_sizes,
    divisors,
)
from .cost import (
    cache_bytes,
    cache_bytes_per_token,
    cache_elements_per_token,
    count_parameters,
    forward_flops,
    layer_costs,
    match_mha_parameters,
    skeleton as skeleton,
)
from .generate import Generation, Sampling
from .gpt import GPT
from .kernels import keep_freed_memory
from .layout import Layout as Layout
from .loss import linear_cross_entropy as linear_cross_entropy
from .lowrank import Ranks as Ranks
from .quantise import (
    BLOCK as BLOCK,
    TRIES as TRIES,
    Codec as Codec,
    Packed as Packed,
    mixing as mixing,
    row_bytes as row_bytes,
)
from .rope import Rotation as Rotation, rotate as rotate, rotation as rotation

__all__ = [
    "GPT",
    "Attention",
    "Cost",
    "Generation",
    "GroupedAttention",
    "KVCache",
    "LayerSpec",
    "LayerState",
    "ModelConfig",
    "ModelError",
    "RopeScaling",
    "Sampling",
    "Span",
    "attend",
    "cache_bytes",
    "cache_bytes_per_token",
    "cache_elements_per_token",
    "count_parameters",
    "default_kv_heads",
    "default_latent_sizes",
    "divisors",
    "forward_flops",
    "keep_freed_memory",
    "layer_costs",
    "match_mha_parameters",
    "with_attention",
]
