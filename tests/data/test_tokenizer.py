import json
import pickle
import sysconfig
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import example, given, strategies as st

from headlab.completion import Row
from headlab.data import DataError, Tokenizer
from headlab.data.bpe import BpeTokenizer
from headlab.data.characters import CharTokenizer
from headlab.data.imported import ImportedTokenizer
from headlab.data.tokenizer import CHUNK, EOT, chunks
from headlab.data.tokenizer_json import spell
from tests.helpers import python

from .helpers import prose

HARD = f"আমি বাংলায় গান গাই a 日本 🙂 👩‍💻 \x00\x01\x1b\x7f\r\n\t\ufeff {EOT} it's  1234\n\n\n  x "
KINDS = ["bpe", "bytes", "char", "byte-level", "sentencepiece"]
slow = pytest.mark.slow


def sentencepiece():
    """Laid out as Llama 2's tokenizer.json is."""
    pieces = ["<unk>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    inner, n, d = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    inner.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    inner.add_special_tokens(["<unk>", "</s>"])
    return inner


@cache
def make(kind):
    match kind:
        case "bpe":
            return BpeTokenizer.train([prose(2000), HARD * 5], 400)
        case "char":
            return CharTokenizer.train([HARD.encode(), prose(200).encode()])
        case "byte-level":
            return ImportedTokenizer(json=make("bpe").to_huggingface(), eot_token=EOT)
        case "sentencepiece":
            return ImportedTokenizer(json=sentencepiece().to_str(), eot_token="</s>")
        case "gpt2":
            return BpeTokenizer.gpt2()
    return Tokenizer.for_bytes()


every_kind = pytest.mark.parametrize("kind", [*KINDS, pytest.param("gpt2", marks=slow)])
# SentencePiece cannot tell its own word mark from a space.
any_text = st.text(st.characters(codec="utf-8", exclude_characters="▁") | st.sampled_from(HARD))


@every_kind
@given(text=any_text)
@example(text=HARD)
def test_round_trip(kind, text):
    tokenizer = CharTokenizer.train([text.encode()]) if kind == "char" else make(kind)
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.eot_id not in ids
    assert all(type(i) is int and 0 <= i < tokenizer.vocab_size for i in ids)


@pytest.mark.parametrize(
    "kind", [*KINDS[:3], *(pytest.param(kind, marks=slow) for kind in [*KINDS[3:], "gpt2"])]
)
def test_a_million_spaces_round_trip(kind):
    text = " " * 1_000_000 + "a"
    assert make(kind).decode(make(kind).encode(text)) == text


@every_kind
def test_streamed_pieces_join_to_the_whole(kind):
    tokenizer, stream = make(kind), Row(make(kind), "", ())
    pieces = [stream.push(i) for i in [*tokenizer.encode("a 日本 🙂"), tokenizer.eot_id]]
    # After a prompt, SentencePiece's space before the first word is real.
    assert "".join(pieces) + stream.flush() == " " * (kind == "sentencepiece") + "a 日本 🙂"


def test_flush_marks_an_unfinished_character():
    stream = Row(Tokenizer.for_bytes(), "", ())
    assert (stream.push(0xE6), stream.flush()) == ("", "\ufffd")


@every_kind
def test_saved_tokenizer_is_the_same_tokenizer(kind):
    tokenizer = make(kind)
    assert {type(value) for value in tokenizer.to_dict().values()} <= {str, int}
    saved = Tokenizer.from_dict(json.loads(json.dumps(tokenizer.to_dict())))
    for copy in (saved, pickle.loads(pickle.dumps(tokenizer))):
        assert (copy, copy.encode(HARD)) == (tokenizer, tokenizer.encode(HARD))


def test_format_one_stays_readable():
    tokens = make("bpe").to_dict()["tokens"].split()[:256]
    bpe = Tokenizer.from_dict({"format": 1, "kind": "bpe", "tokens": " ".join([*tokens, "IGE="])})
    assert (bpe.encode("b a"), bpe.eot_id) == ([98, 256], 257)
    assert Tokenizer.from_dict({"format": 1, "kind": "char", "alphabet": "ab"}).encode("ba") == [
        1,
        0,
    ]
    with pytest.raises(DataError, match="newer headlab"):
        Tokenizer.from_dict({"format": 2, "kind": "bytes"})


@every_kind
def test_exported_tokenizer_gives_the_same_ids(kind):
    exported = tokenizers.Tokenizer.from_str(make(kind).to_huggingface())
    text = (HARD + prose(100)).replace(EOT, "")
    assert exported.encode(text).ids == make(kind).encode(text)
    assert exported.decode(make(kind).encode(text)) == text
    assert exported.get_vocab_size() == make(kind).vocab_size


@given(text=any_text)
def test_tiktoken_and_tokenizers_agree(text):
    assert make("bpe").encode(text) == make("byte-level").encode(text)


@pytest.mark.parametrize("unit", ["a b  ", "日本。", "আমি গাই\n", "it's,1"])
def test_cutting_a_long_text_leaves_its_ids_alone(unit):
    tokenizer, text = make("bpe"), unit * (CHUNK // len(unit.encode()) + 99)
    assert len(list(chunks([text.encode()]))) == 2
    assert tokenizer.encode(text) == tokenizer._encoding.encode_ordinary(text)


def test_a_cut_adds_no_sentencepiece_word_mark():
    text = "a b " * (CHUNK // 4 + 9)
    assert make("sentencepiece").encode(text) == sentencepiece().encode(text).ids


def test_a_missing_character_is_named():
    vocab = json.loads(Tokenizer.for_bytes().to_huggingface())
    del vocab["model"]["vocab"][spell(b"\x04")]
    for tokenizer in (make("char"), ImportedTokenizer(json=json.dumps(vocab), eot_token=EOT)):
        with pytest.raises(DataError, match=r"U\+0004"):
            tokenizer.encode("a\x04")
    with pytest.raises(DataError, match="'🦊'"):
        make("char").encode("🦊")
    with pytest.raises(DataError, match=r"U\+DCE9"):
        make("bpe").encode("caf\udce9")


@pytest.mark.parametrize("wrong", [-1, 257])
def test_an_id_outside_the_vocabulary_is_refused(wrong):
    with pytest.raises(DataError, match=f"Token {wrong} "):
        Tokenizer.for_bytes().decode([97, wrong])


@slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_ids_equal_those_of_transformers(model):
    from huggingface_hub import hf_hub_download
    from transformers import PreTrainedTokenizerFast

    # AutoTokenizer would rebuild SmolLM2's as GPT-2's, and lose the step that splits digits.
    theirs = PreTrainedTokenizerFast.from_pretrained(model, eos_token=EOT)
    saved = Path(hf_hub_download(model, "tokenizer.json")).read_text("utf-8")
    ours = make("gpt2") if "gpt2" in model else ImportedTokenizer(json=saved, eot_token=EOT)
    code = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text("utf-8")
    text = code * 6 + HARD
    ids = theirs(text, add_special_tokens=False, split_special_tokens=True).input_ids
    assert (ours.encode(text), ours.eot_id) == (ids, theirs.eos_token_id)
    assert ours.decode(ids) == text
    if "gpt2" in model:
        merges = [" ".join(pair) for pair in json.loads(ours.to_huggingface())["model"]["merges"]]
        assert merges == json.loads(saved)["model"]["merges"]
    else:
        with pytest.raises(DataError, match=r"U\+0004"):
            ours.encode("\x04")


def test_an_imported_tokenizer_gives_back_the_dict_that_it_was_read_from():
    inner = sentencepiece()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<unk> $A", None, [("<unk>", 0)]
    )
    state = {"format": 1, "kind": "huggingface", "json": inner.to_str(), "eot_token": "</s>"}
    tokenizer = Tokenizer.from_dict(state)
    assert json.dumps(tokenizer.to_dict()) == json.dumps(state)
    assert [tokenizer.start_id, *tokenizer.encode("a b")] == inner.encode("a b").ids
    assert (tokenizer.end_ids, tokenizer.chat_template) == ((1,), None)


@pytest.mark.parametrize(
    "state", [{"kind": "bpe"}, {"kind": "char", "alphabet": 3}, {"kind": "other"}, {}]
)
def test_a_damaged_dict_is_refused(state):
    with pytest.raises(DataError, match="damaged"):
        Tokenizer.from_dict({"format": 1} | state)


def test_a_tokenizer_made_here_loads_nothing_for_imported_ones():
    program = """
import sys
from headlab.data import Tokenizer
Tokenizer.from_dict({"format": 1, "kind": "bpe", "tokens": "YQ=="}).encode("a")
chat = {"headlab.data.imported", "headlab.data.chat", "headlab.data.conversations"}
print(*{"tokenizers", "transformers", "jinja2", *chat} & sys.modules.keys())
"""
    assert python("-c", program).stdout == "\n"
