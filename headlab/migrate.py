"""What earlier releases stored, in today's form. Nothing else knows of the older formats."""

import codecs
import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GroupedAttention, Layout, ModelConfig, ModelError, attention_class
from headlab.run_folder import read_mapping


def model_config(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 kept the model's kind and MLA's sizes beside the pattern of its layers."""
    config = dict(old)
    kind = config.pop("attention")
    sizes = {name: config.pop(name) for name in ("latent_dim", "rope_dim")}
    pattern = config.get("pattern") or [
        {"kind": kind, "options": sizes if kind == "latent" else {}}
    ]
    period = math.lcm(len(pattern), *(spec["options"].get("full_every") or 1 for spec in pattern))
    config["pattern"] = [layer_spec(pattern[n % len(pattern)], n) for n in range(period)]
    return config


def layer_spec(old: dict[str, Any], layer: int) -> dict[str, Any]:
    """Every layer of a hybrid carried the options of the whole."""
    kind, options = attention_class(old["kind"]), dict(old["options"])
    if issubclass(kind.Options, GroupedAttention.Options):
        every = options.pop("full_every", None)
        if every and (layer + 1) % every == 0:
            options.pop("window", None)
    own = kind.layer_options()
    return {"kind": old["kind"], "options": {k: v for k, v in options.items() if k in own}}


def flattened(conversation: Any, from_json: bool) -> Any:
    """A conversation as 9ec1b91 read it: each turn a role and ordinary text, and no tools."""
    from headlab.data.conversations import Conversation

    class Flat(Conversation):
        def encode(self, tokenizer: Tokenizer) -> list[int]:
            return list(tokenizer.chat.encode(self.turns, False, tools=None, tags=()))

    def spelled(value: Any) -> Any:  # a JSON file's numbers were read as strings
        if isinstance(value, dict):
            return {key: spelled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [spelled(item) for item in value]
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        return getattr(value, "text", str(value)) if is_number else value

    turns = []
    for turn in spelled(conversation.turns) if from_json else conversation.turns:
        parts = turn["content"] if isinstance(turn["content"], list) else [turn["content"]]
        parts = [p.get("text") if isinstance(p, dict) and "type" in p else p for p in parts]
        text = "\n".join(
            part if isinstance(part, str) else json.dumps(part, ensure_ascii=False, default=str)
            for part in filter(None, [*parts, turn.get("tool_calls")])
        )
        turns.append({"role": turn["role"], "content": re.sub("\r\n?", "\n", text)})
    return Flat(turns, conversation.where)


def run_results(
    settings: dict[str, Any], summary: dict[str, Any], model: ModelConfig | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `compare` needs of a run with no initial_loss. `model` is its checkpoint's, if any."""
    vocab_size = {"gpt2": 50_257, "bytes": 257}.get(settings.get("tokenizer.kind", ""))
    vocab_size = model.vocab_size if model else vocab_size or settings.get("tokenizer.vocab_size")
    if model and settings.get("init"):  # a converted model was stored as its original's kind
        settings = {k: v for k, v in settings.items() if not k.startswith(("attn.", "layout"))}
        settings |= model.layout.settings
    per_token = 2 * summary.get("kv_elements_per_token", 0)
    cache = {
        "kv_bytes_per_token": per_token,
        "kv_cache_bytes": per_token * settings["model.context"],
    }
    return settings, cache | summary | {"initial_loss": vocab_size and math.log(vocab_size)}


def data_settings(flat: dict[str, Any]) -> dict[str, Any]:
    """An earlier run trained on all of a folder, and its validation text was never checked."""
    return {"data.find_splits": False, "data.allow_overlap": True, "data.revision": None} | flat


def corpus_as_before(data: Any, tokenizer: Tokenizer) -> Any:
    """For a run whose data_hash today's reading does not give: 9ec1b91's encodings and turns."""
    import chardet

    from headlab.data.conversations import Conversation
    from headlab.data.corpus import prepare
    from headlab.data.readers.folders import read_files
    from headlab.data.sources import open_source

    def with_old_guess(file: Any) -> Any:
        block = next((block for block in file.blocks() if not block.isascii()), b"")
        start = len(block) - len(block.lstrip(bytes(range(128))))
        with suppress(UnicodeError):  # what began as UTF-8 was UTF-8
            codecs.utf_8_decode(block[start : start + 40].partition(b"\n")[0])
            return file
        found = chardet.detect(
            block[max(0, start - 200) // 4 * 4 :],
            encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
            exclude_encodings=("latin1", "latin9", "latin10"),
            compat_names=False,
        )
        return file._replace(encoding=data.encoding or found["encoding"])

    def as_before(source: Any) -> Any:
        def read(notes: Any) -> Any:
            files = list(map(with_old_guess, source.files))
            for document in read_files(files, data, notes) if files else source.read(notes):
                if isinstance(document, Conversation):  # only JSON and CSV files count by line
                    document = flattened(document, ", line " in document.where)
                yield document

        val = source.val and as_before(source.val)
        return source._replace(key=f"{source.key} as before", read=read, val=val)

    return prepare(data, tokenizer, as_before(open_source(data)))


def run_settings(flat: dict[str, Any]) -> dict[str, Any]:
    """A stored config, with the keys that were added since."""
    added: dict[str, Any] = {"layout": None, "on_existing": "refuse", "wandb.tags": []}
    return added | {"data.task": None, "data.key_tokens": 1, "data.items": 5} | data_settings(flat)


def sweep_defaults(sweep: Path) -> list[str]:
    """The overrides that keep a sweep's new runs like those that it began with."""
    file = min(sweep.glob("*/config.yaml"), default=None)
    first = data_settings(read_mapping(file)) if file else {}
    kept = []
    if first.get("data.find_splits") is False:
        kept += ["data.find_splits=false", f"data.allow_overlap={first['data.allow_overlap']}"]
    if (first.get("study"), first.get("model.name")) == ("kv", "tiny"):  # deef4d0's size for it
        kept.append("model=tiny")
    return kept


def renamed_run(sweep: Path, suffix: str, flat: dict[str, Any]) -> Path | None:
    """This run's folder under its layout's earlier name, such as gqa-h8-kv1 for mqa-h8-kv1."""
    for folder in sweep.glob(f"*{suffix}"):
        with suppress(ModelError, UserError):
            layout = Layout.parse(folder.name.removesuffix(suffix), flat["model.width"])
            if flat["init"]:  # a converted model was named as its original
                is_same = read_mapping(folder / "config.yaml").get("init") == flat["init"]
            else:
                is_same = layout == Layout.from_settings(flat)
            if is_same:
                return folder
    return None
