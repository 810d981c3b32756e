"""A config.json's values, whatever its family calls them."""

from collections.abc import Mapping
from typing import Any

from headlab.errors import UserError

# By the name that Llama uses.
ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads", "num_query_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv", "kv_n_heads"),
    "hidden_size": ("n_embd", "n_embed", "d_model", "model_dim"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_context_length"),
    "sliding_window": ("sliding_window_size", "window_size", "attention_window_size"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "layer_types": ("layers_block_type", "attention_layers"),
}
GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
# What transformers assumes where a file is silent, as the files of multimodal models often are.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000},
    "gpt2": {"tie_word_embeddings": True, "attention_bias": True},
    "gpt_neox": {"attention_bias": True},
    "gpt_bigcode": {"multi_query": True},
    "falcon": {"multi_query": True, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128},
    "smollm3": {"tie_word_embeddings": True},
    "gemma": GEMMA,
    "gemma2": GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": GEMMA
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "vocab_size": 262208}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072},
    "cohere2": {"sliding_window_pattern": 4},
    "llama4_text": {"sliding_window_pattern": 4},
}


class Fields:
    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.family = str(values.get("model_type", ""))
        self.values = DEFAULTS.get(self.family, {}) | dict(values)
        self.source = source

    def get(self, key: str) -> Any:
        found = (self.values.get(name) for name in (key, *ALIASES.get(key, ())))
        return next((value for value in found if value is not None), None)

    def optional(self, key: str, layer: int | None = None) -> int:
        """A count, or 0 if it is not set. A list gives one for each layer."""
        value = self.get(key)
        if isinstance(value, list) and layer is not None and layer < len(value):
            value = value[layer]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and (type(value) is not int or value < 0):
            raise UserError(f"{self.source}: {key} must be a whole number, not {value!r}")
        return value or 0

    def number(self, key: str, layer: int | None = None) -> int:
        if value := self.optional(key, layer):
            return value
        raise UserError(
            f"{self.source} gives no {key}. Add it to the file, or describe the model with "
            "--layers, --heads, --kv-heads and --head-dim"
        )
