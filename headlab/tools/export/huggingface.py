"""A folder that transformers' Auto classes load with no remote code."""

import json
import math
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headlab.data import Tokenizer
from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig
from headlab.pretrained.families import (
    DELTA,
    FAMILIES,
    GPT2_SIZES,
    LATENT,
    LINEAR,
    ROPE_SCALING,
    SIZES,
    Settings,
)
from headlab.pretrained.tokens import named_id, tokenizer_files
from headlab.stored import pack_config

from .layers import Layers, cast, their_tensors

WEIGHTS = "model.safetensors"
# Inside the folder, which may be a mount point. It also marks what a killed export left.
STAGING = ".export.partial"


def export_huggingface(model: GPT, tokenizer: Tokenizer, folder: Path, dtype: str = "fp32") -> str:
    """Fill a new or empty folder, and return its model_type. A failure leaves none of its files."""
    try:
        config = export_config(model.config)
        tensors = their_tensors(model, config["model_type"], "rope_interleave" in config)
    except ValueError:  # none of transformers' classes computes all of this model
        config = {
            "architectures": ["HeadlabForCausalLM"],
            "model_type": "headlab",
            "headlab": pack_config(model.config),
            # Other tools look for these two.
            "vocab_size": model.config.vocab_size,
            "max_position_embeddings": model.config.context,
        }
        tensors = their_tensors(model, "headlab", False)
    config["dtype"] = str(DTYPES[dtype]).removeprefix("torch.")
    texts = json_files(config, tokenizer, model.config.context)
    files = [WEIGHTS, *texts]  # with config.json last, a part is never taken for a model
    staging = folder / STAGING
    leftovers = [STAGING, *files] if staging.exists() else []
    if folder.is_file() or any(path.name not in leftovers for path in folder.glob("*")):
        raise UserError(f"{folder} already exists. Give --out a new or empty folder")
    tensors = {name: cast(name, tensor, dtype) for name, tensor in tensors.items()}
    to_remove = staging if folder.exists() else folder
    staging.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, staging / WEIGHTS, {"format": "pt"})
        for name, text in texts.items():
            (staging / name).write_text(text + "\n", "utf-8")
        shutil.copymode(staging / "config.json", staging / WEIGHTS)  # it starts out private
        for name in files:
            (staging / name).replace(folder / name)
        to_remove = staging
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {folder}: {error}") from error
    finally:
        shutil.rmtree(to_remove)
    return str(config["model_type"])


def export_config(config: ModelConfig) -> Settings:
    layers = Layers(config)
    config, name = layers.config, layers.choose(FAMILIES)
    shared_heads = name == "gpt2" and config.kv_heads != config.heads  # that class has only MHA
    # With a window of 1, transformers' cache keeps every token.
    if config.cache_bits or shared_heads or layers.window == 1:
        raise UserError("transformers would give other logits")
    if name == "llama" and config.width % config.heads:
        name = "mistral"  # LlamaConfig refuses such a width. With no window it is the same network.
    family, keys = FAMILIES[name], GPT2_SIZES if name == "gpt2" else SIZES
    theirs: Settings = {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name]],
        "model_type": name,
    }
    theirs |= {key: getattr(config, field) for field, key in keys.items()}
    theirs |= {(DELTA | LATENT)[option]: size for option, size in layers.sizes.items()}
    if name == "gpt2":
        dropout = {"resid_pdrop": config.dropout, "embd_pdrop": config.dropout, "attn_pdrop": 0.0}
        return theirs | dropout | {"activation_function": "gelu_new"}
    if name == "deepseek_v3":
        theirs["qk_nope_head_dim"] = theirs["v_head_dim"] = theirs.pop("head_dim")
        theirs |= {
            "q_lora_rank": None,
            "rope_interleave": True,  # some runtimes know no other layout
            "first_k_dense_replace": config.layers,
            "num_nextn_predict_layers": 0,
        }
    if "window" in family.optional:
        theirs["sliding_window"] = layers.window
    if name in ("qwen2", "qwen3", "smollm3"):
        # Unless max_window_layers differs from the depth, vLLM's Qwen ignores mixed windows.
        # With this value it refuses them.
        theirs |= {"use_sliding_window": bool(layers.window), "max_window_layers": 0}
    if "full_every" in family.optional or "delta" in family.optional:
        theirs["layer_types"] = layers.types
    if "nope" in family.optional:
        theirs["no_rope_layers"] = layers.has_rope  # 1 where a layer has RoPE
        theirs["pad_token_id"] = None  # the default lies outside a small vocabulary
    if set(layers.types) == {LINEAR}:
        theirs["use_cache"] = False  # transformers' cache fails with no attention layer
    # RoPE is spelled as in transformers 4, which 5 reads too.
    theirs["rope_theta"] = float(config.rope_base)
    if "rope_features" in family.optional:
        share = config.rotary_dim / config.head_dim
        if int(config.head_dim * share) < config.rotary_dim:  # as transformers rounds it
            share = math.nextafter(share, 1)
        theirs["partial_rotary_factor"] = share
    if config.rope_scaling:
        scaling = {key: getattr(config.rope_scaling, field) for field, key in ROPE_SCALING.items()}
        theirs["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return theirs | {"hidden_act": "silu", "num_key_value_heads": config.kv_heads or config.heads}


def json_files(config: Settings, tokenizer: Tokenizer, context: int) -> dict[str, str]:
    ends = tokenizer.end_ids
    special = {
        "bos_token_id": named_id(tokenizer, "bos_token"),
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }
    generation = special | {
        "pad_token_id": named_id(tokenizer, "pad_token"),
        "use_cache": config.get("use_cache", True),
        "suppress_tokens": list(range(tokenizer.vocab_size, config["vocab_size"])) or None,
    }
    return tokenizer_files(tokenizer, context) | {
        "generation_config.json": json.dumps(generation, indent=2),
        "config.json": json.dumps(config | special, indent=2),
    }
