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
from headlab.pretrained.families import DELTA, FAMILIES, LINEAR, ROPE_SCALING
from headlab.pretrained.tokens import named_id, special_ids, tokenizer_files
from headlab.pretrained.weights import cast, links

from .layers import describe_layers, uniform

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
    ours, offset = model.state_dict(), FAMILIES[config["model_type"]].gain_offset
    tensors = {
        name: cast(name, link.read(ours), dtype)
        for name, link in links(model, model.config.kind == "mla", offset)
    }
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
    layers, config = describe_layers(config), uniform(config)
    if config.block == "gpt2" and (
        config.kv_heads != config.heads or config.heads * config.head_dim != config.width
    ):
        raise UserError(
            f"transformers' GPT-2 has only MHA with heads × head_dim = width. This model has "
            f"GPT-2's block with {config.kind.upper()}, {config.heads} heads of "
            f"{config.head_dim} and width {config.width}. The default block exports in any shape"
        )
    name = layers.choose("transformers", {name: f.abilities for name, f in FAMILIES.items()})
    if name == "llama" and config.width % config.heads:
        name = "mistral"  # LlamaConfig refuses such a width. With no window it is the same network.
    family = FAMILIES[name]
    theirs: dict[str, Any] = {
        "architectures": [family.architecture],
        "model_type": name,
        **{key: getattr(config, field) for field, (key, _) in family.fields.items()},
        **{key: values[0] for key, (_, values) in family.fixed.items()},
        **{DELTA[option][0]: size for option, size in layers.delta.items()},
    }
    if name == "gpt2":
        dropout = config.dropout
        return theirs | {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": 0.0}
    if name == "deepseek_v3":
        theirs |= {
            "num_key_value_heads": config.heads,
            "v_head_dim": config.head_dim,
            "q_lora_rank": None,
            "rope_interleave": True,  # some runtimes know no other layout
            "first_k_dense_replace": config.layers,
            "num_nextn_predict_layers": 0,
        }
    optional = family.abilities.optional
    if "window" in optional:
        theirs["sliding_window"] = layers.window
    if family.window_switch:
        theirs["use_sliding_window"] = bool(layers.window)
    if "mix" in optional or "delta" in optional:
        theirs["layer_types"] = layers.types
    if set(layers.types) == {LINEAR}:
        theirs["use_cache"] = False  # transformers' cache fails with no attention layer
    return theirs | rope_settings(config, partial="rope_features" in optional)


def rope_settings(config: ModelConfig, partial: bool) -> dict[str, Any]:
    """In both spellings, for transformers 4 and 5."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(config.rope_base)}
    older: dict[str, Any] = {}
    if partial:
        share = config.rotary_dim / config.head_dim
        if int(config.head_dim * share) < config.rotary_dim:  # as transformers rounds it
            share = math.nextafter(share, 1)
        rope["partial_rotary_factor"] = older["partial_rotary_factor"] = share
    if config.rope_scaling:
        scaling = {key: getattr(config.rope_scaling, name) for name, key in ROPE_SCALING.items()}
        older["rope_scaling"] = {"rope_type": "llama3", **scaling}
        rope |= older["rope_scaling"]
    return {"rope_parameters": rope, **older}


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
