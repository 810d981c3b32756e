"""Tokenizers in Hugging Face's files: read by transformers, and written for it."""

import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoTokenizer, GPT2Tokenizer

from headlab.data import Tokenizer
from headlab.data.imported import ImportedTokenizer
from headlab.data.tokenizer import EOT
from headlab.errors import UserError

from .families import Settings
from .source import MAX_TABLE_BYTES, Source, read_json, read_limited

FILES = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
EXPORTED = ("bos_token", "eos_token", "pad_token")  # an export names all three


def read_tokenizer(source: Source, config: Settings) -> Tokenizer:
    """What AutoTokenizer makes of the model's files, frozen into data that needs none of them."""
    cure = "Write one with transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)"
    path = source.need("tokenizer.json", cure)
    steps = read_json(path, MAX_TABLE_BYTES).get("pre_tokenizer")
    theirs = auto_tokenizer(source, path.parent)
    spec = json.loads(theirs.backend_tokenizer.to_str())
    # That class splits text as GPT-2 does, and drops steps such as SmolLM2's for digits.
    # The model was trained with those of its file.
    if isinstance(theirs, GPT2Tokenizer) and steps and "pretokenizers" in steps:
        spec["pre_tokenizer"] = steps
    templates = theirs.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates}
    # A tokenizer's class may make up an <unk> or a <pad> that the model has no row for.
    spec["added_tokens"] = [
        token
        for token in spec["added_tokens"]
        if token["id"] < config["vocab_size"]
        or token["content"] not in (theirs.unk_token, theirs.pad_token)
    ]
    added = {token["id"]: token["content"] for token in spec["added_tokens"]}

    generation = source.optional("generation_config.json")
    ends: list[Any] = []
    for file in config, read_json(generation) if generation else {}:
        value = file.get("eos_token_id")
        ends += value if isinstance(value, list) else [value]
    ends.append(theirs.eos_token_id)
    eot_id = next((index for index in ends if index in added), None)
    if eot_id is None:
        raise UserError(
            f"{source.name} names no end-of-text token. Set eos_token_id in its config.json to "
            "the id of a special token, or eos_token in its tokenizer_config.json"
        )
    # A model with a tokenizer of its own often keeps its family's default id, of an ordinary token.
    default = CONFIG_MAPPING[config["model_type"]].eos_token_id
    others = [
        index
        for index in dict.fromkeys(ends)
        if index in range(len(theirs)) and index != eot_id and (index in added or index != default)
    ]

    # A template must see no token that the model does not name. "" stands for none.
    in_use = str(templates)
    named = {name: "" for name in EXPORTED if name in in_use}
    for name, token in theirs.special_tokens_map.items():
        if name in in_use or name in ("bos_token", "eos_token"):
            named[name] = token
    if bos := added.get(config.get("bos_token_id")):
        named.setdefault("bos_token", bos)
    optional = {
        "end_ids": " ".join(map(str, others)),
        "chat_template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
    }
    return ImportedTokenizer(
        json=json.dumps(spec, ensure_ascii=False),
        **named | {"eot_token": added[eot_id]},
        **{key: value for key, value in optional.items() if value},
    )


def auto_tokenizer(source: Source, folder: Path) -> Any:
    # transformers gets a folder, so every file is fetched first. Reading them names one
    # that is damaged or over its limit.
    for file in filter(None, map(source.optional, FILES)):
        read = read_json if file.suffix == ".json" else read_limited
        read(file)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # it has no error class of its own
        raise UserError(
            f"transformers cannot read the tokenizer of {source.name} "
            f"({type(error).__name__}: {error}). Use another copy of its files"
        ) from None


def named_id(tokenizer: Tokenizer, name: str) -> int:
    """The id of `bos_token` or the like. End-of-text stands in where the model has none."""
    if isinstance(tokenizer, ImportedTokenizer):
        return tokenizer.vocab.get(tokenizer.named_tokens.get(name, ""), tokenizer.eot_id)
    return tokenizer.eot_id


def tokenizer_files(tokenizer: Tokenizer, context: int) -> dict[str, str]:
    settings: Settings = {
        # The generic class runs tokenizer.json as it is. A family's own class would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(EXPORTED, tokenizer.saved.get("eot_token", EOT)),
        **{name: token or None for name, token in tokenizer.named_tokens.items()},
        "chat_template": tokenizer.chat_template,
        "padding_side": "left",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        # A model trained here has seen a spelled-out <|endoftext|> only as ordinary text.
        "split_special_tokens": tokenizer.kind != "huggingface",
    }
    if for_tools := tokenizer.saved.get("tool_template"):
        settings["chat_template"] = [
            {"name": "default", "template": tokenizer.chat_template},
            {"name": "tool_use", "template": for_tools},
        ]
    return {
        "tokenizer.json": tokenizer.to_huggingface(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
