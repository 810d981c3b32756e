"""What a run takes of cards that are not here, and the compiled step."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from headlab.training import callbacks
from headlab.training.gpus import card_metrics
from headlab.training.record import opening
from tests.helpers import fake_cards
from tests.training.support import column, planned_jobs, refusal, summary, train

GPT2 = "model=gpt2 attn=mha heads=12 tokenizer=gpt2"


def hardware(overrides):
    return planned_jobs(*overrides.split())[0].hardware


@pytest.mark.parametrize(
    ("overrides", "devices"),
    [
        ("", 1),
        (GPT2, 2),
        (f"{GPT2} train.batch_size=512", 8),
        (f"{GPT2} train.batch_size=50", 6),
        ("trainer.devices=8", 8),
        ("trainer.strategy=fsdp", 8),
    ],
)
def test_auto_takes_the_gpus_that_the_batch_keeps_busy(monkeypatch, overrides, devices):
    fake_cards(monkeypatch, 8)
    (job,) = planned_jobs(*overrides.split())
    assert job.hardware.devices == devices
    facts = "head_config seed params device documents bytes passes train_tokens val_tokens"
    text = opening(job, dict.fromkeys(facts.split(), 1) | {"unused_weights": []}, 0)
    assert (f"Using {devices} of 8 GPUs" in text) == (devices < 8)


@pytest.mark.parametrize(
    ("major", "gib", "precision", "rows"),
    [(9, 80, "bf16-mixed", 64), (8, 24, "bf16-mixed", 16), (7, 15, "16-mixed", 8)],
)
def test_precision_and_micro_batch_suit_the_card(monkeypatch, major, gib, precision, rows):
    fake_cards(monkeypatch, 1, major, gib * 2**30)
    found = hardware(f"{GPT2} train.batch_size=512")
    assert (found.precision, 512 // found.accumulation) == (precision, rows)


def test_off_cuda_gpt2_takes_four_rows_and_a_mac_its_cpu_for_small_models(monkeypatch):
    fake_cards(monkeypatch, 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (hardware(GPT2).accelerator, hardware(GPT2).accumulation) == ("mps", 4)
    assert hardware("").accelerator == "cpu"


def test_a_model_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    fake_cards(monkeypatch, 1, memory=2**30)
    assert "124,439,808 parameters would take 1.391 GiB" in refusal(train, *GPT2.split())


@pytest.mark.parametrize(
    "settings",
    [
        "attn=gqa model.dropout=0.1",
        "attn=mla train.activation_checkpointing=true",
        "layout=mha-window3-share2-qk_norm-gate",
        "layout=delta-full_every2",
    ],
)
def test_a_compiled_run_is_one_graph_with_the_loss_in_it(small, monkeypatch, settings):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    train(
        *small, *settings.split(), "compile=true", "train.eval_every=5", "train.micro_batch_size=4"
    )
    (graph,) = counter.graphs
    assert "logsumexp" in graph.code


def test_throughput_leaves_out_the_warm_up(small, tmp_path, monkeypatch):
    # Two slow steps, then one a second. What lies between two steps takes a second too.
    ticks = iter([0, 100, 101, 151, *range(152, 999)])
    clock = type("Clock", (), {"perf_counter": staticmethod(lambda: 1 + next(ticks))})
    monkeypatch.setattr(callbacks, "time", clock)
    train(*small, "out=run")
    result = summary(tmp_path / "run")
    assert (result["tokens_per_second"], result["train_seconds"]) == (128, 168)
    assert column(tmp_path / "run", "train/tokens_per_second") == [(n, 128) for n in range(3, 21)]


def test_utilisation_is_taken_against_the_cards_peak(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA A100-SXM4-80GB")
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 3 * 2**29)
    monkeypatch.setattr(torch.cuda, "utilization", lambda: 75)
    always = {"gpu/peak_memory_gib": 1.5, "gpu/utilisation": 0.75}
    assert card_metrics({"train/tflops": 312}, 2, "bf16-mixed") == always | {"train/mfu": 0.5}
    assert card_metrics({"train/tflops": 312}, 2, "32-true") == always
