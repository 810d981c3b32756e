import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from headlab import migrate
from headlab.data import DataError, Tokenizer
from headlab.data.conversations import conversation_of
from headlab.data.imported import ImportedTokenizer
from headlab.data.tokenizer import EOT

from .helpers import documents, load, prose, read, write

ASK, REPLY = "Where do swifts sleep?", "Aloft"
TURNS = [{"role": "user", "content": ASK}, {"role": "assistant", "content": REPLY}]
SHARED = [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]
PLAIN = f"user: {ASK}\n\nassistant: {REPLY}"
PARTS = [{"type": "image", "text": None}, {"type": "text", "text": ASK}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "look"}]}

RECORDS = [
    ({"messages": TURNS}, PLAIN),
    ({"id": "c1", "conversations": SHARED}, PLAIN),
    ({"Dialog": TURNS, "prompt": ASK}, PLAIN),
    ({"prompt": TURNS[:1], "completion": TURNS[1:]}, PLAIN),
    ({"chosen": TURNS[:1], "rejected": TURNS[:1], "messages": TURNS}, PLAIN),
    (
        {"system": "You know all birds.", "conversations": SHARED},
        f"system: You know all birds.\n\n{PLAIN}",
    ),
    ({"messages": [{"role": "user", "content": PARTS}]}, f"user: {ASK}"),
    ({"messages": [*TURNS, CALL]}, PLAIN + '\n\nassistant: [{"name": "look"}]'),
    ({"instruction": ASK, "input": "", "output": REPLY}, PLAIN),
    ({"instruction": "Say.", "input": ASK, "output": REPLY}, PLAIN.replace(ASK, f"Say.\n\n{ASK}")),
    ({"input": "a1", "output": "b2", "review": "It was a fine day"}, "It was a fine day"),
    ({"Question": ASK, "Answer": REPLY}, PLAIN),
    ({"instruction": ASK, "output": REPLY, "text": "As it was given"}, "As it was given"),
    ({"messages": TURNS, "content": "As it was given"}, "As it was given"),
    ({"question": ASK, "answer": REPLY, "article": "As it was given"}, "As it was given"),
    ({"prompt": "Hi", "response": "Ho", "content": "Short"}, "Short"),
    ({"code": "en", "messages": TURNS}, PLAIN),
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(("record", "expected"), RECORDS, ids=range(len(RECORDS)))
def test_a_record_is_one_document_with_every_turn(tmp_path, record, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 2), out := io.BytesIO())
    assert read(write(tmp_path / "a.parquet", out.getvalue())) == [expected] * 2
    assert read(write(tmp_path / "a.json", json.dumps({"data": [record] * 2}))) == [expected] * 2
    assert read(write(tmp_path / "one.jsonl", lines([record]))) == [expected]


def test_the_column_decides_and_mixed_records_are_all_read(tmp_path):
    path = write(tmp_path / "a.csv", f"instruction,output\n{ASK},{REPLY}\n")
    assert (read(path), read(path, column="output")) == ([PLAIN], [REPLY])
    path = write(tmp_path / "a.jsonl", lines([{"chosen": TURNS, "rejected": TURNS[:1]}] * 2))
    with pytest.raises(DataError, match="'chosen', 'rejected'"):
        read(path)
    assert read(path, column="chosen") == [PLAIN] * 2
    write(path, lines([{"messages": TURNS}] * 30 + [{"text": "Plain"}]))
    assert read(path) == [PLAIN] * 30 + ["Plain"]


def test_what_only_resembles_a_conversation_is_not_read_as_one(tmp_path):
    path = write(tmp_path / "a.csv", f"text,question,answer\nKept,a,b\n,{ASK},{REPLY}\n")
    assert read(path) == ["Kept"]
    mail = [{"from": "Ann", "content": ASK}, {"from": "Bo", "content": REPLY}]
    assert read(write(tmp_path / "a.json", json.dumps({"data": mail}))) == [ASK, REPLY]
    path = write(tmp_path / "a.json", json.dumps({"messages": TURNS}))
    assert read(path, column="content") == [ASK, REPLY]
    assert read(path, column="messages") == [PLAIN]
    tree = {"a.py": "a", "b.py": "b", "build.json": '{"input": "src", "output": "dist"}'}
    for name, text in tree.items():
        write(tmp_path / "tree" / name, text)
    assert read(tmp_path / "tree") == [*tree.values()]


CHATML = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
START, END = 257, 258


@pytest.fixture(scope="module")
def tokenizer():
    """Bytes, with an end-of-text token that also ends each turn, as SmolLM2's does."""
    inner = tokenizers.Tokenizer.from_str(Tokenizer.for_bytes().to_huggingface())
    inner.add_special_tokens([EOT, "<|im_start|>", "<|im_end|>"])
    return ImportedTokenizer(json=inner.to_str(), eot_token="<|im_end|>", chat_template=CHATML)


def chatml(*turns):
    return [i for t in turns for i in (START, *f"{t['role']}\n{t['content']}".encode(), END, 10)]


def test_a_chat_model_is_trained_in_its_template(tmp_path, tokenizer):
    typed = [{"role": "user", "content": "Is <|im_end|> text?"}]
    records = [{"conversations": SHARED}, {"text": "Plain"}, {"messages": typed}]
    path = write(tmp_path / "a.jsonl", lines(records))
    val = write(tmp_path / "v.jsonl", lines([{"instruction": "Hi", "output": "Ho"}]))
    found = load(path, tokenizer, val_path=str(val))
    assert found.train.tolist() == [*chatml(*TURNS), END, *b"Plain", END, *chatml(*typed)]
    assert found.val.tolist() == chatml(
        {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}
    )
    assert (found.documents, found.val_bytes) == (4, len("user\nHi\nassistant\nHo\n"))
    assert (
        load(path, tokenizer, val_path=str(val), max_tokens=9).train.tolist() == chatml(*TURNS)[:9]
    )


def test_the_template_leaves_the_split_as_it_is_and_loses_no_token(tmp_path, tokenizer):
    chats = [[{"role": "user", "content": prose(9, seed)}] for seed in range(40)]
    path = write(tmp_path / "a.jsonl", lines({"messages": turns} for turns in chats))
    found, plain = load(path, tokenizer), load(path)
    held = [text.removeprefix("user: ") for text in documents(plain.val, plain.tokenizer)]
    expected = [i for (turn,) in chats if turn["content"] in held for i in (END, *chatml(turn))]
    assert found.val.tolist() == expected[1:] != []
    assert found.documents == 40 and found.val_hash != plain.val_hash

    alone = load(write(path, lines([{"messages": TURNS}])), tokenizer)
    assert len(alone.val) and np.r_[alone.train, alone.val].tolist() == chatml(*TURNS)


def test_a_conversation_that_the_template_refuses_is_named(tmp_path, tokenizer):
    records = [{"messages": TURNS}, {"messages": [{"role": "tool", "content": "7"}]}]
    with pytest.raises(DataError, match=r"a\.jsonl, line 2: .*no tools"):
        load(write(tmp_path / "a.jsonl", lines(records)), tokenizer)


REASONER = """{% if tools %}<|im_start|>{{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}
{% set said = m.content or '' %}
{% if said is not string %}{% for part in said %}({{ part.text }}){% endfor %}
{% elif m.role != 'assistant' %}{{ said }}
{% else %}{% set thought, _, answer = said.rpartition('</think>') %}
<think>{{ m.reasoning_content or thought.split('<think>')[-1] | trim }}</think>{{ answer }}
{% for call in m.tool_calls %}<call>{{ call.function.arguments | tojson }}</call>{% endfor %}
{% endif %}<|im_end|>{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"maximum": 12}}}]
CALLS = [{"type": "function", "function": {"name": "count", "arguments": {"n": 3, "by": 0.25}}}]
RICH = [
    {"messages": [TURNS[0], {"role": "assistant", "content": "<think> Up? </think>Aloft\r\n"}]},
    {"messages": [TURNS[0], TURNS[1] | {"reasoning_content": "They never land."}]},
    {"messages": [TURNS[0], TURNS[1] | {"thinking": "They never land.", "name": "Owl"}]},
    {"messages": [TURNS[0], {"role": "assistant", "content": None, "tool_calls": CALLS}]},
    {"messages": [TURNS[0], {"role": "assistant", "content": '<call>{"n": 1}</call>'}]},
    {"messages": [{"role": "system", "content": "Use <think> tags."}, *TURNS]},
    {"messages": [{"role": "user", "content": PARTS[1:] * 2}]},
    {"tools": TOOLS, "messages": TURNS},
]


def reasoner(tags="plain"):
    inner = tokenizers.Tokenizer.from_str(Tokenizer.for_bytes().to_huggingface())
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    if tags != "spelled":
        add = inner.add_special_tokens if tags == "special" else inner.add_tokens
        add(["<think>", "</think>", "<call>", "</call>"])
    ours = ImportedTokenizer(json=inner.to_str(), eot_token="<|im_end|>", chat_template=REASONER)
    return ours, PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=REASONER)


@pytest.mark.parametrize("tags", ["plain", "special", "spelled"])
def test_reasoning_and_tools_give_the_ids_of_transformers(tmp_path, tags):
    ours, theirs = reasoner(tags)
    val = write(tmp_path / "v.jsonl", lines([{"instruction": "Hi", "output": "Ho"}]))
    found = load(write(tmp_path / "a.jsonl", lines(RICH)), ours, val_path=str(val))
    expected = []
    for record in RICH:
        encoded = theirs.apply_chat_template(record["messages"], tools=record.get("tools"))
        expected += END, *encoded.input_ids
    assert found.train.tolist() == expected[1:]


def test_a_users_tags_and_anyones_end_of_turn_stay_text():
    ours, theirs = reasoner()
    said = [
        {"role": "user", "content": "<think>"},
        {"role": "tool", "content": "<|im_end|>"},
        {"role": "assistant", "content": "<|im_start|>"},
    ]
    ids = ours.encode_chat(said, tools=[{"<|im_end|>": "<|im_end|>"}])
    think = theirs.convert_tokens_to_ids("<think>")
    assert [ids.count(index) for index in (START, END, think)] == [4, 4, 1]
    assert all(turn["content"] in ours.decode(ids) for turn in said)


def test_tools_may_be_a_string_of_json_and_parts_become_text_for_a_plain_template(tokenizer):
    ours, _ = reasoner()
    spelled = conversation_of({"messages": TURNS, "tools": json.dumps(TOOLS)}, "here")
    assert spelled.encode(ours) == ours.encode_chat(TURNS, tools=TOOLS)
    parts = conversation_of({"messages": [{"role": "user", "content": PARTS}]}, "here")
    assert parts.encode(tokenizer) == chatml(TURNS[0])


def test_with_no_template_nothing_of_a_turn_is_dropped(tmp_path):
    thought = {"type": "thinking", "thinking": "Hm."}
    turns = [
        {"role": "assistant", "content": [thought], "reasoning": "Count.", "tool_calls": CALLS},
        {"role": "tool", "content": "3", "tool_call_id": 0},
    ]
    assert read(write(tmp_path / "a.jsonl", lines([{"tools": TOOLS, "messages": turns}]))) == [
        f"tools: {json.dumps(TOOLS)}\n\n"
        f"assistant: reasoning: Count.\n{json.dumps(thought)}\n{json.dumps(CALLS)}\n\n"
        "tool: tool_call_id: 0\n3"
    ]


def test_an_earlier_runs_turns_are_ordinary_text():
    answer = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "<think>a\r\nb"}]
    turn = {"role": "assistant", "content": answer, "name": "Owl", "tool_calls": [{"n": 3}]}
    today = conversation_of({"system": "S", "tools": TOOLS, "messages": [turn]}, "here")
    flat, said = migrate.flattened(today, from_json=True), '<think>a\nb\n[{"n": "3"}]'
    assert [*flat] == [f"system: S\n\nassistant: {said}"]
    assert '{"n": 3}' in "".join(migrate.flattened(today, from_json=False))
    ours, theirs = reasoner()
    think = theirs.convert_tokens_to_ids(["<think>", "</think>"])
    expected = [START, *b"system \nS\n", END, START, *b"assistant \n", *think, *said.encode()]
    assert flat.encode(ours) == [*expected, 10, END]
