"""Small tokenizers and transformers models, made on the spot."""

import argparse
import functools
import inspect
import itertools
import json
import textwrap

import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from headlab.checkpoint import load
from headlab.data import Tokenizer
from headlab.data.bpe import BpeTokenizer
from headlab.data.characters import CharTokenizer
from headlab.data.imported import ImportedTokenizer
from headlab.errors import UserError
from headlab.model import Generation, Sampling, with_attention
from headlab.tools.export.gguf import export_gguf
from headlab.tools.export.huggingface import export_huggingface
from tests.helpers import random_model, small_config

AWKWARD = "It's 2024:  naïve\tcafé, 日本語 🙂 12345\n\n  x = f(1) , I'LL go <|endoftext|> on ."
CORPUS = inspect.getsource(textwrap) + AWKWARD * 20
LONG_CORPUS = inspect.getsource(argparse)
KINDS = ["bytes", "char", "bpe", "digits", "llama2", "metaspace", "llama3", "qwen2", "qwen35"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def qwen_words(kind):
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    return (tokenization_qwen2 if kind == "qwen2" else tokenization_qwen3_5).PRETOKENIZE_REGEX


@functools.cache
def make_tokenizer(kind):
    if kind == "bytes":
        return Tokenizer.for_bytes()
    if kind == "char":
        return CharTokenizer.train([CORPUS.encode()])
    if kind == "bpe":
        return BpeTokenizer.train([CORPUS], 500)
    inner = sentencepiece(kind) if kind in ("llama2", "metaspace") else byte_level(kind)
    return ImportedTokenizer(json=inner.to_str(), eot_token="</s>")


def byte_level(kind):
    qwen = kind.startswith("qwen")
    words = tokenizers.Regex(qwen_words(kind) if qwen else LLAMA3_WORDS)
    steps = {
        "digits": pre_tokenizers.Digits(individual_digits=True),
        "punctuation": pre_tokenizers.Punctuation(),
    }
    first = steps.get(kind, pre_tokenizers.Split(words, "isolated"))
    inner = tokenizers.Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in steps)
    if qwen:
        inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.Sequence([first, spell])
    inner.decoder = decoders.ByteLevel()
    settings = {"initial_alphabet": spell.alphabet(), "special_tokens": ["</s>"]}
    trainer = trainers.BpeTrainer(vocab_size=500, show_progress=False, **settings)
    inner.train_from_iterator([CORPUS], trainer)
    return inner


def sentencepiece(kind):
    """Llama 2's layout: a mark for spaces, bytes for unknown characters, and <s> in front."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=250, show_progress=False)
    learner.train_from_iterator(inspect.getsource(textwrap).splitlines(), trainer)
    learned = json.loads(learner.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(pair) for pair in learned["merges"]]
    inner = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "llama2":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.add_special_tokens(special)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner


def their_model(family, **settings):
    """Built by transformers, with weights large enough that attention is far from flat."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    shape |= {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    shape |= {"max_position_embeddings": 32}
    if family != "gpt2":
        shape |= {"intermediate_size": 40, "num_key_value_heads": 2}
    if family == "smollm3":
        shape |= {"pad_token_id": None}
    if family == "deepseek_v3":
        shape |= {"num_key_value_heads": 6, "kv_lora_rank": 12, "q_lora_rank": None}
        shape |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
    if family in ("ministral", "qwen3", "qwen3_5_text"):
        shape |= {"head_dim": 16}
    if family == "qwen3_5_text":
        shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
        shape |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            gain = parameter.dim() == 1 and name.endswith("weight")
            less_one = family == "qwen3_5_text" and "linear_attn" not in name
            parameter.normal_(float(gain and not less_one), 0.25)
            if name.endswith("A_log"):
                parameter -= 3  # so that the state lasts beyond a chunk
    return model.eval()


def layout_model(kind, options, **changes):
    """Random, with the layout that `attn=KIND attn.OPTION=…` gives."""
    shape = {"layers": 4, "context": 96} | changes
    config = with_attention(small_config(**shape), kind, **options)
    model = random_model(**{"pattern": config.pattern} | shape)
    for name, parameter in model.named_parameters():
        if name.endswith("log_rate"):
            parameter.data -= 3  # so that the state lasts beyond a chunk
    return model


def save_theirs(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text(Tokenizer.for_bytes().to_huggingface(), "utf-8")
    return folder


def edit_json(path, drop=(), **changes):
    contents = {k: v for k, v in json.loads(path.read_bytes()).items() if k not in drop}
    path.write_text(json.dumps(contents | changes))


@torch.no_grad()
def assert_same_logits(ours, theirs, ids, tolerance=1e-4):
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=tolerance, rtol=0)


def assert_only_headlab_holds(model, folder, reason):
    """GGUF refuses it and leaves nothing. For transformers it is written, and comes back."""
    with pytest.raises(UserError, match=reason):
        export_gguf(model, Tokenizer.for_bytes(), folder / "new" / "out")
    assert list(folder.iterdir()) == []
    assert export_huggingface(model, Tokenizer.for_bytes(), folder) == "headlab"
    back = load(folder)[0]
    assert back.config == model.config
    torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=0, rtol=0)


def greedy(model, tokenizer, ids, count, **options):
    steps = Generation(model, [ids], count, Sampling(0), vocab_size=tokenizer.vocab_size, **options)
    return [step[0] for step in steps]


CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>", "<|stop|>"]
EOT, START, END, STOP = range(256, 260)


def save_chat_model(folder, template=CHATML, adds_start=False, script=()):
    """Saved by transformers, with another end token in each file that can name one.

    With a `script` of distinct tokens, the model follows each of them with the next.
    """
    from transformers import PreTrainedTokenizerFast

    model = their_model("llama", vocab_size=260, bos_token_id=START, max_position_embeddings=128)
    with torch.no_grad():
        for feature, (token, following) in enumerate(itertools.pairwise(script)):
            model.model.embed_tokens.weight[token] = 1000 * torch.eye(48)[feature]
            model.lm_head.weight[following, feature] = 20
    model.generation_config.eos_token_id = [EOT, STOP]
    model.save_pretrained(folder)
    inner = tokenizers.Tokenizer.from_str(Tokenizer.for_bytes().to_huggingface())
    inner.add_special_tokens(MARKERS)
    if adds_start:
        start = [(MARKERS[0], START)]
        inner.post_processor = processors.TemplateProcessing(f"{MARKERS[0]} $A", None, start)
    names = {"bos_token": MARKERS[0], "eos_token": MARKERS[1], "chat_template": template}
    PreTrainedTokenizerFast(tokenizer_object=inner, **names).save_pretrained(folder)
    return folder
