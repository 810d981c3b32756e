"""What each of transformers' families calls its settings, and what its layers compute."""

from dataclasses import dataclass, field
from typing import Any

# Our field: their key, and what transformers assumes when the file leaves it out.
Fields = dict[str, tuple[str, Any]]
LLAMA: Fields = {
    "vocab_size": ("vocab_size", 32000),
    "context": ("max_position_embeddings", 2048),
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "mlp_width": ("intermediate_size", 11008),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "tie_embeddings": ("tie_word_embeddings", False),
    "rope_base": ("rope_theta", 10_000.0),
    "norm_eps": ("rms_norm_eps", 1e-6),
}
MISTRAL: Fields = {
    **LLAMA,
    "context": ("max_position_embeddings", 131072),
    "mlp_width": ("intermediate_size", 14336),
    "kv_heads": ("num_key_value_heads", 8),
}
QWEN2: Fields = {
    **LLAMA,
    "vocab_size": ("vocab_size", 151936),
    "context": ("max_position_embeddings", 32768),
    "mlp_width": ("intermediate_size", 22016),
    "kv_heads": ("num_key_value_heads", 32),
}
QWEN3: Fields = {**QWEN2, "head_dim": ("head_dim", 128)}
QWEN3_5: Fields = {
    **QWEN2,
    "vocab_size": ("vocab_size", 248320),
    "mlp_width": ("intermediate_size", 12288),
    "heads": ("num_attention_heads", 16),
    "kv_heads": ("num_key_value_heads", 4),
    "head_dim": ("head_dim", 256),
}
DELTA: Fields = {  # the options of its linear layers
    "value_heads": ("linear_num_value_heads", 32),
    "key_heads": ("linear_num_key_heads", 16),
    "key_dim": ("linear_key_head_dim", 128),
    "value_dim": ("linear_value_head_dim", 128),
    "conv_width": ("linear_conv_kernel_dim", 4),
}
DEEPSEEK: Fields = {
    **LLAMA,
    "vocab_size": ("vocab_size", 129280),
    "context": ("max_position_embeddings", 4096),
    "layers": ("num_hidden_layers", 61),
    "width": ("hidden_size", 7168),
    "mlp_width": ("intermediate_size", 18432),
    "heads": ("num_attention_heads", 128),
    "kv_heads": ("num_key_value_heads", 128),
    "head_dim": ("qk_nope_head_dim", 128),
    "latent_dim": ("kv_lora_rank", 512),
    "rope_dim": ("qk_rope_head_dim", 64),
}
GPT2: Fields = {
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "mlp_width": ("n_inner", None),
    "heads": ("n_head", 12),
    "tie_embeddings": ("tie_word_embeddings", True),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
}
ROPE_SCALING = {  # of the type llama3
    "factor": "factor",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}

# Their key: what any other value would mean, then the values that headlab computes, default first.
Fixed = dict[str, tuple[str, list[Any]]]
GPT2_FIXED: Fixed = {
    "activation_function": ("this activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]),
    "scale_attn_weights": ("unscaled attention", [True]),
    "scale_attn_by_inverse_layer_idx": ("attention scaled by depth", [False]),
    "add_cross_attention": ("cross-attention", [False]),
}
SILU: Fixed = {"hidden_act": ("this activation", ["silu", "swish"])}
LLAMA_FIXED: Fixed = {
    **SILU,
    "attention_bias": ("biases in Llama's block", [False, None]),
    "mlp_bias": ("biases in Llama's block", [False, None]),
}

# How a model can differ from a plain Llama.
FEATURES = {
    "gpt2": "GPT-2's block",
    "mla": "MLA",
    "delta": "DeltaNet layers",
    "window": "a window",
    "mix": "full layers between the windowed ones",
    "qk_norm": "QK-norm",
    "gate": "a gate",
    "qkv_bias": "biases on Q, K and V",
    "rope_scaling": "RoPE scaling",
    "rope_features": "partial RoPE",
}


@dataclass(frozen=True)
class Abilities:
    always: tuple[str, ...] = ()  # of FEATURES
    optional: tuple[str, ...] = ()

    def computes(self, features: set[str]) -> bool:
        return set(self.always) <= features <= {*self.always, *self.optional}


@dataclass(frozen=True)
class Family:
    architecture: str
    fields: Fields
    abilities: Abilities
    eos: int | None = None  # the default of eos_token_id
    fixed: Fixed = field(default_factory=LLAMA_FIXED.copy)
    window_switch: bool = False  # its window needs use_sliding_window, and spares the first layers
    gain_offset: float = 0.0  # its norms store the gain less this
    rope_share: float = 1.0  # the default of partial_rotary_factor


WINDOWS = ("window", "mix", "rope_scaling")
# An export takes the first that computes the model.
FAMILIES = {
    "gpt2": Family("GPT2LMHeadModel", GPT2, Abilities(("gpt2",)), 50256, GPT2_FIXED),
    "llama": Family("LlamaForCausalLM", LLAMA, Abilities((), ("rope_scaling",)), 2),
    "mistral": Family("MistralForCausalLM", MISTRAL, Abilities((), ("window", "rope_scaling")), 2),
    "ministral": Family("MinistralForCausalLM", MISTRAL, Abilities((), WINDOWS), 2),
    "qwen2": Family(
        "Qwen2ForCausalLM", QWEN2, Abilities(("qkv_bias",), WINDOWS), fixed=SILU, window_switch=True
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM", QWEN3, Abilities(("qk_norm",), WINDOWS), window_switch=True
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM",
        QWEN3_5,
        Abilities(("qk_norm", "gate"), ("delta", "rope_features", "rope_scaling")),
        gain_offset=1.0,
        rope_share=0.25,
    ),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", DEEPSEEK, Abilities(("mla",)), 1),
}
WRAPPERS = {"qwen3_5": "qwen3_5_text"}  # a multimodal model, and the family of its text_config
FULL, WINDOW, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # in layer_types
