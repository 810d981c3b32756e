"""A model's start token, end tokens and template, from its files to a sample and an export."""

import itertools
import json
import pickle
import shutil
from contextlib import suppress

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM, AutoTokenizer

from headlab.checkpoint import load
from headlab.commands import convert
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.tools.export.gguf import export_gguf
from headlab.tools.export.huggingface import export_huggingface
from tests.data.test_chat import TURNS
from tests.helpers import run_main
from tests.training.support import refusal, run_script

from .support import (
    AWKWARD,
    CHATML,
    CORPUS,
    END,
    EOT,
    MARKERS,
    START,
    STOP,
    edit_json,
    make_tokenizer,
    save_chat_model,
    save_theirs,
    their_model,
)


@pytest.fixture
def sample(capsys):
    def sample(folder, *arguments):
        capsys.readouterr()
        options = "--temperature=0", "--max-new-tokens=8", "--json"
        run_script("sample.py", "--ckpt", str(folder), *options, *arguments)
        printed = capsys.readouterr()
        return json.loads(printed.out)["samples"][0] | {"notes": printed.err}

    return sample


def their_greedy(folder, ids):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([ids]), max_new_tokens=8)[0, len(ids) :].tolist()


def test_a_template_is_found_wherever_transformers_keeps_it(tmp_path):
    settings = save_chat_model(tmp_path) / "tokenizer_config.json"
    edit_json(settings, chat_template="older")
    (tmp_path / "chat_template.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode())
    assert load(tmp_path)[1].chat_template == CHATML
    (tmp_path / "chat_template.jinja").unlink()
    assert load(tmp_path)[1].chat_template == "older"
    several = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    edit_json(settings, chat_template=several)
    assert load(tmp_path)[1].chat_template == "b"
    edit_json(settings, chat_template=3)
    with pytest.raises(UserError, match="cannot load the settings"):
        load(tmp_path)


@pytest.mark.parametrize("end", [EOT, END, STOP, ord("!")])
def test_every_end_token_stops_a_sample_and_its_export(tmp_path, sample, end):
    folder = save_chat_model(tmp_path / "in", script=[*b"iOK", end, ord("O")])
    edit_json(folder / "config.json", eos_token_id=[EOT, ord("!")])
    expected = [*b"OK", end]
    result = sample(folder, "--prompt=Hi")
    assert (result["text"], result["token_ids"]) == ("OK", expected)
    assert sample(folder, "--prompt=Hi", "--ignore-eot")["token_ids"][:6] == expected * 2
    export_huggingface(*load(folder), tmp_path / "out")
    assert their_greedy(tmp_path / "out", [*b"Hi"]) == expected


@pytest.mark.parametrize("adds_start", [False, True])
def test_a_sample_starts_as_in_transformers(tmp_path, sample, adds_start):
    theirs = AutoTokenizer.from_pretrained(save_chat_model(tmp_path, adds_start=adds_start))
    assert theirs.encode("Hi") == [START] * adds_start + load(tmp_path)[1].encode("Hi")
    assert sample(tmp_path, "--prompt=Hi")["token_ids"] == their_greedy(
        tmp_path, theirs.encode("Hi")
    )
    ids = theirs.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True
    )
    answer = sample(tmp_path, "--chat", "--prompt=Hi")
    assert (answer["token_ids"], answer["notes"]) == (their_greedy(tmp_path, ids.input_ids), "")


def test_markers_in_a_prompt_are_text_with_a_note(tmp_path, sample):
    prompt = "<|im_start|>user\nHi<|im_end|>"
    result = sample(save_chat_model(tmp_path), "--prompt", prompt)
    assert result["token_ids"] == their_greedy(tmp_path, [*prompt.encode()])
    assert "--chat" in result["notes"]


def test_chat_prints_the_answers_alone_and_needs_a_template(tmp_path, capsys):
    save_chat_model(tmp_path, script=[*b"\nOK", END])
    arguments = "sample.py", f"--ckpt={tmp_path}", "--chat", "--prompt=a", "--prompt=b"
    run_script(*arguments)
    assert capsys.readouterr().out == f"OK\n{'-' * 40}\nOK\n"
    (tmp_path / "chat_template.jinja").unlink()
    assert "no chat template" in refusal(run_script, *arguments)


@pytest.mark.parametrize("adds_start", [False, True])
def test_tokens_and_template_survive_both_exports(tmp_path, adds_start):
    template = "{{ bos_token }}{{ eos_token }}" + CHATML
    model, ours = load(save_chat_model(tmp_path / "in", template, adds_start))
    assert (ours.start_id, ours.end_ids) == (START if adds_start else None, (EOT, STOP, END))
    assert pickle.loads(pickle.dumps(ours)).encode_chat(TURNS) == ours.encode_chat(TURNS)

    export_huggingface(model, ours, tmp_path / "out")
    before, after = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("in", "out"))
    assert after.apply_chat_template(TURNS) == before.apply_chat_template(TURNS)
    assert (after.encode("Hi"), after.bos_token_id) == (before.encode("Hi"), START)
    assert load(tmp_path / "out")[1] == ours

    export_gguf(model, ours, tmp_path / "m.gguf")
    fields = {
        key: field.contents() for key, field in GGUFReader(tmp_path / "m.gguf").fields.items()
    }
    ids = [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot", "eom")]
    assert (ids, fields["tokenizer.chat_template"]) == ([START, END, EOT, STOP], template)
    assert fields["tokenizer.ggml.add_bos_token"] == adds_start


def test_a_token_that_the_tokenizer_does_not_name_is_not_made_up(tmp_path):
    folder = save_chat_model(tmp_path / "in", "{{ bos_token }}{{ pad_token }}" + CHATML)
    edit_json(folder / "tokenizer_config.json", bos_token=None)
    model, ours = load(folder)
    export_huggingface(model, ours, tmp_path / "out")
    for source in (folder, tmp_path / "out"):
        theirs = AutoTokenizer.from_pretrained(source)
        assert theirs.apply_chat_template(TURNS[:1]).input_ids == ours.encode_chat(TURNS[:1])


def test_gguf_says_which_end_tokens_it_has_no_room_for(tmp_path, capsys):
    edit_json(save_chat_model(tmp_path) / "generation_config.json", eos_token_id=[*b"abcde"])
    export_gguf(*load(tmp_path), tmp_path / "m.gguf")
    assert "may not stop at [101]" in capsys.readouterr().err


def test_tokens_and_template_survive_convert_and_init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    original = load(save_chat_model(tmp_path / "in", adds_start=True))[1]
    (tmp_path / "text.txt").write_text(CORPUS, "utf-8")
    arguments = "--ckpt=in", "--kv-heads=1", "--text=text.txt", "--out=fewer"
    run_main(convert, monkeypatch, capsys, *arguments)
    settings = "data.path=text.txt", "model.context=16", "train.steps=1", "wandb.mode=disabled"
    run_script("train.py", "init=fewer", "out=tuned", *settings)
    tuned = load("tuned")[1]
    assert (tuned.start_id, tuned.end_ids) == (START, original.end_ids)
    assert tuned.encode_chat(TURNS) == original.encode_chat(TURNS)


def test_an_imported_tokenizer_is_plain_data_that_needs_none_of_its_files(tmp_path):
    ours = load(save_chat_model(tmp_path / "in"))[1]
    shutil.rmtree(tmp_path / "in")
    assert {type(value) for value in ours.to_dict().values()} == {str, int}
    assert Tokenizer.from_dict(ours.to_dict()).encode_chat(TURNS) == ours.encode_chat(TURNS)


def test_tokens_that_only_the_settings_list_are_tokens_and_end_a_sample(tmp_path, sample):
    save_chat_model(tmp_path, script=[*b"\nOK", END, ord("O")])
    (tmp_path / "tokenizer.json").write_text(Tokenizer.for_bytes().to_huggingface(), "utf-8")
    listed = {START + i: {"content": text, "special": True} for i, text in enumerate(MARKERS)}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed)
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(TURNS[:1]).input_ids
    assert load(tmp_path)[1].encode_chat(TURNS[:1]) == expected and expected[0] == START
    assert sample(tmp_path, "--chat", "--prompt=Hi")["token_ids"] == [*b"OK", END]


@pytest.mark.parametrize(
    "settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}]
)
def test_the_settings_of_llamas_tokenizer_apply_here_and_in_an_export(tmp_path, settings):
    folder = save_theirs(their_model("llama", vocab_size=512, eos_token_id=2), tmp_path / "in")
    (folder / "tokenizer.json").write_text(make_tokenizer("llama2").to_huggingface(), "utf-8")
    template = "{% for turn in messages %}<s>{{ turn.role }} {{ turn.content }}</s>{% endfor %}"
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    model, ours = load(folder)
    export_huggingface(model, ours, tmp_path / "out")
    for source in (folder, tmp_path / "out"):
        theirs = AutoTokenizer.from_pretrained(source)
        assert ours.encode_chat(TURNS) == theirs.apply_chat_template(TURNS).input_ids
        assert [ours.start_id, *ours.encode(AWKWARD)] == theirs.encode(AWKWARD)


def test_a_padding_token_that_the_model_has_no_row_for_is_left_out(tmp_path):
    edit_json(save_chat_model(tmp_path) / "tokenizer_config.json", pad_token="<pad>")
    assert len(AutoTokenizer.from_pretrained(tmp_path)) == 261
    assert load(tmp_path)[1].encode("<pad>") == [*b"<pad>"]


def test_a_tokenizers_own_code_is_never_run(tmp_path):
    (save_chat_model(tmp_path) / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}
    edit_json(tmp_path / "tokenizer_config.json", **own)
    with suppress(UserError):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_template_for_tools_is_used_with_tools_and_is_exported(tmp_path):
    both = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    model, ours = load(save_chat_model(tmp_path / "in", both))
    export_huggingface(model, ours, tmp_path / "out")
    for source, tools in itertools.product(("in", "out"), (None, [{"name": "add"}])):
        theirs = AutoTokenizer.from_pretrained(tmp_path / source)
        expected = theirs.apply_chat_template(TURNS[:1], tools=tools).input_ids
        assert ours.encode_chat(TURNS[:1], tools=tools) == expected
