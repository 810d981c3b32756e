"""The parameters outside attention, for the families whose blocks are known.

A config.json does not say how a block is built, so other families are not counted at all. The
tests hold each family here to the exact count of its transformers model.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from headlab.errors import UserError

from .fields import Fields
from .shape import Layer, Parameters


@dataclass(frozen=True)
class Family:
    norms: int = 2  # in each block
    gated: bool = True  # Llama's block; if not, GPT-2's, with LayerNorm and two MLP matrices
    head_norms: bool = False  # on queries and keys
    output_gate: bool = False  # on the heads of softmax layers
    delta: bool = False  # its layers without attention are Gated DeltaNet


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3", "smollm3", "gemma"), Family()),
    **dict.fromkeys(("qwen2", "qwen2_moe", "deepseek_v2", "deepseek_v3"), Family()),
    **dict.fromkeys(("qwen3", "qwen3_moe"), Family(head_norms=True)),
    **dict.fromkeys(("gpt2", "gpt_neox", "falcon"), Family(gated=False)),
    "ministral": Family(),
    "qwen3_5_text": Family(head_norms=True, output_gate=True, delta=True),
    "gemma2": Family(norms=4),
    "gemma3_text": Family(norms=4, head_norms=True),
}


def has_qkv_bias(fields: Fields) -> bool:
    if fields.family in ("qwen2", "qwen2_moe"):
        return fields.get("qkv_bias") is not False
    return bool(fields.get("bias" if fields.family == "falcon" else "attention_bias"))


def count_non_attention(fields: Fields, layers: Sequence[Layer]) -> Parameters:
    if fields.family not in FAMILIES:
        raise UserError(f"the block of model_type {fields.family or None!r} is not known")
    family, width = FAMILIES[fields.family], fields.number("hidden_size")
    norm = width if family.gated else 2 * width
    output = fields.number("vocab_size") * width
    params = output * (1 if fields.get("tie_word_embeddings") else 2) + norm
    if fields.family == "gpt2":
        params += fields.number("max_position_embeddings") * width
    multiplied, idle = output, 0
    for index, layer in enumerate(layers):
        block = experts(fields, index) or dense(fields, family)
        params += block.params + norm * norms(fields, family)
        params += 2 * layer.head_dim * (family.head_norms and layer.kind != "delta")
        params += width * (has_qkv_bias(fields) and not fields.family.startswith("qwen2"))
        multiplied += block.multiplied
        idle += block.idle
    return Parameters(params, multiplied, idle)


def norms(fields: Fields, family: Family) -> int:
    if fields.family != "falcon" or fields.get("parallel_attn") is False:
        return family.norms
    default = 2 if fields.get("new_decoder_architecture") else 1
    return fields.optional("num_ln_in_parallel_attn") or default


def dense(fields: Fields, family: Family) -> Parameters:
    width = fields.number("hidden_size")
    if family.gated:
        inner, bias = 2 * fields.number("intermediate_size"), fields.get("mlp_bias")
        weights = width * inner * 3 // 2
    else:
        inner = fields.optional("intermediate_size") or 4 * width
        bias = fields.family != "falcon" or fields.get("bias")
        weights = 2 * width * inner
    return Parameters(weights + (inner + width if bias else 0), weights)


def experts(fields: Fields, layer: int) -> Parameters | None:
    """None for a dense layer."""
    if fields.family not in ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3"):
        return None
    if (
        not fields.optional("num_experts")
        or layer < fields.optional("first_k_dense_replace")
        or layer in list(fields.sequence("mlp_only_layers"))
        or (layer + 1) % (fields.optional("decoder_sparse_step") or 1)
    ):
        return None
    width, routed = fields.number("hidden_size"), fields.number("num_experts")
    key = "intermediate_size" if fields.family == "mixtral" else "moe_intermediate_size"
    expert = 3 * width * fields.number(key)
    params = routed * (expert + width) + fields.optional("n_shared_experts") * expert
    if fields.family == "qwen2_moe":  # one shared expert, with a gate of its own
        params += 3 * width * fields.number("shared_expert_intermediate_size") + width
    idle = (routed - fields.number("num_experts_per_tok")) * expert
    return Parameters(params, params - idle, idle)
