"""A Hugging Face model's tokenizer, with the special tokens and template that its files name."""

import json
import re
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError

from .source import MAX_TABLE_BYTES, Source, read_json, read_limited

NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def read_tokenizer(source: Source, config: dict[str, Any]) -> Tokenizer:
    cure = "Write one with transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIR)"
    path = source.need("tokenizer.json", cure)
    contents = read_json(path, MAX_TABLE_BYTES)
    try:
        added = {token["id"]: token["content"] for token in contents["added_tokens"]}
        added_ids = {content: index for index, content in added.items()}
    except (KeyError, TypeError):
        raise UserError(f"{path} is damaged. {cure}") from None
    generation = optional_json(source, "generation_config.json")
    settings = optional_json(source, "special_tokens_map.json")
    settings |= optional_json(source, "tokenizer_config.json")
    spelled = {name: content(settings.get(name)) for name in NAMES}
    named = {name: token for name, token in spelled.items() if token}

    # A model with a tokenizer of its own often keeps its family's default id, of an ordinary token.
    default = CONFIG_MAPPING[config["model_type"]].eos_token_id
    ends = token_ids(source, {"eos_token_id": default} | config, "eos_token_id")
    eot = added.get(ends[0] if ends else None) or named.get("eos_token")
    ends += token_ids(source, generation, "eos_token_id")
    ends += [added_ids[named["eos_token"]]] if named.get("eos_token") in added_ids else []
    eot = eot or next((added[index] for index in ends if index in added), None)
    if eot is None:
        raise UserError(
            f"{source.name} names no end-of-text token. Set eos_token_id in its config.json to "
            "the id of a special token, or eos_token in its tokenizer_config.json"
        )
    for file in (config, generation):
        for index in token_ids(source, file, "bos_token_id"):
            if index in added:
                named.setdefault("bos_token", added[index])

    text, template = json.dumps(contents, ensure_ascii=False), chat_template(source, settings)
    try:
        bare = Tokenizer.from_huggingface(text, eot)
    except DataError as error:
        raise UserError(f"cannot load {source.name}: {error}") from None
    others = [
        index
        for index in dict.fromkeys(ends)
        if index != bare.eot_id
        and 0 <= index < bare.vocab_size
        and (index in added or index != default)
    ]
    # A template sees only what the tokenizer's own settings name. "" stands for none.
    named |= {name: "" for name in NAMES if name in (template or "") and not spelled[name]}
    # Only what matters is saved, so that a plain model's corpus keeps its data_hash.
    named = {
        name: token
        for name, token in named.items()
        if token != bare.named_tokens.get(name)
        and (name in bare.named_tokens or name in (template or ""))
    }
    if not (others or template or named):
        return bare
    return Tokenizer.from_huggingface(
        text, eot, end_ids=others, chat_template=template, named_tokens=named
    )


class Token(NamedTuple):
    text: str
    id: int


def special_tokens(tokenizer: Tokenizer) -> dict[str, Token]:
    """For an export, by transformers' names. End-of-text stands in for those that must be there."""
    import tokenizers

    inner = tokenizers.Tokenizer.from_str(tokenizer.to_huggingface())
    eot = Token(str(inner.id_to_token(tokenizer.eot_id)), tokenizer.eot_id)
    named = {
        name: Token(text, index)
        for name, text in tokenizer.named_tokens.items()
        if (index := inner.token_to_id(text)) is not None
    }
    return dict.fromkeys(["bos_token", "eos_token", "pad_token"], eot) | named


def optional_json(source: Source, name: str) -> dict[str, Any]:
    path = source.optional(name)
    return read_json(path) if path else {}


def content(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def token_ids(source: Source, file: dict[str, Any], key: str) -> list[int]:
    value = file.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(index) is not int for index in ids):
        raise UserError(f"{key} of {source.name} must be a token's id or a list of them")
    return list(ids)


def chat_template(source: Source, settings: dict[str, Any]) -> str | None:
    """A file of its own comes first, as in transformers. Of several, the one called default."""
    if path := source.optional("chat_template.jinja"):
        try:
            return read_limited(path).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8. Save it as UTF-8") from None
    template = settings.get("chat_template")
    if isinstance(template, list):
        entries = [entry for entry in template if isinstance(entry, dict)]
        template = next((e.get("template") for e in entries if e.get("name") == "default"), None)
    if not isinstance(template, str | None) or re.search(r"[\ud800-\udfff]", template or ""):
        raise UserError(f"chat_template in the tokenizer_config.json of {source.name} is not text")
    return template
