"""One file that llama.cpp runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig

from .configs import uniform
from .gguf_vocabulary import add_vocabulary
from .weights import cast, links

FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16", "bf16": "MOSTLY_BF16"}


def export_gguf(model: GPT, tokenizer: Tokenizer, path: Path, dtype: str = "fp32") -> None:
    """Write a new file. A failure leaves none."""
    try:
        import gguf
    except ImportError:
        raise UserError("GGUF export needs the gguf package: pip install gguf") from None
    if path.exists():
        raise UserError(f"{path} already exists. Give a new file")
    config = uniform(model.config)
    if config.block == "gpt2" and (
        config.kind == "mla" or config.heads * config.head_dim != config.width
    ):
        raise UserError(
            "llama.cpp's GPT-2 has only MHA, GQA and MQA with heads × head_dim = width. This model "
            f"has GPT-2's block with {config.kind.upper()}, {config.heads} heads of "
            f"{config.head_dim} and width {config.width}. The default block exports in any shape"
        )
    family = "deepseek2" if config.kind == "mla" else config.block
    writer = gguf.GGUFWriter(None, family)
    writer.add_name(path.stem.encode(errors="replace").decode())
    add_shape(writer, replace(config, vocab_size=tokenizer.vocab_size))
    add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.layers)
    for name, tensor in arranged(model, tokenizer.vocab_size).items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        # llama.cpp takes only matrices in 16 bits, and not that of the positions.
        is_matrix = tensor.dim() > 1 and "wpe" not in name
        stored = cast(name, tensor, dtype if is_matrix else "fp32")
        if stored.dtype == torch.bfloat16:  # which NumPy lacks
            bits = stored.view(torch.int16).numpy()
            writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(theirs, stored.numpy())
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    write(writer, path)


def add_shape(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads or 1)
    if config.block == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_rope_dimension_count(config.rotary_dim)
    # These two are what the cache holds for a head.
    writer.add_key_length((config.latent_dim or config.head_dim) + (config.rope_dim or 0))
    writer.add_value_length(config.latent_dim or config.head_dim)
    if config.kind == "mla":
        writer.add_key_length_mla(config.head_dim + config.rotary_dim)
        writer.add_value_length_mla(config.head_dim)
        writer.add_kv_lora_rank(config.latent_dim)
        writer.add_q_lora_rank(0)
        writer.add_leading_dense_block_count(config.layers)
        writer.add_expert_feed_forward_length(config.mlp_width)  # required, though unused
        writer.add_expert_shared_count(0)
        writer.add_expert_weights_scale(1.0)


def arranged(model: GPT, vocab_size: int) -> dict[str, Tensor]:
    """Tensors in llama.cpp's layout under transformers' names, which the gguf package maps."""
    config, ours = model.config, model.state_dict()
    tensors = {}
    for name, link in links(model, interleaved=True):
        tensor = ours[link.ours][link.rows]
        if link.ours in ("embed.weight", "head.weight"):
            tensor = tensor[:vocab_size]  # or padding could be drawn
        if "kv_a_proj" in name:
            # llama.cpp has one epsilon for all norms. Scaling the latent by s divides it by s².
            eps = vars(model.get_submodule("blocks.0.attn.latent_norm"))["eps"]
            tensor[: config.latent_dim] *= (config.norm_eps / eps) ** 0.5
        if "kv_b_proj" in name:  # in the absorbed form
            k, v = tensor.view(-1, 2, config.head_dim, tensor.size(1)).unbind(1)  # (H, d, c)
            tensors[name.replace("kv_b", "k_b")], tensors[name.replace("kv_b", "v_b")] = k.mT, v
        else:
            tensors[name] = tensor
    return tensors


def write(writer: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # the writer wants a path, not an open file
    try:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        partial.replace(path)
    except OSError as error:
        raise OSError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
