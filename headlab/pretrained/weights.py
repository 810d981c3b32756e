"""One table of tensor names, read in both directions.

Each of their tensors is a choice of rows from one of ours. Export reads those rows, and import
writes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.model import GPT

# Their module: ours, then the parts of it that theirs holds. * is the layer.
LLAMA = {
    "model.embed_tokens": "embed",
    "model.layers.*.input_layernorm": "blocks.*.attn_norm",
    "model.layers.*.self_attn.o_proj": "blocks.*.attn.out",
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
}
LATENT = {
    "model.layers.*.self_attn.q_proj": "blocks.*.attn.qkv q q_rope",
    "model.layers.*.self_attn.kv_a_proj_with_mqa": "blocks.*.attn.qkv latent k_rope",
    "model.layers.*.self_attn.kv_a_layernorm": "blocks.*.attn.latent_norm",
    "model.layers.*.self_attn.kv_b_proj": "blocks.*.attn.expand k v",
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
TABLES = {
    ("llama", "grouped"): LLAMA | GROUPED,
    ("llama", "latent"): LLAMA | LATENT,
    ("gpt2", "grouped"): GPT2,
}


@dataclass(frozen=True)
class Link:
    ours: str
    rows: Tensor | slice
    transposed: bool  # GPT-2's matrices are stored (inputs, outputs)

    def read(self, weights: dict[str, Tensor]) -> Tensor:
        rows = weights[self.ours][self.rows]
        return rows.T if self.transposed else rows

    def write(self, weights: dict[str, Tensor], theirs: Tensor) -> None:
        weights[self.ours][self.rows] = (theirs.T if self.transposed else theirs).float()


def links(model: GPT, interleaved: bool) -> Iterator[tuple[str, Link]]:
    """Their name for each tensor. With `interleaved`, their RoPE pairs features 2i and 2i + 1."""
    config = model.config
    head = {} if config.tie_embeddings else {"lm_head": "head"}
    for theirs, entry in (TABLES[config.block, config.attention] | head).items():
        for layer in range(config.layers if "*" in theirs else 1):
            ours, *parts = entry.replace("*", str(layer)).split()
            rows = part_rows(model, ours, parts, interleaved) if parts else slice(None)
            for kind, _ in model.get_submodule(ours).named_parameters():
                name = f"{theirs.replace('*', str(layer))}.{kind}"
                yield name, Link(f"{ours}.{kind}", rows, ".c_" in name and kind == "weight")


def part_rows(model: GPT, module: str, parts: list[str], interleaved: bool) -> Tensor:
    sizes: dict[str, int] = vars(model.get_submodule(module))["parts"]
    rows = dict(zip(sizes, torch.arange(sum(sizes.values())).split([*sizes.values()]), strict=True))
    latent = model.config.attention == "latent"
    rotary = ("q_rope", "k_rope") if latent else ("q", "k")
    for part in rotary if interleaved else ():
        if part in parts:
            rows[part] = rows[part].view(-1, 2, model.config.rotary_dim // 2).mT.flatten()
    # Theirs lays out one head's parts together. The latent and its key are one head.
    heads = model.attentions[0].heads if latent and parts[0] in ("q", "k") else 1
    return torch.cat([rows[part].view(heads, -1) for part in parts], 1).flatten()


def cast(name: str, tensor: Tensor, dtype: str) -> Tensor:
    """As an export stores it."""
    if dtype not in DTYPES:
        raise UserError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    stored = tensor.to("cpu", DTYPES[dtype]).contiguous()
    if not stored.isfinite().all():
        if not tensor.isfinite().all():
            raise UserError(f"{name} holds NaN or infinity. Export an earlier checkpoint")
        raise UserError(
            f"{name} reaches {tensor.abs().max():.4g}, which overflows {dtype}. "
            f"Use --dtype {'bf16 or fp32' if dtype == 'fp16' else 'fp32'}"
        )
    return stored
