"""A tokenizer in llama.cpp's terms. It reads no tokenizer.json: it knows some kinds by name."""

import json
import re
from typing import Any

import tokenizers

from headlab.data import Tokenizer
from headlab.data.tokenizer_json import spell
from headlab.errors import UserError
from headlab.pretrained.families import Settings
from headlab.pretrained.tokens import named_id
from headlab.wording import note

Steps = list[Settings]  # a tokenizer.json's normalizers and pre-tokenizers

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_WORDS = LLAMA3_WORDS.replace("{1,3}", "")  # digits stand alone
# Combining marks count as letters.
QWEN35_WORDS = QWEN2_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
NFC = {"type": "NFC"}
GPT2_WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}


def split_by(words: str) -> Steps:
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    return [split, GPT2_WORDS | {"use_regex": False}]


# llama.cpp's name for a way to split text, and the same steps in a tokenizer.json.
BYTE_LEVEL: dict[str, Steps] = {
    "gpt-2": [GPT2_WORDS],
    "smollm": [{"type": "Digits", "individual_digits": True}, GPT2_WORDS],
    "llama-bpe": split_by(LLAMA3_WORDS),
    "qwen2": [NFC, *split_by(QWEN2_WORDS)],
    "qwen35": [NFC, *split_by(QWEN35_WORDS)],
}
SENTENCEPIECE: list[Steps] = [
    [{"type": "Prepend", "prepend": "▁"}, SPACE_MARK],
    [METASPACE | {"prepend_scheme": "first"}],
    [METASPACE | {"prepend_scheme": "always"}],
]
# GGUF has no list of end tokens. llama.cpp stops at the token in each of these roles.
END_ROLES = ("eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad")


def add_vocabulary(writer: Any, tokenizer: Tokenizer) -> None:
    from gguf import TokenType

    inner = tokenizers.Tokenizer.from_str(tokenizer.to_huggingface())
    spec = json.loads(inner.to_str())  # in today's spelling
    model, steps = spec["model"], flattened(spec["normalizer"]) + flattened(spec["pre_tokenizer"])
    name = next((name for name, known in BYTE_LEVEL.items() if steps == known), None)
    if tokenizer.kind == "char":
        name = "gpt-2"
    pieces = model.get("byte_fallback") and steps in SENTENCEPIECE
    if model["type"] != "BPE" or not (name or pieces):
        raise UserError(
            "llama.cpp would give other token ids: this tokenizer "
            f"({', '.join(part['type'] for part in [*steps, model])}) is unlike GPT-2's, "
            "SmolLM's, Llama's and Qwen's. Use --format hf"
        )
    tokens = [f"[PAD{index}]" for index in range(tokenizer.vocab_size)]
    types = [TokenType.UNUSED] * len(tokens)
    for token, index in model["vocab"].items():
        tokens[index], types[index] = token, TokenType.NORMAL
    merges = model["merges"]
    if tokenizer.kind == "char":
        # As byte-level BPE whose only merges put characters back together.
        tokens[:-1] = spelled = [spell(token) for token in tokenizer.tokens[:-1]]
        merges = sorted({(token[:i], token[i]) for token in spelled for i in range(1, len(token))})
    if name:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        # The list may not be empty. No byte is spelled ▁, so that merge never applies.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["▁ ▁"])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(True)
        # It joins the pair whose result scores highest, so an earlier merge gets a higher score.
        scores = {"".join(pair): -float(rank) for rank, pair in reversed([*enumerate(merges)])}
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
        for index, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[index] = TokenType.BYTE
    if NFC in steps:
        note("llama.cpp skips this tokenizer's NFC step: give it text in NFC.")

    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_vocab_size(len(tokens))
    writer.add_token_list(tokens)
    writer.add_token_types(types)

    start = tokenizer.start_id
    writer.add_bos_token_id(named_id(tokenizer, "bos_token") if start is None else start)
    writer.add_add_bos_token(start is not None)
    writer.add_add_eos_token(False)
    # eos_token comes first, since templates read it.
    ends = list(dict.fromkeys([named_id(tokenizer, "eos_token"), *tokenizer.end_ids]))
    for role, index in zip(END_ROLES, ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", index)
    if left_out := ends[len(END_ROLES) :]:
        note(f"GGUF holds {len(END_ROLES)} end tokens, so llama.cpp may not stop at {left_out}.")
    writer.add_chat_template(tokenizer.chat_template or "")  # an empty text is not written


def flattened(step: Settings | None) -> Steps:
    if step is None:
        return []
    if step["type"] != "Sequence":
        step.pop("trim_offsets", None)  # which changes no id
        return [step]
    inner = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for part in inner for leaf in flattened(part)]
