"""The families of transformers that headlab computes, and their names for its settings.

Defaults and older spellings are not here: transformers' own config classes supply them.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

Settings = dict[str, Any]

# Our name: theirs.
SIZES = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
GPT2_SIZES = {
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "layers": "n_layer",
    "width": "n_embd",
    "mlp_width": "n_inner",
    "heads": "n_head",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
}
DELTA = {
    "value_heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
LATENT = {"latent_dim": "kv_lora_rank", "rope_dim": "qk_rope_head_dim"}
ROPE_SCALING = {  # of the type llama3
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # in layer_types

# Their key: what any other value would mean, then the values that headlab computes.
FIXED: Settings = {
    "activation_function": ("this activation", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "hidden_act": ("this activation", "silu", "swish"),
    "scale_attn_weights": ("unscaled attention", True),
    "scale_attn_by_inverse_layer_idx": ("attention scaled by depth", False),
    "add_cross_attention": ("cross-attention", False),
    "attention_bias": ("biases in Llama's block", False),
    "mlp_bias": ("biases in Llama's block", False),
    "q_lora_rank": ("compressed queries",),
}
FIXED_IN_ALL: Settings = {
    "is_causal": ("attention that is not causal", True),
    "use_bidirectional_attention": ("attention that is not causal", False),
    "quantization_config": ("quantised weights",),
    "quantization": ("quantised weights",),
    "auto_map": ("custom model code",),
    "pruned_heads": ("pruned heads",),
}


class Family(NamedTuple):
    """How it differs from a plain Llama, in features named after our settings.

    `gpt2` is that block, and `full_every` is any mix of windowed and full layers.
    """

    always: Collection[str] = ()
    optional: Collection[str] = ()


WINDOWS = "window", "full_every", "rope_scaling"
# By model_type. An export takes the first that computes the model.
FAMILIES = {
    "gpt2": Family(["gpt2"]),
    "llama": Family([], ["rope_scaling"]),
    "mistral": Family([], ["window", "rope_scaling"]),
    "ministral": Family([], WINDOWS),
    "qwen2": Family(["qkv_bias"], WINDOWS),
    "qwen3": Family(["qk_norm"], WINDOWS),
    "smollm3": Family([], ["nope", *WINDOWS]),
    "qwen3_5_text": Family(["qk_norm", "gate"], ["delta", "rope_features", "rope_scaling"]),
    "deepseek_v3": Family(["mla"]),
}


def delta_sizes(heads: int, head_dim: int, options: Mapping[str, int]) -> Settings:
    """A DeltaNet layer's options, with the defaults filled in."""
    usual = {"value_heads": heads, "key_heads": options.get("value_heads", heads)}
    return {**usual, "key_dim": head_dim, "value_dim": head_dim, "conv_width": 4, **options}
