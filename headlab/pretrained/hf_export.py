"""A folder that transformers' Auto classes load with no remote code."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
from safetensors import SafetensorError
from safetensors.torch import save_file

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.files import write_text
from headlab.model import GPT

from .configs import export_config
from .weights import links

WEIGHTS = "model.safetensors"


def export_huggingface(model: GPT, tokenizer: Tokenizer, folder: Path) -> None:
    """Fill a new or empty folder. A failure leaves it as it was."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Give a new or empty folder")
    texts = describe(model, tokenizer)
    ours = model.state_dict()
    tensors = {
        name: link.read(ours).float().contiguous()
        for name, link in links(model, interleaved=model.config.kind == "mla")
    }
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
        for name, text in texts.items():
            write_text(folder / name, text + "\n")
        shutil.copymode(folder / "config.json", folder / WEIGHTS)  # it starts out private
    except BaseException as error:
        for name in (WEIGHTS, *texts):
            (folder / name).unlink(missing_ok=True)
        if created:
            folder.rmdir()
        if isinstance(error, SafetensorError):
            raise OSError(f"could not write {folder / WEIGHTS}: {error}") from error
        raise


def describe(model: GPT, tokenizer: Tokenizer) -> dict[str, str]:
    """The JSON files. config.json is last, so that a killed export is never taken for a model."""
    config = export_config(model.config)
    tokenizer_json = tokenizer.to_huggingface()
    inner = tokenizers.Tokenizer.from_str(tokenizer_json)
    bos = start_token(tokenizer_json)
    special = {
        "bos_token_id": tokenizer.eot_id if bos is None else bos,
        "eos_token_id": tokenizer.eot_id,
    }
    generation: dict[str, Any] = {**special, "pad_token_id": tokenizer.eot_id}
    if padding := list(range(tokenizer.vocab_size, model.config.vocab_size)):
        generation["suppress_tokens"] = padding
    settings = {
        # The generic class runs tokenizer.json as it is. A family's own class would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{key.removesuffix("_id"): inner.id_to_token(index) for key, index in special.items()},
        "pad_token": inner.id_to_token(tokenizer.eot_id),
        "padding_side": "left",
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # A model trained here has seen a spelled-out <|endoftext|> only as ordinary text.
        "split_special_tokens": tokenizer.kind != "huggingface",
    }
    return {
        "tokenizer.json": tokenizer_json,
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
        "config.json": json.dumps(config | special | {"dtype": "float32"}, indent=2),
    }


def start_token(tokenizer_json: str) -> int | None:
    """The token that an imported tokenizer puts before each text, as Llama's does."""
    inner = tokenizers.Tokenizer.from_str(tokenizer_json)
    inner.no_padding()
    encoded = inner.encode("a")
    return int(encoded.ids[0]) if encoded.special_tokens_mask[:1] == [1] else None
