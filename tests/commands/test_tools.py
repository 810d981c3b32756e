"""What convert, heads, prune, evaluate and bench have in common."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from headlab import checkpoint, devices
from headlab.commands import bench, convert, evaluate, heads, inputs, prune
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.heads import attention_patterns, head_importance, regroup, remove_heads
from headlab.heads.probes import residual_stream
from headlab.heads.pruning import gate_order, importance_order
from headlab.heads.regroup import METHODS
from headlab.tools import speed
from headlab.tools.evaluation import mean_loss
from tests.helpers import ALL_KINDS, OWN_KINDS, ROOT, random_ids, random_model, run_main

FIT = "--text text.txt --max-tokens 64 --eval-tokens 32 --out new"
ARGUMENTS = {
    convert: f"{FIT} --kv-heads 1",
    prune: f"{FIT} --rounds 1 --random-draws 0",
    heads: "--text text.txt --max-tokens 64 --out new",
    evaluate: "--text text.txt --max-tokens 64",
    bench: "--repeats 1 --new-tokens 4",
}
WRITERS = [convert, prune, heads]


def name(command):
    return command.__name__.rpartition(".")[2]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    limits = {"matmul_flops_per_second": 1e9, "read_bytes_per_second": 1e9}
    monkeypatch.setattr(speed, "machine_limits", lambda _: limits)
    Path("text.txt").write_text("".join(f"{n} squared is {n * n}. " for n in range(100)))
    save(random_model())

    def run(command, more=""):
        arguments = f"--ckpt model --json {ARGUMENTS[command]} {more}".split()
        return json.loads(run_main(command, monkeypatch, capsys, *arguments))

    return run


def save(model):
    checkpoint.save("model/last.ckpt", model, Tokenizer.for_bytes())


@pytest.mark.parametrize("command", ARGUMENTS, ids=name)
def test_a_device_that_is_not_here_is_refused(run, command):
    with pytest.raises(UserError, match="--device cuda:99 is not here"):
        run(command, "--device cuda:99")
    assert not Path("new").exists()


def test_evaluate_stays_in_fp32_on_a_card_unless_told(run, monkeypatch):
    exact = run(evaluate, "--device cpu")["loss"]
    monkeypatch.setattr(devices, "has_bf16", lambda _: True)
    assert run(evaluate, "--device cpu")["loss"] == exact
    assert 0 < abs(run(evaluate, "--device cpu --dtype bf16")["loss"] - exact) < 0.1


@pytest.mark.parametrize("block", ["llama", "gpt2"])
def test_nothing_is_made_on_the_default_device(block):
    """Beside a model on a card, the default device is the wrong one. Here "meta" stands for it."""
    model, windows = random_model("mha", block=block), random_ids(4, 17)

    def work():
        return [
            [regroup.convert(model, 2, method, windows=windows).state_dict() for method in METHODS],
            remove_heads(model, [(0, 1)]).state_dict(),
            attention_patterns(model, windows),
            residual_stream(model, windows),
            head_importance(model, windows),
            importance_order(model, windows, [2]),
            gate_order(model, windows, 2, steps=2, lr=0, seed=0),
            mean_loss(model, windows[0].tolist(), 8),
        ]

    expected = work()
    with torch.device("meta"):
        found = work()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("kind", OWN_KINDS)
def test_other_kinds_are_declined_by_what_reads_weights_and_run_by_the_rest(run, kind):
    save(model := random_model(kind))
    for command in WRITERS:
        with pytest.raises(UserError, match=f"knows? only .*MHA.*{kind}"):
            run(command)
    assert not Path("new").exists()
    ids = random_ids(2, 9)
    calls = {attention_patterns: ids, head_importance: ids, remove_heads: [], regroup.convert: 1}
    for function, argument in calls.items():
        with pytest.raises(UserError, match=r"knows? only .*MHA"):
            function(model, argument)
    assert run(evaluate)["loss"] == pytest.approx(
        mean_loss(model, list(Path("text.txt").read_bytes()[:65]), 32), abs=1e-4
    )
    assert run(bench)["decode_bytes_per_second"] > 0


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_step_is_charged_for_the_cache_that_is_really_held(kind):
    model = random_model(kind)
    read = speed.step_bytes(model, 20, 3) - speed.step_bytes(model, 20, 0)
    cache = model.new_cache(3, 20)
    lent = [cache.layers[a.owner] for a in model.attentions if a.owner != a.layer]
    assert bool(lent) == ("share" in model.config.name)
    assert read == cache.nbytes + sum(t.nbytes for state in lent for t in state.tensors) > 0


KILL = """
import os, signal, sys
from pathlib import Path
from headlab.__main__ import main
replace, target, when = Path.replace, sys.argv.pop(), sys.argv.pop()
def killing(path, to):
    if to.name != target or when == "after":
        replace(path, to)
    if to.name == target:
        os.kill(os.getpid(), signal.SIGKILL)
Path.replace = killing
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "moment"),
    [
        (convert, "before last.ckpt"),
        (convert, "after last.ckpt"),
        (prune, "before pruning.png"),
        (heads, "before heads.html"),
    ],
)
def test_a_killed_command_runs_when_it_is_repeated(run, command, moment):
    arguments = f"{name(command)} --ckpt model --json {ARGUMENTS[command]} {moment}".split()
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    killed = subprocess.run([sys.executable, "-c", KILL, *arguments], env=env)
    assert killed.returncode == -signal.SIGKILL and any(Path("new").iterdir())
    run(command)
    assert not list(Path("new").glob(".*"))


def test_a_repeated_command_does_not_take_its_own_result_for_the_newest_run(
    run, monkeypatch, capsys
):
    def interrupt(*_):
        raise KeyboardInterrupt

    checkpoint.save("runs/a/last.ckpt", random_model(), Tokenizer.for_bytes())
    arguments = f"{ARGUMENTS[prune]} --out runs/b --json".split()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("headlab.heads.curve.measure", interrupt)
        run_main(prune, monkeypatch, capsys, *arguments)
    first = checkpoint.load("runs/b")[0].config
    assert (
        json.loads(run_main(prune, monkeypatch, capsys, *arguments))["model"] == "runs/a/last.ckpt"
    )
    assert checkpoint.load("runs/b")[0].config == first


def test_only_the_same_command_may_replace_what_an_unfinished_one_saved(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("headlab.heads.curve.measure", interrupt)
        run(prune)
    with pytest.raises(UserError, match="already exists"):
        run(prune, "--ckpt new")
    Path("new/notes.txt").touch()
    with pytest.raises(UserError, match="already exists"):
        run(prune)
    Path("new/notes.txt").unlink()
    run(prune)
    with pytest.raises(UserError, match="already exists"):
        run(prune)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("command", [convert, heads, evaluate], ids=name)
def test_memory_stays_flat_as_the_text_grows_tenfold(run, monkeypatch, command):
    monkeypatch.setattr(inputs, "SHORTEST_PIECE", 1000)
    monkeypatch.setattr(heads, "CHARACTERS", 1000)
    member, peaks = gzip.compress(b"Some words, again and again.\n" * 36_000), []
    run(command)  # imports what it needs
    for megabytes in (6, 60):
        Path("big.txt.gz").write_bytes(member * megabytes)
        more = "--text big.txt.gz" + f" --out new{megabytes}" * (command in WRITERS)
        peaks.append(peak_bytes(lambda more=more: run(command, more)))
    assert peaks[1] < peaks[0] + 5e6


@pytest.mark.parametrize("seed", range(5))
def test_a_streamed_text_is_thinned_to_the_pieces_of_the_whole(monkeypatch, seed):
    draw = random.Random(seed)
    parts = ["".join(draw.choices("abé\r\n", k=draw.choice([0, 1, 7, 300]))) for _ in range(60)]
    monkeypatch.setattr("headlab.data.iter_text", lambda _: iter(parts))
    text = "".join(parts)
    for piece in (5, len(text) // 32):
        ends = [len(text) * (index + 1) // 32 for index in range(32)]
        assert inputs.read_pieces("", piece) == "".join(text[end - piece : end] for end in ends)
    assert inputs.read_pieces("", len(text) // 32 + 1) == text


def test_a_very_long_context_is_not_taken_whole_by_default(run):
    save(random_model(context=262_144))
    assert run(evaluate)["context"] == 8192
    assert run(evaluate, "--context 262144")["context"] == 262_144
    assert run(bench)["kv_cache_bytes"] == (512 + 5) * 64 * 4
    with pytest.raises(UserError, match=r"would take .* Lower --batch or --context"):
        run(bench, "--context 262144 --batch 16384")
    with pytest.raises(UserError, match="Lower --new-tokens"):
        run(bench, "--new-tokens 1000000000")


@pytest.mark.parametrize("flag", ["--batch", "--repeats"])
def test_absurd_bench_sizes_are_refused_against_a_limit(run, capsys, flag):
    with pytest.raises(SystemExit):
        run(bench, f"{flag} 1000000000")
    assert "must be at most" in capsys.readouterr().err
