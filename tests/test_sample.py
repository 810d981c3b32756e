import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from headlab import checkpoint, native
from headlab.__main__ import main
from headlab.completion import Row
from headlab.data import Tokenizer
from headlab.native.step import Step
from tests.helpers import ROOT, needs_gcc, python, random_model

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # by other tests
LETTERS = Tokenizer.from_dict(
    {"format": 1, "kind": "char", "alphabet": "abcdefghijklmnopqrstuvwxyzé"}
)


def command(*arguments):
    with mock.patch("sys.argv", ["headlab", *arguments]):
        main()


def refusal(*arguments):
    with pytest.raises(SystemExit, match=r"^error: ") as stopped:
        command(*arguments)
    return stopped.value.code


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("headlab.tools.speed.LIMIT_SECONDS", 0)
    checkpoint.save("runs/new/last.ckpt", random_model(vocab_size=LETTERS.vocab_size), LETTERS)


@pytest.fixture
def sample(capsys):
    def sample(*arguments):
        command("sample", "--json", "--ignore-eot", "--max-new-tokens=40", *arguments)
        return json.loads(capsys.readouterr().out)

    return sample


def test_the_newest_run_streams_what_json_reports(sample, capsys):
    checkpoint.save("runs/old/last.ckpt", random_model(), Tokenizer.for_bytes())
    os.utime("runs/old/last.ckpt", (0, 0))
    result = sample("--ckpt", "runs/new", "--prompt", "abc")
    command("sample", "--ckpt", "--prompt=abc", "--ignore-eot", "--max-new-tokens=40")
    assert capsys.readouterr().out == f"abc{result['samples'][0]['text']}\n"
    assert len(result["samples"][0]["token_ids"]) == 40
    assert result["kv_cache_bytes"] == 32 * (2 * 2 * 2 * 8) * 4
    assert sample("--prompt", "abc", "--no-cache")["samples"] == result["samples"]


def test_half_precision_halves_the_cache(sample):
    assert 2 * sample("--dtype=bf16")["kv_cache_bytes"] == sample("--dtype=fp32")["kv_cache_bytes"]


def test_an_empty_prompt_and_zero_new_tokens(sample):
    assert len(sample("--prompt", "")["samples"][0]["token_ids"]) == 40
    assert sample("--max-new-tokens=0")["samples"] == [{"prompt": "", "text": "", "token_ids": []}]


def test_a_stop_string_across_tokens_ends_only_its_row(sample):
    prompts = ["--prompt=a", "--prompt=hello", "--prompt=abracadabra"]
    free = sample(*prompts)["samples"]
    text = free[1]["text"]
    others = free[0]["text"] + free[2]["text"]
    stop = next(text[i : i + 2] for i in range(3, 30) if text[i : i + 2] not in others)
    stopped = sample(*prompts, "--stop", stop)["samples"]
    assert stopped[1]["text"] == text[: text.index(stop)]
    assert len(stopped[1]["token_ids"]) < 40
    assert (stopped[0], stopped[2]) == (free[0], free[2])


def test_a_row_ends_at_the_end_of_its_document(capsys):
    command("sample", "--json", "--max-new-tokens=2000", "--temperature=5")
    ids = json.loads(capsys.readouterr().out)["samples"][0]["token_ids"]
    assert ids.index(LETTERS.eot_id) == len(ids) - 1


@pytest.mark.parametrize(
    ("stops", "expected"),
    [([], "a 日本 🙂"), (["本 x", "🙂!"], "a 日本 🙂"), (["🙂", "本 "], "a 日")],
)
def test_streamed_pieces_join_to_the_whole(stops, expected):
    tokenizer = Tokenizer.for_bytes()
    row = Row(tokenizer, "", stops)
    pieces = [row.push(token) for token in tokenizer.encode("a 日本 🙂") if not row.stopped]
    assert "".join([*pieces, row.flush()]) == row.text == expected


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--prompt=a☃", "☃"),
        ("--temperature=-1", "temperature"),
        ("--temperature=nan", "temperature"),
        ("--max-new-tokens=-1", "max-new-tokens"),
        ("--stop=", "--stop"),
        ("--device=cuda:99", "cpu"),
        ("--ckpt=runs/none", "does not exist"),
    ],
)
def test_mistakes_are_named(argument, cause):
    assert cause in refusal("sample", argument)


def test_sampling_survives_an_ascii_terminal_and_loads_no_lightning(tmp_path):
    arguments = "-X", "importtime", ROOT / "sample.py", "--prompt=é"
    result = python(*arguments, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert result.stdout.startswith("\\xe9")
    assert " torch\n" in result.stderr
    assert not re.search("lightning|transformers\n|headlab.tools", result.stderr)


def test_the_path_of_the_newest_run_steers_no_terminal(capsys):
    Path("runs/new").rename("runs/\x1b[31mred")
    command("sample", "--max-new-tokens=1")
    assert "Using runs/\\x1b[31mred/last.ckpt" in capsys.readouterr().err


@pytest.mark.parametrize("compiler", ["cc", "none"])
@pytest.mark.parametrize("part", ["mlp", "key"])
@torch.no_grad()
def test_an_overflow_in_fp16_is_named_at_whichever_token(
    sample, monkeypatch, capsys, compiler, part
):
    """The letters follow each other in a ring, and only e overflows."""
    monkeypatch.setenv("HEADLAB_CC", compiler)
    model = random_model(vocab_size=LETTERS.vocab_size, layers=1)
    letters, (block,) = LETTERS.encode("abcdefgh"), model.blocks
    for weight in model.embed, model.head, block.attn.out, block.mlp.down:
        weight.weight.zero_()
    for feature, (letter, following) in enumerate(
        zip(letters, [*letters[1:], letters[0]], strict=True)
    ):
        model.embed.weight[letter, feature] = model.head.weight[following, feature] = 1
    model.norm.weight.fill_(1)
    if part == "mlp":
        block.mlp.up.weight[:, 4] = 100
    else:
        block.attn.qkv.weight[64, 4] = 60_000
    checkpoint.save("runs/new/last.ckpt", model, LETTERS)
    Path("text.txt").write_text("abcd" * 600 + "ef")

    arguments = "--dtype=fp16", "--prompt=a", "--temperature=0"
    assert sample(*arguments, "--max-new-tokens=4")["samples"][0]["text"] == "bcde"
    commands = [("evaluate", "--dtype=fp16", "--text=text.txt")]
    commands += [("sample", *arguments, "--no-cache")]
    if compiler == "cc" and part == "mlp" and not native.why_not(model, 1):  # its sums are fp32
        assert sample(*arguments, "--max-new-tokens=12")["samples"][0]["text"] == "bcdefghabcde"
    else:
        commands += [("sample", *arguments), ("bench", "--dtype=fp16")]
    for each in commands:
        assert "overflows in fp16. Use --dtype bf16 or fp32" in refusal(*each)
        assert capsys.readouterr().out[-1:] in ("", "\n")  # the error gets its own line


def test_bench_reports_the_cache_that_it_used(capsys):
    command("bench", "--json", "--context=8", "--batch=3", "--new-tokens=4")
    result = json.loads(capsys.readouterr().out)
    assert result["kv_cache_bytes"] == 3 * 13 * (2 * 2 * 2 * 8) * 4
    assert min(result["prefill_tokens_per_second"], result["decode_tokens_per_second"]) > 0
    assert "32 or less" in refusal("bench", "--context=33")


@needs_gcc
def test_sampling_and_bench_take_the_c_step_unless_it_is_off(sample, monkeypatch, capsys):
    steps, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step, ids: steps.append(ids) or call(step, ids))
    in_c = sample("--max-new-tokens=20")["samples"]
    assert len(steps) == 19
    command("bench", "--json")
    assert json.loads(capsys.readouterr().out)["decoder"] == "c"
    assert len(steps) > 40

    steps.clear()
    monkeypatch.setenv("HEADLAB_CC", "none")
    command("sample", "--json", "--ignore-eot", "--max-new-tokens=20")
    printed = capsys.readouterr()
    assert json.loads(printed.out)["samples"] == in_c
    assert "Decoding with PyTorch, which is slower: HEADLAB_CC" in printed.err
    command("bench")
    assert "Decoded by PyTorch: HEADLAB_CC" in capsys.readouterr().out
    assert not steps
