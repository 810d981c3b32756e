"""A config.json's values, whatever its family calls them."""

from collections.abc import Sequence
from typing import Any

from headlab.errors import UserError
from headlab.pretrained.families import DELTA

from .limits import LIMITS, check_limit

USE_FLAGS = "Describe the model with --layers, --heads, --kv-heads and --head-dim"
# By the name that Llama uses.
ALIASES = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "num_transformer_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads", "num_query_heads"),
    "num_key_value_heads": (
        "num_kv_heads",
        "n_kv_heads",
        "n_head_kv",
        "kv_n_heads",
        "num_query_groups",
    ),
    "hidden_size": ("n_embd", "n_embed", "d_model", "model_dim"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_hidden_size"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_context_length"),
    "sliding_window": ("sliding_window_size", "window_size", "attention_window_size"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "layer_types": ("layers_block_type", "attention_layers"),
}
GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 16}
GEMMA2 = GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "sliding_window_pattern": 2}
QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
DEEPSEEK = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
# What transformers assumes where a file is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"vocab_size": 32000},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "ministral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8},
    "gpt2": {"tie_word_embeddings": True, "attention_bias": True},
    "gpt_neox": {"attention_bias": True},
    "gpt_bigcode": {"multi_query": True},
    "gpt_oss": GEMMA2 | {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128},
    "falcon": {"multi_query": True, "tie_word_embeddings": True},
    "falcon_h1": {"full_attention_interval": 1},  # Mamba beside attention in every layer
    "qwen2": QWEN | {"num_key_value_heads": 32},
    "qwen2_moe": QWEN | {"num_key_value_heads": 16},
    "qwen3": QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": QWEN | {"num_key_value_heads": 4},
    "qwen3_5_text": {"num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4}
    | dict(DELTA.values()),
    "smollm3": {"tie_word_embeddings": True, "num_key_value_heads": 4},
    "deepseek_v2": DEEPSEEK,
    "deepseek_v3": DEEPSEEK,
    "gemma": GEMMA,
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2
    | {"sliding_window_pattern": 6, "vocab_size": 262208}
    | {"num_attention_heads": 8, "max_position_embeddings": 131072},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "llama4_text": {"sliding_window_pattern": 4},
}
# A multimodal model's file leaves out even these. In any other file their absence is a mistake.
SEVEN_B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
NESTED_DEFAULTS = {
    "llama": SEVEN_B | {"intermediate_size": 11008},
    "mistral": SEVEN_B | {"intermediate_size": 14336},
}


class Fields:
    def __init__(self, given: dict[str, Any], source: str, nested: bool = False) -> None:
        self.given, self.source, self.nested = given, source, nested
        self.family = str(given.get("model_type") or "")
        self.defaults = DEFAULTS.get(self.family, {})
        if nested:
            self.defaults = self.defaults | NESTED_DEFAULTS.get(self.family, {})

    def overridden(self, changes: dict[str, Any]) -> "Fields":
        return Fields(self.given | changes, self.source, self.nested)

    def without(self, keys: Sequence[str]) -> "Fields":
        kept = {key: value for key, value in self.given.items() if key not in keys}
        return Fields(kept, self.source, self.nested)

    def get(self, key: str) -> Any:
        """A null in the file stands: it is how a default, such as a window, is switched off."""
        found = [self.given[name] for name in (key, *ALIASES.get(key, ())) if name in self.given]
        return next((v for v in found if v is not None), None) if found else self.defaults.get(key)

    def sequence(self, key: str) -> Sequence[Any]:
        """A list, or a string with a letter per layer. Empty if it is not set."""
        value = self.get(key) or []
        if not isinstance(value, list | str) or len(value) > LIMITS["layers"]:
            raise UserError(
                f"{self.source}: {key} must be a list of at most {LIMITS['layers']:,} layers"
            )
        return value

    def optional(self, key: str, layer: int | None = None) -> int:
        """A count, or 0 if it is not set. A list gives one for each layer."""
        value = self.get(key)
        if isinstance(value, list) and layer is not None and layer < len(value):
            value = value[layer]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and (type(value) is not int or value < 0):
            raise UserError(f"{self.source}: {key} must be a whole number, not {value!r:.100}")
        check_limit(f"{self.source}: {key}", value or 0, key.rpartition("_")[2])
        return value or 0

    def number(self, key: str, layer: int | None = None) -> int:
        if value := self.optional(key, layer):
            return value
        raise UserError(f"{self.source} gives no {key}. {USE_FLAGS}, or add it to the file")
