"""The attention layers of any decoder, from its Hugging Face config.json."""

from dataclasses import replace
from typing import Any

import torch

from headlab.errors import UserError
from headlab.model import ModelConfig, ModelError, attention_class, with_attention
from headlab.pretrained.families import DELTA

from .families import FAMILIES, Family, count_non_attention, has_qkv_bias
from .fields import USE_FLAGS, Fields
from .limits import LIMITS
from .shape import Layer, Shape, grouped, latent, layout_notes, of_module
from .verification import refuse_unread, unverified_part

FULL, WINDOW, STATE = "full", "window", "state"
LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid", "*"), FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "local"), WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"), STATE),
    **dict.fromkeys("ME-", STATE),  # as hybrid_override_pattern spells them
}


def from_config(config: dict[str, Any], source: str) -> Shape:
    notes, wrappers = [], []
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(key), dict):
            wrappers.append(str(config.get("model_type") or ""))
            config = config[key]
            notes.append(f"Only the language model under {key} is counted.")
    encoder = "type_vocab_size" in config or "MaskedLM" in str(config.get("architectures"))
    bidirectional = config.get("use_bidirectional_attention") is True
    if (
        config.get("is_encoder_decoder")
        or bidirectional
        or (encoder and not config.get("is_decoder"))
    ):
        raise UserError(f"{source} is not a decoder-only model, and plan covers only those")
    if isinstance(config.get("attn_config"), dict):  # MPT and DBRX
        config = {**config["attn_config"], **config, "attn_config": None}
    if len(config) > LIMITS["keys"]:
        raise UserError(f"{source} has over {LIMITS['keys']:,} keys. Give a model's config.json")
    fields = Fields(config, source, nested=bool(wrappers))

    types = layer_types(fields)
    listed = fields.get("layer_types") or fields.get("full_attention_interval")
    refuse_unread(fields, len(types), types_given=STATE in types or bool(listed))
    if sharing := fields.optional("num_kv_shared_layers"):
        notes.append(f"The last {sharing} layers read the cache of earlier ones, and add none.")
    layers = read_layers(fields)
    if not layers:
        raise UserError(f"{source} has no attention layer, so it has no KV cache")
    if STATE in types and not family(fields).delta:
        notes.append(
            f"{types.count(STATE)} of {len(types)} layers have no attention. "
            "What state they keep does not grow with the context, and is not counted."
        )
    notes += layout_notes(layers, len(types))
    if any(layer.cost.window for layer in layers):
        notes.append("A runtime that does not trim them needs Cache/token × the context.")
    if fields.get("index_head_dim"):
        notes.append("The keys of the sparse attention's indexer are not counted.")
    if fields.get("quantization_config"):
        notes.append("The model is quantised, and its weights are sized here at --dtype.")
    try:
        non_attention = count_non_attention(fields, layers)
    except UserError as reason:
        non_attention = None
        notes.append(f"Parameters and FLOPs are not counted: {str(reason).split('. ')[0]}.")
    return Shape(
        tuple(layers),
        fields.optional("hidden_size"),
        has_qkv_bias(fields),
        fields.optional("max_position_embeddings") or None,
        non_attention,
        tuple(notes),
        unverified_part(fields, wrappers, read_layers),
    )


def read_layers(fields: Fields) -> list[Layer]:
    """Those that keep a cache of their own."""
    types = layer_types(fields)[: -fields.optional("num_kv_shared_layers") or None]
    linear = linear_layer(fields) if STATE in types and family(fields).delta else None
    layers = (
        linear if kind == STATE else read_layer(fields, i, kind) for i, kind in enumerate(types)
    )
    return [layer for layer in layers if layer]


def family(fields: Fields) -> Family:
    return FAMILIES.get(fields.family, Family())


def linear_layer(fields: Fields) -> Layer:
    """Counted by the module that an import builds."""
    sizes = {option: fields.number(key) for option, (key, _) in DELTA.items()}
    try:
        bare = ModelConfig(1, 1, 1, fields.number("hidden_size"), heads=1, head_dim=2)
        with torch.device("meta"):
            module = attention_class("delta")(with_attention(bare, "delta", **sizes), 0)
    except ModelError as error:
        raise UserError(f"{fields.source}: {error}. Correct the file") from None
    return of_module(module, "delta")


def layer_types(fields: Fields) -> list[str]:
    named = fields.sequence("layer_types") or fields.sequence("hybrid_override_pattern")
    if named:
        if unknown := [name for name in named if str(name) not in LAYER_TYPES]:
            raise UserError(
                f"{fields.source} has layers of type {unknown[0]!r:.100}, and plan does not "
                f"know what those cache. {USE_FLAGS}"
            )
        if fields.optional("num_hidden_layers") not in (0, len(named)):
            raise UserError(
                f"{fields.source} lists the types of {len(named)} layers, and has "
                f"{fields.number('num_hidden_layers')}. Correct one of the two"
            )
        return [LAYER_TYPES[name] for name in named]
    return [layer_type(fields, layer) for layer in range(fields.number("num_hidden_layers"))]


def layer_type(fields: Fields, layer: int) -> str:
    """For the files that give a rule in place of a list."""
    if period := fields.optional("attn_layer_period"):
        return FULL if layer % period == fields.optional("attn_layer_offset") else STATE
    if period := fields.optional("full_attention_interval"):
        return STATE if (layer + 1) % period else FULL
    if "attn_layer_indices" in fields.given or fields.get("full_attn_idxs"):
        listed = fields.sequence("attn_layer_indices") or fields.sequence("full_attn_idxs")
        return FULL if layer in list(listed) else STATE
    if cycle := fields.sequence("block_types"):
        return WINDOW if cycle[layer % len(cycle)] == "attention" else STATE
    if fields.get("hybrid_layer_pattern"):
        return WINDOW if fields.optional("hybrid_layer_pattern", layer) else FULL
    if fields.get("use_sliding_window") is False:
        return FULL
    if fields.get("use_sliding_window") and fields.family in ("qwen2", "qwen3"):
        return WINDOW if layer >= fields.optional("max_window_layers") else FULL
    if fields.get("use_sliding_window") and fields.family == "qwen2_moe":
        return WINDOW if layer % 2 == 0 and layer < fields.optional("max_window_layers") else FULL
    if isinstance(cycle := fields.get("sliding_window_pattern"), str) and cycle:  # as in LLLG
        return WINDOW if cycle[layer % len(cycle)] == "L" else FULL
    period = fields.optional("sliding_window_pattern")
    return FULL if period and (layer + 1) % period == 0 else WINDOW


def read_layer(fields: Fields, index: int, kind: str) -> Layer:
    fields = fields.overridden(overrides(fields, index, kind))
    width, heads = fields.optional("hidden_size"), fields.number("num_attention_heads", index)
    value_dim = fields.optional("v_head_dim")
    if latent_dim := fields.optional("kv_lora_rank"):  # its num_key_value_heads means nothing
        layer = latent(
            width,
            heads,
            fields.optional("qk_nope_head_dim") or fields.number("v_head_dim"),
            latent_dim,
            fields.optional("qk_rope_head_dim"),
            value_dim,
            fields.optional("q_lora_rank"),
        )
    else:
        head_dim = fields.optional("head_dim", index) or fields.number("hidden_size") // heads
        shared = kv_heads(fields, index) or heads
        if heads % shared or not head_dim:
            raise UserError(
                f"{fields.source}: {heads} heads of size {head_dim} cannot share {shared} KV "
                "heads. Correct the file"
            )
        layer = grouped(width, heads, shared, head_dim, has_qkv_bias(fields), value_dim)
        if family(fields).output_gate:
            layer = replace(layer, weights=layer.weights + width * heads * head_dim)
    if kind == FULL:
        return layer
    window = fields.optional("attention_chunk_size") or fields.optional("sliding_window", index)
    return layer.with_window(window or None)


def overrides(fields: Fields, index: int, kind: str) -> dict[str, Any]:
    """Where a layer's heads differ from the file's main ones."""
    if listed := fields.get("per_layer_config"):
        own: object = None
        if isinstance(listed, dict):
            spellings = (f"{index:0{digits}}" for digits in range(1, 5))
            own = next((listed[key] for key in spellings if key in listed), {})
        if not isinstance(own, dict):
            raise UserError(f"{fields.source}: per_layer_config must map layers to their settings")
        return own
    if kind == WINDOW:
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        found = {key: value for key in keys if (value := fields.get(f"swa_{key}"))}
        if fields.family == "mimo_v2_flash":
            found.setdefault("num_key_value_heads", 2 * fields.number("num_key_value_heads"))
        return found
    found = {"head_dim": fields.get("global_head_dim")}
    if fields.get("attention_k_eq_v") is not False:
        found["num_key_value_heads"] = fields.get("num_global_key_value_heads")
    return {key: value for key, value in found.items() if value}


def kv_heads(fields: Fields, layer: int) -> int:
    """0 where the file does not say, which means MHA."""
    if fields.get("multi_query_attention"):  # ChatGLM
        return fields.number("multi_query_group_num")
    # Falcon-7B sets multi_query and, in some copies, num_kv_heads = 71 too. Falcon-40B ignores it.
    if fields.get("multi_query") is not None and not fields.get("new_decoder_architecture"):
        return 1 if fields.get("multi_query") else 0
    if fields.get("attn_type") == "multiquery_attention":
        return 1
    return fields.optional("num_key_value_heads", layer)
