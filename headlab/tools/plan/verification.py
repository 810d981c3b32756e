"""Whether a config.json's cache is verified, only plausible, or not to be guessed at."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from headlab.errors import UserError

from .fields import ALIASES, USE_FLAGS, Fields

SIZES = {"num_hidden_layers", "num_attention_heads", "hidden_size"}
LLAMA = SIZES | {"num_key_value_heads", "head_dim"}
MISTRAL = LLAMA | {"sliding_window"}
WINDOWS = MISTRAL | {"layer_types"}
QWEN = WINDOWS | {"use_sliding_window", "max_window_layers"}
DEEPSEEK = SIZES | {"kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"}
GPT2 = {"n_layer", "n_head", "n_embd"}
# The tests run a model of each family here, with each of its keys set, and measure its cache.
VERIFIED: dict[str, set[str]] = {
    **dict.fromkeys(("llama", "gemma", "olmo2"), LLAMA),
    **dict.fromkeys(("mistral", "mixtral", "phi3"), MISTRAL),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3"), QWEN),
    **dict.fromkeys(("gemma2", "gpt_oss", "ministral"), WINDOWS),
    **dict.fromkeys(("gemma3_text", "cohere2"), WINDOWS | {"sliding_window_pattern"}),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), DEEPSEEK),
    "qwen3_moe": QWEN - {"layer_types"},
    "qwen3_5_text": LLAMA | {"layer_types", "full_attention_interval"},
    "smollm3": LLAMA,
    "gpt2": GPT2,
    "gpt_bigcode": GPT2 | {"multi_query"},
    "gpt_neox": SIZES,
    "falcon": SIZES | {"multi_query"},
    "llava": set(),  # these wrap a language model, which must be verified as well
    "gemma3": set(),
    "qwen3_5": set(),
}

# Every key that configs.py sizes a cache by.
CACHE_KEYS = {
    *set().union(*VERIFIED.values()),
    *(alias for key in WINDOWS for alias in ALIASES[key]),
    *("hybrid_override_pattern", "hybrid_layer_pattern", "block_types", "full_attention_interval"),
    *("attn_layer_period", "attn_layer_offset", "attn_layer_indices", "full_attn_idxs"),
    *("new_decoder_architecture", "multi_query_attention", "multi_query_group_num", "attn_type"),
    *("num_kv_shared_layers", "attention_chunk_size", "per_layer_config", "attention_k_eq_v"),
    *("global_head_dim", "num_global_key_value_heads", "swa_head_dim", "swa_v_head_dim"),
    *("swa_num_attention_heads", "swa_num_key_value_heads"),
}
# The other keys are judged by name. These are about something else.
UNRELATED = re.compile(
    r"mlp|moe|ffn|expert|intermediate|activation|rope|rotary|norm|bias|drop|scal(e|ing)|multiplier"
    r"|token|label|vocab|ngram|index(er)?_|mtp|vision|visual|audio|quantiz|^_|^ple_"
    r"|^(architectures|auto_map|task_specific_params)$"
)
# These show that the layers differ, which is no harm if the file also gives each layer's type.
MIXED_LAYERS = re.compile(
    r"mamba|ssm_|linear_(attn|attention|key|num|conv)|layer_group_size|hybrid_layer|every_n_layers"
    r"|window_pattern|local_attention|attention_types"
)
CHANGES_CACHE = re.compile(
    r"(^|[_.])(kv|use_cla|loops?|cycles)(_|$)|key_value|query_groups|window|compress|ut_steps"
    r"|cross_attention|shar(e|ed|ing)_(attention|attn|layers)"
)


def refuse_unread(fields: Fields, layers: int, types_given: bool) -> None:
    for key, value in unread(fields.given):
        per_layer = isinstance(value, list) and (
            len(value) >= layers or re.search("layer|block|attn|attention", key)
        )
        mixed = MIXED_LAYERS.search(key)
        if mixed and types_given:
            continue
        if mixed or per_layer or CHANGES_CACHE.search(key):
            raise UserError(
                f"{fields.source} sets {key!r:.100}, which can change the cache and which plan "
                f"does not read. {USE_FLAGS}, or remove the key if it has no effect"
            )


def unread(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if key == "per_layer_config" and isinstance(value, dict):
            for own in value.values():
                yield from unread(own if isinstance(own, dict) else {})
        elif value and not UNRELATED.search(key) and prefix + key not in CACHE_KEYS:
            if isinstance(value, dict):
                yield from unread(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value


def unverified_part(
    fields: Fields, wrappers: list[str], read: Callable[[Fields], object]
) -> str | None:
    """What no test holds to a real cache, or None. `read` gives the layers of a file."""
    for family in (*wrappers, fields.family):
        if family not in VERIFIED:
            return f"model_type {family!r:.100}" if family else "a file with no model_type"
    # A family's code ignores another's keys. Published files carry many that change nothing.
    untested = sorted((CACHE_KEYS - VERIFIED[fields.family]) & set(fields.given))
    with suppress(UserError):
        if read(fields.without(untested)) == read(fields):
            return None
    return f"{fields.family} with {', '.join(untested)}"
