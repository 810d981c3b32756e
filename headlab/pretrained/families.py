"""The families of transformers that headlab computes, and their names for its settings.

Defaults and older spellings are not here: transformers' own config classes supply them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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

# Their key: what any other value would mean, and the values that headlab computes.
FIXED: dict[str, tuple[str, list[Any]]] = {
    "activation_function": ("this activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]),
    "hidden_act": ("this activation", ["silu", "swish"]),
    "scale_attn_weights": ("unscaled attention", [True]),
    "scale_attn_by_inverse_layer_idx": ("attention scaled by depth", [False]),
    "add_cross_attention": ("cross-attention", [False]),
    "attention_bias": ("biases in Llama's block", [False]),
    "mlp_bias": ("biases in Llama's block", [False]),
}
FIXED_IN_ALL: dict[str, tuple[str, list[Any]]] = {
    "is_causal": ("attention that is not causal", [True]),
    "use_bidirectional_attention": ("attention that is not causal", [False]),
    "quantization_config": ("quantised weights", []),
    "quantization": ("quantised weights", []),
    "auto_map": ("custom model code", []),
    "pruned_heads": ("pruned heads", []),
}

# How a model can differ from a plain Llama.
FEATURES = {
    "gpt2": "GPT-2's block",
    "mla": "MLA",
    "delta": "DeltaNet layers",
    "window": "a window",
    "mix": "full layers between the windowed ones",
    "nope": "layers without RoPE",
    "qk_norm": "QK-norm",
    "gate": "a gate",
    "qkv_bias": "biases on Q, K and V",
    "rope_scaling": "RoPE scaling",
    "rope_features": "partial RoPE",
}


@dataclass(frozen=True)
class Family:
    always: tuple[str, ...] = ()  # of FEATURES
    optional: tuple[str, ...] = ()
    architecture: str = ""  # its class in transformers
    gain_offset: float = 0.0  # its norms store the gain less this

    def computes(self, features: set[str]) -> bool:
        return set(self.always) <= features <= {*self.always, *self.optional}


WINDOWS = ("window", "mix", "rope_scaling")
# By model_type. An export takes the first that computes the model.
FAMILIES = {
    "gpt2": Family(("gpt2",), (), "GPT2LMHeadModel"),
    "llama": Family((), ("rope_scaling",), "LlamaForCausalLM"),
    "mistral": Family((), ("window", "rope_scaling"), "MistralForCausalLM"),
    "ministral": Family((), WINDOWS, "MinistralForCausalLM"),
    "qwen2": Family(("qkv_bias",), WINDOWS, "Qwen2ForCausalLM"),
    "qwen3": Family(("qk_norm",), WINDOWS, "Qwen3ForCausalLM"),
    "smollm3": Family((), ("nope", *WINDOWS), "SmolLM3ForCausalLM"),
    "qwen3_5_text": Family(
        ("qk_norm", "gate"), ("delta", "rope_features", "rope_scaling"), "Qwen3_5ForCausalLM", 1.0
    ),
    "deepseek_v3": Family(("mla",), (), "DeepseekV3ForCausalLM"),
}


def delta_sizes(heads: int, head_dim: int, options: Mapping[str, Any]) -> dict[str, Any]:
    """A DeltaNet layer's options, with the defaults filled in."""
    usual = {"value_heads": heads, "key_heads": options.get("value_heads", heads)}
    return usual | {"key_dim": head_dim, "value_dim": head_dim, "conv_width": 4} | dict(options)
