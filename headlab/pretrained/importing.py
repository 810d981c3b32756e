"""A Hugging Face model, as a GPT and its tokenizer."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headlab.data import Tokenizer
from headlab.devices import require_memory
from headlab.errors import UserError
from headlab.model import GPT, ModelConfig, count_parameters, skeleton

from .configs import import_config, language_model
from .families import Settings
from .source import MAX_TABLE_BYTES, Source, read_json
from .tokens import read_tokenizer
from .weights import links

# Constants that older versions of transformers saved with the weights, Qwen3.5's vision tower,
# and its layer that drafts tokens for speculative decoding.
UNUSED = re.compile(
    r"transformer\..*\.attn\.(masked_)?bias|model\.((layers.*)?rotary_emb\.inv_freq|(visual|mtp)\..*)"
)


def load_pretrained(folder_or_id: str) -> tuple[GPT, Tokenizer]:
    """In eval mode, fp32, on the CPU. A model that is refused has no weights downloaded."""
    source = Source(folder_or_id)
    config, tokenizer, theirs = describe(source)
    return GPT.from_weights(config, read_weights(source, config, theirs)), tokenizer


def describe_pretrained(folder_or_id: str) -> tuple[ModelConfig, Tokenizer]:
    """Without reading the weights."""
    return describe(Source(folder_or_id))[:2]


def describe(source: Source) -> tuple[ModelConfig, Tokenizer, Settings]:
    theirs = source.config()
    try:
        theirs = language_model(theirs)
        config = import_config(theirs)
        parameters = count_parameters(config)
        what = f"its {parameters:,} parameters, in fp32,"
        require_memory(4 * parameters, torch.device("cpu"), what, "Choose a smaller model")
        tokenizer = read_tokenizer(source, theirs)
    except (ValueError, TypeError, LookupError, OverflowError) as error:  # a file can hold anything
        raise UserError(f"cannot load the settings of {source.name}: {error}") from None
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer of {source.name} has {tokenizer.vocab_size:,} tokens, but its "
            f"config.json has vocab_size {config.vocab_size:,}. Use the model's own tokenizer.json"
        )
    return config, tokenizer, theirs


def weight_files(source: Source) -> list[Path]:
    path = source.find("model.safetensors", "model.safetensors.index.json")
    if path is None:
        raise UserError(
            f"{source.name} has no model.safetensors. headlab does not read pytorch_model.bin, a "
            "pickle that can run code, or other formats. Convert it with transformers: "
            "AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(DIR)"
        )
    if path.suffix != ".json":
        return [path]
    shards = read_json(path, MAX_TABLE_BYTES).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(s)).name != s for s in shards.values()):
        raise UserError(f"{path} needs a weight_map from tensor names to files beside it")
    return [source.need(shard, "Its index lists it") for shard in sorted(set(shards.values()))]


def read_weights(source: Source, config: ModelConfig, theirs: Settings) -> dict[str, Tensor]:
    model, model_type = skeleton(config), theirs["model_type"]
    interleaved = model_type == "deepseek_v3" and theirs["rope_interleave"]
    table, shapes = links(model, model_type, interleaved), model.state_dict()
    stored = open_tensors(source, "transformer." if model_type == "gpt2" else "model.")
    if config.tie_embeddings and (head := stored.pop("lm_head.weight", None)) is not None:
        embedding = next(name for name, link in table.items() if link.ours == "embed.weight")
        if not torch.equal(stored.setdefault(embedding, head), head):
            raise UserError(
                f"{source.name} ties its embeddings, but its lm_head.weight differs from "
                f"{embedding}. Set tie_word_embeddings to false in its config.json"
            )
    misfit = f"the weights of {source.name} do not fit its config.json"
    cure = "Use a complete copy of a causal language model, not quantised"
    if odd := stored.keys() ^ table.keys():
        problem = "lacks" if min(odd) in table else "has no place for"
        raise UserError(f"{misfit}: it {problem} {min(odd)}. {cure}")
    weights = {name: torch.empty_like(tensor, device="cpu") for name, tensor in shapes.items()}
    for name, link in table.items():
        tensor, wanted = stored.pop(name), link.read(shapes)
        if wanted.is_floating_point() and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise UserError(f"{misfit}: {name} is {tensor.dtype}. {cure}")
        if tensor.shape != wanted.shape:
            raise UserError(
                f"{misfit}: {name} has shape {list(tensor.shape)}, not {list(wanted.shape)}. {cure}"
            )
        link.write(weights, tensor)
    return weights


def open_tensors(source: Source, prefix: str) -> dict[str, Tensor]:
    """Memory-mapped, and named as in the model with a head: a bare decoder has no prefix."""
    tensors = {}
    for path in weight_files(source):
        try:
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    name = key if key.startswith((prefix, "lm_head.")) else prefix + key
                    name = name.replace("model.language_model.", "model.")
                    if name in tensors:
                        raise UserError(f"{source.name} holds {name} twice. Use another copy")
                    if not UNUSED.fullmatch(name):
                        tensors[name] = file.get_tensor(key)
        except SafetensorError as error:
            raise UserError(
                f"{path} is truncated or damaged, or a Git LFS pointer ({error}). Fetch it again"
            ) from None
    return tensors
