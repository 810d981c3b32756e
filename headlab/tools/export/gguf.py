"""One file that llama.cpp runs."""

import re
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.files import atomic_write
from headlab.model import GPT, ModelConfig, layer_costs, rotation
from headlab.model.kinds.latent import LATENT_NORM_EPS
from headlab.pretrained.families import FULL, WINDOW, Family, Settings
from headlab.wording import printable

from .gguf_vocabulary import add_vocabulary
from .layers import Layers, cast, their_tensors

FILE_TYPES = {"fp32": "ALL_F32", "fp16": "MOSTLY_F16", "bf16": "MOSTLY_BF16"}
# llama.cpp's llama and qwen3 ignore a window. With dense layers and none of their optional tensors,
# mimo2 and step35 are the same blocks with one. Those that have two kinds of cache abort unless
# both are used. qwen2 is llama with biases, for fewer head sizes.
ARCHITECTURES = {
    "gpt2": Family(["gpt2"]),
    "llama": Family([], ["qkv_bias", "rope_scaling"]),
    "mimo2": Family(["window", "full_every"]),
    "qwen3": Family(["qk_norm"]),
    "step35": Family(["window", "full_every", "qk_norm"]),
    "qwen35": Family(["delta", "qk_norm", "gate"], ["rope_features"]),
    "deepseek2": Family(["mla"]),
}
CACHE_TYPES = {"q4_0": 4, "q5_0": 5, "q8_0": 8, "f16": 16}  # bits, besides a scale for each 32


def export_gguf(model: GPT, tokenizer: Tokenizer, path: Path, dtype: str = "fp32") -> None:
    """Write a new file. A failure leaves none."""
    try:
        import gguf
    except ImportError:
        raise UserError("GGUF export needs the gguf package: pip install gguf") from None
    if path.exists():
        raise UserError(f"{path} already exists. Give --out a new file, such as model.gguf")
    layers = Layers(model.config)
    config, family = layers.config, layers.choose(ARCHITECTURES)
    writer = gguf.GGUFWriter(None, family)
    writer.add_name(printable(path.stem))
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    for key, value in shape_settings(layers, family).items():
        getattr(writer, f"add_{key}")(value)
    add_vocabulary(writer, tokenizer)

    # Under transformers' names, which the gguf package maps.
    tensors = their_tensors(model, family, interleaved=family in ("llama", "deepseek2"))
    if family == "deepseek2":
        absorb(tensors, config)
    if layers.window:  # these architectures never tie the head
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    if config.rope_scaling:
        writer.add_tensor("rope_freqs.weight", rope_divisors(config).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.layers)
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "wte.weight", "lm_head.weight")):
            tensor = tensor[: tokenizer.vocab_size]  # or padding could be drawn
        elif ".c_" in name:  # transformers stores GPT-2's matrices transposed
            tensor = tensor.t()
        elif "linear_attn" in name and ".norm." not in name:
            name, tensor = as_qwen35(name, tensor, layers.sizes)
        # llama.cpp takes only matrices in 16 bits, and not those of positions or convolutions.
        precision = dtype if tensor.dim() > 1 and not re.search("wpe|conv1d", name) else "fp32"
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            cast(name, tensor, precision).view(torch.uint8).numpy(),  # NumPy lacks bf16
            raw_dtype=gguf.GGMLQuantizationType[FILE_TYPES[precision].split("_")[1]],
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file, closing(writer):
        writer.write_header_to_file(Path(file.name))  # the writer opens it again, by its name
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def cache_flags(config: ModelConfig) -> list[str]:
    """llama.cpp's nearest to a quantised cache, if any. It has one type for K and one for V."""
    costs = [cost for cost in layer_costs(config) if cost.per_token]
    if not any(cost.bits for cost in costs) or config.head_dim % 32 or costs[0].vector % 32:
        return []
    means = np.mean([np.broadcast_to(cost.bits or 16, 2) for cost in costs], axis=0)  # of K, of V
    keys, values = (min(CACHE_TYPES, key=lambda name: abs(CACHE_TYPES[name] - n)) for n in means)
    return ["--cache-type-k", keys, "--cache-type-v", values, "--flash-attn", "on"]


def shape_settings(layers: Layers, family: str) -> Settings:
    """Each key names a method of GGUFWriter, less its `add_`."""
    config = layers.config
    settings: Settings = {
        "context_length": config.context,
        "block_count": config.layers,
        "embedding_length": config.width,
        "feed_forward_length": config.mlp_width,
        "head_count": config.heads,
        "head_count_kv": config.kv_heads or 1,
    }
    if family == "gpt2":
        return settings | {"layer_norm_eps": config.norm_eps}
    settings |= {
        "layer_norm_rms_eps": config.norm_eps,
        "rope_freq_base": config.rope_base,
        # step35 halves this in its full layers.
        "rope_dimension_count": config.rotary_dim * (2 if family == "step35" else 1),
        "key_length": config.head_dim,
        "value_length": config.head_dim,
    }
    if family == "deepseek2":
        latent_dim, rope_dim = layers.sizes["latent_dim"], layers.sizes["rope_dim"]
        settings |= {
            "rope_dimension_count": rope_dim,
            "key_length": latent_dim + rope_dim,  # these two are what the cache holds
            "value_length": latent_dim,
            "key_length_mla": config.head_dim + rope_dim,
            "value_length_mla": config.head_dim,
            "kv_lora_rank": latent_dim,
            "q_lora_rank": 0,
            "leading_dense_block_count": config.layers,
            "expert_feed_forward_length": config.mlp_width,  # required, though unused
            "expert_shared_count": 0,
            "expert_weights_scale": 1.0,
        }
    if layers.window:
        settings |= {
            "sliding_window": layers.window,
            "sliding_window_pattern": [name == WINDOW for name in layers.types],
            "rope_freq_base_swa": config.rope_base,
            "rope_dimension_count_swa": config.rotary_dim,
            "expert_feed_forward_length": config.mlp_width,  # required, though unused
        }
    return settings | hybrid_settings(layers) if family == "qwen35" else settings


def hybrid_settings(layers: Layers) -> Settings:
    sizes, full = layers.sizes, [n for n, name in enumerate(layers.types, 1) if name == FULL]
    regular = full and full == list(range(full[0], len(layers.types) + 1, full[0]))
    if not regular or sizes["key_dim"] != sizes["value_dim"]:
        raise UserError(
            "llama.cpp's DeltaNet needs key_dim = value_dim, and full layers at a regular "
            "interval. Use --format hf"
        )
    # The frequencies are dealt in turn to three axes, on all of which text has the same position.
    pairs = layers.config.rotary_dim // 2
    return {
        "full_attention_interval": full[0],
        "ssm_conv_kernel": sizes["conv_width"],
        "ssm_state_size": sizes["key_dim"],
        "ssm_group_count": sizes["key_heads"],
        "ssm_time_step_rank": sizes["value_heads"],
        "ssm_inner_size": sizes["value_heads"] * sizes["value_dim"],
        "rope_dimension_sections": [len(range(axis, pairs, 3)) for axis in range(3)] + [0],
    }


def as_qwen35(name: str, tensor: Tensor, sizes: dict[str, int]) -> tuple[str, Tensor]:
    """There value head h reads key head h mod G, where ours reads h // (H / G)."""
    heads, groups = sizes["value_heads"], sizes["key_heads"]
    axis = int("out_proj" in name)
    start = 2 * groups * sizes["key_dim"] if "qkv" in name or "conv1d" in name else 0  # of V
    values = torch.arange(start, tensor.size(axis)).view(groups, heads // groups, -1)
    order = torch.cat([torch.arange(start), values.transpose(0, 1).flatten()])
    tensor = tensor.index_select(axis, order)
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


def absorb(tensors: dict[str, Tensor], config: ModelConfig) -> None:
    """MLA's expansion, as a matrix for each head's keys and one for its values."""
    for name in [name for name in tensors if "kv_b_proj" in name]:
        k, v = tensors.pop(name).view(config.heads, 2, config.head_dim, -1).unbind(1)  # (H, d, c)
        tensors[name.replace("kv_b", "k_b")], tensors[name.replace("kv_b", "v_b")] = k.mT, v
        # llama.cpp has one epsilon for all norms. Scaling the latent by s divides it by s².
        latent = tensors[name.replace("kv_b_proj", "kv_a_proj_with_mqa")][: k.size(2)]
        latent *= (config.norm_eps / LATENT_NORM_EPS) ** 0.5
