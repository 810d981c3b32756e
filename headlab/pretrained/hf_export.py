"""A folder that transformers' Auto classes load with no remote code."""

import json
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
from headlab.model import GPT

from .configs import export_config
from .tokens import special_tokens
from .weights import cast, links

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
    ours = model.state_dict()
    tensors = {
        name: cast(name, link.read(ours), dtype)
        for name, link in links(model, interleaved=model.config.kind == "mla")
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
    ends = tokenizer.end_ids
    named = special_tokens(tokenizer)
    special = {
        "bos_token_id": named["bos_token"].id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
    }
    generation: dict[str, Any] = {**special, "pad_token_id": named["pad_token"].id}
    if padding := list(range(tokenizer.vocab_size, config["vocab_size"])):
        generation["suppress_tokens"] = padding
    settings = {
        # The generic class runs tokenizer.json as it is. A family's own class would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{name: token.text for name, token in named.items()},
        **{name: token or None for name, token in tokenizer.named_tokens.items()},
        "padding_side": "left",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # A model trained here has seen a spelled-out <|endoftext|> only as ordinary text.
        "split_special_tokens": tokenizer.kind != "huggingface",
    }
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    return {
        "tokenizer.json": tokenizer.to_huggingface(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "generation_config.json": json.dumps(generation, indent=2),
        "config.json": json.dumps(config | special, indent=2),
    }
