"""One file that llama.cpp runs."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, rotation
from headlab.model.kinds.latent import LATENT_NORM_EPS
from headlab.pretrained.families import FULL, WINDOW, Family

from .gguf_vocabulary import add_vocabulary
from .layers import Layers, describe_layers
from .tensors import cast, their_tensors

FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16", "bf16": "MOSTLY_BF16"}
# llama.cpp's llama and qwen3 ignore a window. With dense layers and none of their optional tensors,
# mimo2 and step35 are the same blocks with one. Those that have two kinds of cache abort unless
# both are used. qwen2 is llama with biases, for fewer head sizes.
ARCHITECTURES = {
    "gpt2": Family(("gpt2",)),
    "llama": Family((), ("qkv_bias", "rope_scaling")),
    "mimo2": Family(("window", "mix")),
    "qwen3": Family(("qk_norm",)),
    "step35": Family(("window", "mix", "qk_norm")),
    "qwen35": Family(("delta", "qk_norm", "gate"), ("rope_features",)),
    "deepseek2": Family(("mla",)),
}
INTERLEAVED = ("llama", "deepseek2")
CACHE_TYPES = {"q4_0": 4, "q5_0": 5, "q8_0": 8, "f16": 16}  # bits, besides a scale for each 32


def export_gguf(model: GPT, tokenizer: Tokenizer, path: Path, dtype: str = "fp32") -> None:
    """Write a new file. A failure leaves none."""
    try:
        import gguf
    except ImportError:
        raise UserError("GGUF export needs the gguf package: pip install gguf") from None
    if path.exists():
        raise UserError(f"{path} already exists. Give a new file")
    layers = describe_layers(model.config)
    config, family = layers.config, layers.choose("llama.cpp", ARCHITECTURES)
    writer = gguf.GGUFWriter(None, family)
    writer.add_name(path.stem.encode(errors="replace").decode())
    add_shape(writer, replace(config, vocab_size=tokenizer.vocab_size))
    tensors = arranged(model, tokenizer.vocab_size, family)
    if family == "deepseek2":
        add_mla(writer, config, **layers.sizes)
        tensors = absorbed(tensors, config)
    elif family != "gpt2":
        # step35 halves this in its full layers.
        writer.add_rope_dimension_count(config.rotary_dim * (2 if family == "step35" else 1))
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    if layers.window:
        add_windows(writer, config, layers)
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])  # never tied
    if family == "qwen35":
        add_hybrid(writer, config, layers)
        tensors = dict(as_qwen35(name, tensor, layers.sizes) for name, tensor in tensors.items())
    if config.rope_scaling:
        writer.add_tensor("rope_freqs.weight", rope_divisors(config).numpy())
    add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.layers)
    for name, tensor in tensors.items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        # llama.cpp takes only matrices in 16 bits, and not those of positions or convolutions.
        is_matrix = tensor.dim() > 1 and "wpe" not in name and "conv1d" not in name
        stored = cast(name, tensor, dtype if is_matrix else "fp32")
        if stored.dtype == torch.bfloat16:  # which NumPy lacks
            bits = stored.view(torch.int16).numpy()
            writer.add_tensor(theirs, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(theirs, stored.numpy())
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    write(writer, path)


def cache_flags(model: GPT) -> list[str]:
    """llama.cpp's nearest to a quantised cache, if any. It has one type for K and one for V."""
    config = model.config
    costs = [cost for layer in model.attentions if (cost := layer.cost()).per_token]
    if not any(cost.bits for cost in costs) or config.head_dim % 32 or costs[0].vector % 32:
        return []
    pairs = [c.bits if isinstance(c.bits, tuple) else (c.bits or 16,) * 2 for c in costs]
    keys, values = (
        min(CACHE_TYPES, key=lambda name: abs(CACHE_TYPES[name] - fmean(bits)))
        for bits in zip(*pairs, strict=True)
    )
    return ["--cache-type-k", keys, "--cache-type-v", values, "--flash-attn", "on"]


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
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(config.rope_base)


def add_mla(writer: Any, config: ModelConfig, latent_dim: int, rope_dim: int) -> None:
    writer.add_rope_dimension_count(rope_dim)
    writer.add_key_length(latent_dim + rope_dim)  # these two are what the cache holds
    writer.add_value_length(latent_dim)
    writer.add_key_length_mla(config.head_dim + rope_dim)
    writer.add_value_length_mla(config.head_dim)
    writer.add_kv_lora_rank(latent_dim)
    writer.add_q_lora_rank(0)
    writer.add_leading_dense_block_count(config.layers)
    writer.add_expert_feed_forward_length(config.mlp_width)  # required, though unused
    writer.add_expert_shared_count(0)
    writer.add_expert_weights_scale(1.0)


def add_windows(writer: Any, config: ModelConfig, layers: Layers) -> None:
    writer.add_sliding_window(layers.window)
    writer.add_sliding_window_pattern([name == WINDOW for name in layers.types])
    writer.add_rope_freq_base_swa(config.rope_base)
    writer.add_rope_dimension_count_swa(config.rotary_dim)
    writer.add_expert_feed_forward_length(config.mlp_width)  # required, though unused


def add_hybrid(writer: Any, config: ModelConfig, layers: Layers) -> None:
    sizes, full = layers.sizes, [n for n, name in enumerate(layers.types, 1) if name == FULL]
    if (
        not full
        or full != list(range(full[0], config.layers + 1, full[0]))
        or sizes["key_dim"] != sizes["value_dim"]
    ):
        raise UserError(
            "llama.cpp's DeltaNet needs key_dim = value_dim, and full layers at a regular "
            "interval. Use --format hf"
        )
    writer.add_full_attention_interval(full[0])
    writer.add_ssm_conv_kernel(sizes["conv_width"])
    writer.add_ssm_state_size(sizes["key_dim"])
    writer.add_ssm_group_count(sizes["key_heads"])
    writer.add_ssm_time_step_rank(sizes["value_heads"])
    writer.add_ssm_inner_size(sizes["value_heads"] * sizes["value_dim"])
    # The frequencies are dealt in turn to three axes, on all of which text has the same position.
    pairs = config.rotary_dim // 2
    writer.add_rope_dimension_sections([len(range(axis, pairs, 3)) for axis in range(3)] + [0])


def as_qwen35(name: str, tensor: Tensor, sizes: dict[str, int]) -> tuple[str, Tensor]:
    """There value head h reads key head h mod G, where ours reads h // (H / G)."""
    if "linear_attn" not in name or ".norm." in name:
        return name, tensor
    heads, groups = sizes["value_heads"], sizes["key_heads"]
    axis = int("out_proj" in name)
    start = 2 * groups * sizes["key_dim"] if "qkv" in name or "conv1d" in name else 0  # of V
    values = torch.arange(start, tensor.size(axis)).view(groups, heads // groups, -1)
    order = torch.cat([torch.arange(start), values.transpose(0, 1).flatten()])
    tensor = tensor.index_select(axis, order.to(tensor.device))
    if name.endswith("A_log"):
        return name, -tensor.float().exp()
    return name.replace("dt_bias", "dt_proj.bias"), tensor[:, 0] if "conv1d" in name else tensor


def rope_divisors(config: ModelConfig) -> Tensor:
    """By how much each frequency is slowed: the ratio of the angles at position 1."""
    angles = []
    for scaling in None, config.rope_scaling:
        cos, sin = rotation(torch.ones(1), config.rotary_dim, config.rope_base, scaling)
        angles.append(sin.atan2(cos).flatten()[: config.rotary_dim // 2])
    return angles[0] / angles[1]


def arranged(model: GPT, vocab_size: int, family: str) -> dict[str, Tensor]:
    """Tensors in llama.cpp's layout under transformers' names, which the gguf package maps."""
    tensors = their_tensors(model, family in INTERLEAVED)
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "wte.weight", "lm_head.weight")):
            tensors[name] = tensor[:vocab_size]  # or padding could be drawn
        elif ".c_" in name:  # transformers stores GPT-2's matrices transposed
            tensors[name] = tensor.t()
    return tensors


def absorbed(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """MLA's expansion, as a matrix for each head's keys and one for its values."""
    for name in [name for name in tensors if "kv_b_proj" in name]:
        k, v = tensors.pop(name).view(config.heads, 2, config.head_dim, -1).unbind(1)  # (H, d, c)
        tensors[name.replace("kv_b", "k_b")], tensors[name.replace("kv_b", "v_b")] = k.mT, v
        # llama.cpp has one epsilon for all norms. Scaling the latent by s divides it by s².
        latent = tensors[name.replace("kv_b_proj", "kv_a_proj_with_mqa")][: k.size(2)]
        latent *= (config.norm_eps / LATENT_NORM_EPS) ** 0.5
    return tensors


def write(writer: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")  # the writer wants a path, not an open file
    try:
        with closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        partial.replace(path)
    except OSError as error:
        raise OSError(f"could not write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)
