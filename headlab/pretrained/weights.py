"""One table of tensor names, read in both directions.

Each of their tensors is a choice of rows from one of ours, or from two for a gated query. Export
reads those rows, and import writes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headlab.model import GPT

# Their module or parameter: ours, then the parts of it that theirs holds. * is the layer.
LLAMA = {
    "model.embed_tokens": "embed",
    "model.layers.*.input_layernorm": "blocks.*.attn_norm",
    "model.layers.*.post_attention_layernorm": "blocks.*.mlp_norm",
    "model.layers.*.mlp.gate_proj": "blocks.*.mlp.up gate",
    "model.layers.*.mlp.up_proj": "blocks.*.mlp.up up",
    "model.layers.*.mlp.down_proj": "blocks.*.mlp.down",
    "model.norm": "norm",
}
GROUPED = {
    "model.layers.*.self_attn.q_proj": "blocks.*.attn.qkv q",
    "model.layers.*.self_attn.k_proj": "blocks.*.attn.qkv k",
    "model.layers.*.self_attn.v_proj": "blocks.*.attn.qkv v",
    "model.layers.*.self_attn.o_proj": "blocks.*.attn.out",
}
QK_NORM = {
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
}
ATTENTION = {"grouped": GROUPED, "latent": LATENT, "delta": DELTA}


@dataclass(frozen=True)
class Link:
    ours: str
    rows: Tensor | slice
    transposed: bool = False  # GPT-2's matrices are stored (inputs, outputs)
    offset: float = 0.0  # theirs is ours less this
    gate: str | None = None  # ours, whose rows follow those of each head's query in theirs
    heads: int = 1

    def read(self, weights: dict[str, Tensor]) -> Tensor:
        rows = weights[self.ours][self.rows]
        if self.gate:
            parts = [part.view(self.heads, -1) for part in (rows, weights[self.gate])]
            return torch.cat(parts, 1).view(-1, rows.size(1))
        if self.offset:
            return rows.float() - self.offset
        return rows.T if self.transposed else rows

    def write(self, weights: dict[str, Tensor], theirs: Tensor) -> None:
        rows = (theirs.T if self.transposed else theirs).float()
        if self.gate:
            rows, gate = rows.view(self.heads, 2, -1, rows.size(1)).transpose(0, 1).flatten(1, 2)
            weights[self.gate].copy_(gate)
        weights[self.ours][self.rows] = rows + self.offset if self.offset else rows


def entries(model: GPT) -> Iterator[tuple[str, str]]:
    """The tables' rows for this model, with the layers filled in."""
    config = model.config
    block = GPT2 if config.block == "gpt2" else LLAMA
    head = {} if config.tie_embeddings else {"lm_head": "head"}
    yield from ((theirs, ours) for theirs, ours in (block | head).items() if "*" not in theirs)
    for layer, attention in enumerate(model.attentions):
        table = block if block is GPT2 else block | ATTENTION[attention.kind]
        for theirs, ours in (table | QK_NORM if hasattr(attention, "q_norm") else table).items():
            if "*" in theirs:
                yield theirs.replace("*", str(layer)), ours.replace("*", str(layer))


def links(model: GPT, interleaved: bool, gain_offset: float = 0.0) -> Iterator[tuple[str, Link]]:
    """Their name for each tensor. With `interleaved`, their RoPE pairs features 2i and 2i + 1."""
    parameters = dict(model.named_parameters())
    for theirs, entry in entries(model):
        ours, *parts = entry.split()
        rows = part_rows(model, ours, parts, interleaved) if parts else slice(None)
        if ours in parameters:
            yield theirs, Link(ours, rows)
        elif parts == ["q"] and (gate := ours.replace("qkv", "gate.weight")) in parameters:
            heads = len(parameters[gate]) // model.config.head_dim
            yield f"{theirs}.weight", Link(f"{ours}.weight", rows, gate=gate, heads=heads)
        else:
            # DeltaNet's own norm stores the plain gain in every family.
            offset = gain_offset if ours.endswith("norm") and "linear_attn" not in theirs else 0.0
            for kind, _ in model.get_submodule(ours).named_parameters():
                transposed = ".c_" in theirs and kind == "weight"
                yield f"{theirs}.{kind}", Link(f"{ours}.{kind}", rows, transposed, offset)


def part_rows(model: GPT, module: str, parts: list[str], interleaved: bool) -> Tensor:
    sizes: dict[str, int] = vars(model.get_submodule(module))["parts"]
    rows = dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))
    latent = "latent" in model.config.kinds
    rotary = ("q_rope", "k_rope") if latent else ("q", "k")
    for part in rotary if interleaved else ():
        if part in parts:
            rows[part] = rows[part].view(-1, 2, model.attentions[0].rotary_dim // 2).mT.flatten()
    # Theirs lays out one head's parts together. The latent and its key are one head.
    heads = model.attentions[0].heads if latent and parts[0] in ("q", "k") else 1
    return torch.cat([rows[part].view(heads, -1) for part in parts], 1).flatten()
