"""One table of tensor names, read in both directions.

Each of their tensors is a choice of rows from one of ours, or from two for a gated query. Export
reads those rows, and import writes them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headlab.model import GPT, Attention

# Their module or parameter: ours, then the parts of it that theirs holds. * is the layer.
# A row is skipped where the model has no such weight.
LLAMA = {
    "model.embed_tokens": "embed",
    "model.layers.*.input_layernorm": "blocks.*.attn_norm",
    "model.layers.*.post_attention_layernorm": "blocks.*.mlp_norm",
    "model.layers.*.mlp.gate_proj": "blocks.*.mlp.up gate",
    "model.layers.*.mlp.up_proj": "blocks.*.mlp.up up",
    "model.layers.*.mlp.down_proj": "blocks.*.mlp.down",
    "model.norm": "norm",
    "lm_head": "head",
}
GROUPED = {
    "model.layers.*.self_attn.q_proj": "blocks.*.attn.qkv q",
    "model.layers.*.self_attn.k_proj": "blocks.*.attn.qkv k",
    "model.layers.*.self_attn.v_proj": "blocks.*.attn.qkv v",
    "model.layers.*.self_attn.o_proj": "blocks.*.attn.out",
    "model.layers.*.self_attn.q_norm": "blocks.*.attn.q_norm",
    "model.layers.*.self_attn.k_norm": "blocks.*.attn.k_norm",
}
DELTA = {
    "model.layers.*.linear_attn.in_proj_qkv": "blocks.*.attn.qkv",
    "model.layers.*.linear_attn.in_proj_z": "blocks.*.attn.gate",
    "model.layers.*.linear_attn.in_proj_b": "blocks.*.attn.beta",
    "model.layers.*.linear_attn.in_proj_a": "blocks.*.attn.step",
    "model.layers.*.linear_attn.conv1d": "blocks.*.attn.conv",
    "model.layers.*.linear_attn.A_log": "blocks.*.attn.log_rate",
    "model.layers.*.linear_attn.dt_bias": "blocks.*.attn.step_bias",
    "model.layers.*.linear_attn.norm": "blocks.*.attn.norm",
    "model.layers.*.linear_attn.out_proj": "blocks.*.attn.out",
}
LATENT = {
    "model.layers.*.self_attn.q_proj": "blocks.*.attn.qkv q q_rope",
    "model.layers.*.self_attn.kv_a_proj_with_mqa": "blocks.*.attn.qkv latent k_rope",
    "model.layers.*.self_attn.kv_a_layernorm": "blocks.*.attn.latent_norm",
    "model.layers.*.self_attn.kv_b_proj": "blocks.*.attn.expand k v",
    "model.layers.*.self_attn.o_proj": "blocks.*.attn.out",
}
GPT2 = {
    "transformer.wte": "embed",
    "transformer.wpe": "embed_positions",
    "transformer.h.*.ln_1": "blocks.*.attn_norm",
    "transformer.h.*.attn.c_attn": "blocks.*.attn.qkv",
    "transformer.h.*.attn.c_proj": "blocks.*.attn.out",
    "transformer.h.*.ln_2": "blocks.*.mlp_norm",
    "transformer.h.*.mlp.c_fc": "blocks.*.mlp.up",
    "transformer.h.*.mlp.c_proj": "blocks.*.mlp.down",
    "transformer.ln_f": "norm",
    "lm_head": "head",
}
ATTENTION = {"grouped": GROUPED, "latent": LATENT, "delta": DELTA}


class Link(NamedTuple):
    ours: str
    rows: Any = ...  # indices, or all
    transposed: bool = False  # GPT-2's matrices are stored (inputs, outputs)
    offset: int = 0  # theirs is ours less this
    gate: str | None = None  # ours, whose rows follow those of each head's query in theirs
    heads: int = 0

    def read(self, weights: dict[str, Tensor]) -> Tensor:
        rows = weights[self.ours][self.rows]
        if self.gate:
            parts = [part.view(self.heads, -1) for part in (rows, weights[self.gate])]
            return torch.cat(parts, 1).view(-1, rows.size(1))
        if self.offset:
            return rows.float() - self.offset
        return rows.t() if self.transposed else rows

    def write(self, weights: dict[str, Tensor], theirs: Tensor) -> None:
        rows = (theirs.t() if self.transposed else theirs).type_as(weights[self.ours])
        if self.gate:
            rows, gate = rows.view(self.heads, 2, -1, rows.size(1)).transpose(0, 1).flatten(1, 2)
            weights[self.gate].copy_(gate)
        weights[self.ours][self.rows] = rows + self.offset if self.offset else rows


def links(model: GPT, model_type: str, interleaved: bool) -> dict[str, Link]:
    """By their name. With `interleaved`, their RoPE pairs features 2i and 2i + 1."""
    if model_type == "headlab":
        return {f"model.{name}": Link(name) for name in model.state_dict()}
    parameters, found = dict(model.named_parameters()), {}
    for layer, attention in enumerate(model.attentions):
        table = GPT2 if model.config.block == "gpt2" else LLAMA | ATTENTION[attention.kind]
        for theirs, entry in table.items():
            theirs = theirs.replace("*", str(layer))
            ours, *parts = entry.replace("*", str(layer)).split()
            rows: Any = ...
            if parts:
                rows = part_rows(attention, model.get_submodule(ours).parts, parts, interleaved)
            # Qwen3.5's norms store the gain less 1, but for DeltaNet's own.
            gain = ours.endswith("norm") and "linear_attn" not in theirs
            offset = int(gain and model_type == "qwen3_5_text")
            gate = f"blocks.{layer}.attn.gate.weight" if parts == ["q"] and attention.gate else None
            for suffix in "", ".weight", ".bias":
                if ours + suffix in parameters:
                    found[theirs + suffix] = Link(
                        ours + suffix, rows, ".c_" in theirs, offset, gate, attention.heads
                    )
    return found


def part_rows(attention: Attention, sizes: Any, parts: list[str], interleaved: bool) -> Tensor:
    """The rows of these parts, in a matrix whose parts have `sizes`, in the order of theirs."""
    rows = dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))
    latent = attention.kind == "latent"
    for part in parts:
        if interleaved and part in (("q_rope", "k_rope") if latent else ("q", "k")):
            rows[part] = rows[part].view(-1, 2, attention.rotary_dim // 2).mT.flatten()
    # Theirs lays out one head's parts together. The latent and its key are one head.
    heads = attention.heads if parts[0] in ("q", "k") and latent else 1
    return torch.cat([rows[part].view(heads, -1) for part in parts], 1).flatten()
