"""A folder that transformers' Auto classes load with no remote code."""

import json
import math
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from headlab.data import Tokenizer
from headlab.devices import DTYPES
from headlab.errors import UserError
from headlab.files import write_text
from headlab.model import GPT, ModelConfig
from headlab.pretrained.families import (
    DELTA,
    FAMILIES,
    GPT2_SIZES,
    LATENT,
    LINEAR,
    ROPE_SCALING,
    SIZES,
)
from headlab.pretrained.tokens import named_id, special_ids, tokenizer_files
from headlab.wording import note

from .layers import describe_layers
from .tensors import cast, their_tensors

WEIGHTS = "model.safetensors"
# In the order that they appear. With config.json last, a part is never taken for a model.
FILES = [
    WEIGHTS,
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "config.json",
]
# Inside the folder, which may be a mount point. It also marks what a killed export left.
STAGING = ".export.partial"


def export_huggingface(model: GPT, tokenizer: Tokenizer, folder: Path, dtype: str = "fp32") -> None:
    """Fill a new or empty folder. A failure leaves none of its files."""
    require_unused(folder)
    config = export_config(model.config)
    offset = FAMILIES[config["model_type"]].gain_offset
    tensors = their_tensors(model, "rope_interleave" in config, offset)
    tensors = {name: cast(name, tensor, dtype) for name, tensor in tensors.items()}
    config["dtype"] = str(DTYPES[dtype]).removeprefix("torch.")
    texts = json_files(config, tokenizer, model.config.context)
    created, staging = not folder.exists(), folder / STAGING
    try:
        clear(folder)
        staging.mkdir(parents=True)
        save_file(tensors, staging / WEIGHTS, {"format": "pt"})
        for name, text in texts.items():
            write_text(staging / name, text + "\n")
        shutil.copymode(staging / "config.json", staging / WEIGHTS)  # it starts out private
        for name in FILES:
            (staging / name).replace(folder / name)
        staging.rmdir()
    except BaseException as error:
        with suppress(OSError):
            clear(folder)
            if created:
                folder.rmdir()
        if isinstance(error, SafetensorError):
            raise OSError(f"could not write {folder / WEIGHTS}: {error}") from error
        raise


def export_config(config: ModelConfig) -> dict[str, Any]:
    layers = describe_layers(config)
    config, name = layers.config, layers.choose("transformers", FAMILIES)
    if name == "llama" and config.width % config.heads:
        name = "mistral"  # LlamaConfig refuses such a width. With no window it is the same network.
    family, keys = FAMILIES[name], GPT2_SIZES if name == "gpt2" else SIZES
    theirs: dict[str, Any] = {"architectures": [family.architecture], "model_type": name}
    theirs |= {key: getattr(config, field) for field, key in keys.items()}
    theirs |= {(DELTA | LATENT)[option]: size for option, size in layers.sizes.items()}
    if name == "gpt2":
        if config.kv_heads != config.heads:
            raise UserError("transformers has GPT-2's block only with MHA. Use --format gguf")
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
    if layers.window == 1:
        raise UserError(
            "attn.window=1 cannot be exported: with that window, transformers' cache keeps every "
            "token and gives other logits. Train with a window of 2 or more"
        )
    if "window" in family.optional:
        theirs["sliding_window"] = layers.window
    if name in ("qwen2", "qwen3", "smollm3"):
        # Unless max_window_layers differs from the depth, vLLM's Qwen ignores mixed windows.
        theirs |= {"use_sliding_window": bool(layers.window), "max_window_layers": 0}
    if name in ("qwen2", "qwen3") and "mix" in layers.features:
        note("vLLM's own Qwen has no mixed windows. Serve this with --model-impl transformers.")
    if "mix" in family.optional or "delta" in family.optional:
        theirs["layer_types"] = layers.types
    if "nope" in family.optional:
        theirs["no_rope_layers"] = list(map(int, layers.has_rope))  # 1 where a layer has RoPE
        theirs["pad_token_id"] = None  # the default lies outside a small vocabulary
    if set(layers.types) == {LINEAR}:
        theirs["use_cache"] = False  # transformers' cache fails with no attention layer
    rope = rope_settings(config)
    if "rope_features" not in family.optional:
        del rope["partial_rotary_factor"]
    return (
        theirs
        | rope
        | {"hidden_act": "silu", "num_key_value_heads": config.kv_heads or config.heads}
    )


def rope_settings(config: ModelConfig) -> dict[str, Any]:
    """As transformers 4 spells them, which 5 reads too."""
    share = config.rotary_dim / config.head_dim
    if int(config.head_dim * share) < config.rotary_dim:  # as transformers rounds it
        share = math.nextafter(share, 1)
    rope: dict[str, Any] = {"rope_theta": float(config.rope_base), "partial_rotary_factor": share}
    if config.rope_scaling:
        scaling = {key: getattr(config.rope_scaling, name) for name, key in ROPE_SCALING.items()}
        rope["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return rope


def require_unused(folder: Path) -> None:
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    unfinished = STAGING in names and names <= {STAGING, *FILES}
    if folder.is_file() or (names and not unfinished):
        raise UserError(f"{folder} already exists. Give --out a new or empty folder")


def clear(folder: Path) -> None:
    """Remove an unfinished export, its mark last."""
    if (folder / STAGING).exists():
        for name in reversed(FILES):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / STAGING)


def json_files(config: dict[str, Any], tokenizer: Tokenizer, context: int) -> dict[str, str]:
    special = special_ids(tokenizer)
    generation = special | {"pad_token_id": named_id(tokenizer, "pad_token")}
    if "use_cache" in config:
        generation["use_cache"] = config["use_cache"]
    if padding := list(range(tokenizer.vocab_size, config["vocab_size"])):
        generation["suppress_tokens"] = padding
    return tokenizer_files(tokenizer, context) | {
        "generation_config.json": json.dumps(generation, indent=2),
        "config.json": json.dumps(config | special, indent=2),
    }
