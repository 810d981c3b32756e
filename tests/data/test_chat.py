"""Chat templates and typed markers, against transformers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, strategies as st
from transformers import PreTrainedTokenizerFast

from headlab.data import DataError
from headlab.data.imported import ImportedTokenizer
from tests.pretrained.support import AWKWARD, CHATML, MARKERS, make_tokenizer

TURNS = [
    {"role": "system", "content": "Be <b>brief</b>."},
    {"role": "user", "content": f" {AWKWARD} ", "name": None},
    {"role": "assistant", "content": "42"},
]
# All that a template may count on: named tokens, whitespace control, tags, filters and helpers.
ELABORATE = """{{ bos_token }}{{ strftime_now('%Y') | length }}
{% set seen = namespace(count=0) %}
{% if tools is not none or documents is not none %}{{ raise_exception('no tools') }}{% endif %}
{% for turn in messages %}
    {% if turn.role == 'system' %}{{ turn | tojson(indent=1) }}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}[{{ turn.name }}] {{ turn.content | trim }} {{ eos_token }}{% endgeneration %}
    {{ ' ' + bos_token }} {{ seen.count }}
{% endfor %}
{% if add_generation_prompt %}Answer:{% endif %}
"""
SEPARATED = "{% for turn in messages %}<|im_start|>{{ turn.content }}<|im_end|>{% endfor %}"


def with_markers(kind, template, **flags):
    inner = tokenizers.Tokenizer.from_str(make_tokenizer(kind).to_huggingface())
    flags = {"special": True, "normalized": False} | flags
    inner.add_tokens([tokenizers.AddedToken(marker, **flags) for marker in MARKERS[:2]])
    inner.add_tokens([tokenizers.AddedToken("<plain>", normalized=False)])
    names = {"bos_token": MARKERS[0], "eos_token": MARKERS[1]}
    ours = ImportedTokenizer(
        json=inner.to_str(), eot_token=MARKERS[1], chat_template=template, **names
    )
    return ours, PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **names)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("digits", {}),
        ("llama3", {"lstrip": True, "rstrip": True}),
        ("llama2", {"normalized": True}),
        ("metaspace", {"special": False}),
    ],
)
def test_chat_ids_equal_those_of_transformers(kind, flags):
    ours, theirs = with_markers(kind, ELABORATE, **flags)
    for prompt in (False, True):
        expected = theirs.apply_chat_template(TURNS, add_generation_prompt=prompt).input_ids
        assert ours.encode_chat(TURNS, prompt) == expected


@pytest.mark.parametrize("kind", ["digits", "llama2", "metaspace"])
@pytest.mark.parametrize("special", [True, False])
def test_markers_typed_inside_a_turn_stay_text(kind, special):
    ours, theirs = with_markers(kind, SEPARATED, special=special)
    start, end = theirs.convert_tokens_to_ids(MARKERS[:2])
    # The same vocabulary, in which </s> is the only marker.
    oracle = tokenizers.Tokenizer.from_str(make_tokenizer(kind).to_huggingface())
    pieces = st.sampled_from([*MARKERS[:2], "<|im_", "end|>", " ", "a", "12", "\n"])

    @given(st.lists(pieces).map("".join))
    def check(text):
        expected = oracle.encode(f"</s>{text}", add_special_tokens=False).ids[1:]
        assert ours.encode_chat([{"role": "user", "content": text}]) == [start, *expected, end]

    check()
    ids = ours.encode_chat([{"role": "user", "content": "</s><plain>"}])
    assert theirs.convert_tokens_to_ids("</s>") not in ids
    assert ids[-2] == theirs.convert_tokens_to_ids("<plain>")


def test_threads_share_a_template():
    ours, theirs = with_markers("digits", CHATML)
    chats = [[{"role": "user", "content": str(number)}] for number in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(ours.encode_chat, chats)] == theirs.apply_chat_template(chats).input_ids


LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the memory")


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{% for %}", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'README.md' %}", "no loader"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        ("{{ '' }}", "no text"),
        ("{{ 'a' * 2000000 }}", "1,000,000 characters"),
        (LOOP, "did not finish"),
        ("{{ 9 ** (9 ** 9) }}", "did not finish"),
        pytest.param("{{ 'a' * 2 ** 31 }}", "MemoryError", marks=linux),
    ],
)
def test_a_bad_template_gives_a_clear_error(monkeypatch, template, named):
    monkeypatch.setattr("headlab.data.chat_template.MAX_SECONDS", 0.3 if "finish" in named else 5)
    with pytest.raises(DataError, match=f"chat template .*{named}"):
        with_markers("digits", template)[0].encode_chat(TURNS)


def test_a_template_works_again_after_it_was_stopped(monkeypatch):
    monkeypatch.setattr("headlab.data.chat_template.MAX_SECONDS", 1)
    ours, _ = with_markers("digits", "{% if messages[1] %}" + LOOP + "{% endif %}fine")
    with pytest.raises(DataError, match="did not finish"):
        ours.encode_chat(TURNS)
    assert ours.encode_chat(TURNS[:1]) == ours.encode("fine")


@pytest.mark.parametrize(
    ("turns", "named"), [([], "list of turns"), ([{"role": "user", "content": "\udce9"}], "DCE9")]
)
def test_a_bad_conversation_is_refused(turns, named):
    with pytest.raises(DataError, match=named):
        with_markers("digits", CHATML)[0].encode_chat(turns)


def test_a_models_own_start_token_is_no_tag():
    """<s> and </s> come as a pair, like <think> and </think>, and an answer may hold HTML."""
    saved = {"json": make_tokenizer("llama2").to_huggingface(), "eot_token": "<unk>"}
    ours = ImportedTokenizer(**saved, chat_template="{{ messages[0].content }}")
    assert ours.encode_chat([{"role": "assistant", "content": "a<s>b</s>"}]) == ours.encode(
        "a<s>b</s>"
    )
