"""What only a card can show. HEADLAB_TEST_DEVICE=cpu rehearses the tests that a CPU can run."""

import copy
import json
import os
import warnings

import pytest
import torch
from torch.testing import assert_close

from benchmarks.gpu.checks import UNFUSED, kernels_by_phase, sdpa_kernels
from headlab import checkpoint
from headlab.commands import convert, evaluate, heads, prune
from headlab.data import Tokenizer
from headlab.devices import DTYPES, cuda_cards, has_bf16
from headlab.model import Generation, Sampling
from headlab.model.fast.step import StaticStep
from headlab.tools import speed
from headlab.tools.studies import throughput
from tests.helpers import ALL_KINDS, KINDS, random_ids, random_model, run_main
from tests.studies.folders import timed
from tests.training.support import SMALL, column, summary, train, write_text

DEVICE = os.environ.get("HEADLAB_TEST_DEVICE", "cuda")
ON_CARD = DEVICE == "cuda"
GREEDY = Sampling(temperature=0)

# With 16 bits, graphs and kernels, each of these takes a path of its own.
OPTIONS = ["gqa-conv4", "gqa-sink", "gqa-nope", "mla-c12-r4-window5", "delta+mla-c12-r4"]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(ON_CARD and not cuda_cards(), reason="it needs CUDA, and `pytest -m gpu`"),
]
card_only = pytest.mark.skipif(not ON_CARD, reason="it cannot be rehearsed, or not quickly")


@pytest.fixture(autouse=True)
def exact_products():
    torch.set_float32_matmul_precision("highest")  # training leaves TF32 on


def require(dtype):
    if dtype == "bf16" and ON_CARD and not has_bf16(DEVICE):
        pytest.skip("this card has no bf16")
    return DTYPES[dtype]


@pytest.mark.parametrize("kind", [*ALL_KINDS, *OPTIONS])
def test_the_card_decodes_the_cpus_tokens(kind):
    model, prompts = random_model(kind), [[1, 2, 3], [4] * 9]
    expected = list(Generation(model, prompts, 40, GREEDY))  # past the context
    assert list(Generation(model.to(DEVICE), prompts, 40, GREEDY)) == expected


@pytest.mark.parametrize(
    ("kind", "dtype", "compiled"),
    [
        *((kind, dtype, False) for kind in KINDS for dtype in ("fp32", "bf16")),
        *((kind, "fp32", False) for kind in OPTIONS),
        pytest.param("gqa", "bf16", True, marks=card_only),
        pytest.param("mla", "fp32", True, marks=card_only),
    ],
)
@torch.no_grad()
def test_the_graph_gives_eager_logits_across_buckets_for_ragged_rows(kind, dtype, compiled):
    torch.compiler.reset()
    model = random_model(kind, context=576).to(DEVICE, require(dtype))
    static, eager = model.new_cache(3, 576), model.new_cache(3, 576)
    step, ids = StaticStep(model, static, compiled), random_ids(3, 576).to(DEVICE)
    for longest in (253, 509, 40):  # each of the first two crosses into the next bucket
        for cache in (static, eager):
            for row, length in enumerate([1, longest, 17]):
                part = cache.restart(row, row + 1)
                model(ids[row : row + 1, :length], part)
                cache.rejoin(row, part)
        tokens = ids[:, -6:].split(1, 1)
        found = torch.stack([step(token) for token in tokens])  # a replay must spare earlier logits
        expected = torch.stack([model(token, eager)[:, 0] for token in tokens])
        assert (found - expected).norm() < (1e-4 if dtype == "fp32" else 0.05) * expected.norm()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [*KINDS, *OPTIONS])
@torch.no_grad()
def test_a_16_bit_model_gives_logits_that_were_never_rounded_to_16_bits(kind, dtype):
    model, ids = random_model(kind).to(DEVICE, require(dtype)), random_ids(2, 20).to(DEVICE)
    logits, features = model(ids), model.norm(model.features(ids, None, None))
    assert_close(logits, features.float() @ model.head_weight.float().T, atol=2e-4, rtol=1e-5)
    exact = copy.deepcopy(model).float()(ids)
    assert (logits - exact).norm() < 0.1 * exact.norm()


@card_only
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.8, 40, 0.9)], ids=["greedy", "drawn"])
@pytest.mark.parametrize("tokens", [8, 40], ids=["eager", "graph"])
@pytest.mark.parametrize("kind", ["gqa", "mla"])
def test_the_host_waits_for_the_card_once_per_token(kind, tokens, sampling):
    model = random_model(kind, context=64).to(DEVICE, torch.float16)
    generation = Generation(model, [[1, 2, 3], [4] * 9], tokens, sampling)
    assert isinstance(generation.step, StaticStep) == (tokens == 40)
    steps = iter(generation)
    next(steps)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            decoded = len(list(steps))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in caught) == decoded


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [*KINDS, *OPTIONS])
def test_no_kind_falls_to_the_unfused_kernel(kind, dtype):
    model, ids = random_model(kind, head_dim=6).to(DEVICE), random_ids(2, 16).to(DEVICE)
    found = kernels_by_phase(model, require(dtype))
    with torch.no_grad():
        cache = model.new_cache(2, 32)
        model(ids, cache)
        found["second chunk"] = sdpa_kernels(lambda: model(ids, cache))
    assert found["training"] and found["prefill"] and found["second chunk"]
    assert UNFUSED not in set().union(*found.values()), found
    assert "cudnn_attention" not in found["prefill"] | found["eager step"]
    model(ids, targets=ids)[0].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("command", "arguments", "figure"),
    [
        (convert, "--kv-heads 2 --out {}", lambda result: result["loss_after"]),
        (prune, "--random-draws 0 --rounds 1 --out {}", lambda result: result["loss_after"]),
        (prune, "--method gates --steps 4 --rounds 1 --out {}", lambda r: r["loss_after"]),
        (
            heads,
            "--out {}",
            lambda r: [h[s] for h in r["heads"] for s in ("entropy", "importance")],
        ),
        (evaluate, "", lambda result: result["loss"]),
    ],
    ids=["convert", "prune", "gates", "heads", "evaluate"],
)
@pytest.mark.parametrize("block", ["llama", "gpt2"])
def test_a_command_on_the_card_gives_the_cpus_figures(
    tmp_path, monkeypatch, capsys, block, command, arguments, figure
):
    monkeypatch.chdir(tmp_path)
    checkpoint.save("model/last.ckpt", random_model("mha", block=block), Tokenizer.for_bytes())
    write_text(tmp_path / "text.txt", words=500)
    results = []
    for out, device in [("first", "cpu"), ("second", DEVICE)]:
        flags = (
            f"--json --ckpt model --text text.txt --max-tokens 512 --device {device} {arguments}"
        )
        printed = run_main(command, monkeypatch, capsys, *flags.format(out).split())
        results.append(figure(json.loads(printed)))
    assert results[1] == pytest.approx(results[0], abs=0.02)


@card_only
def test_a_study_is_timed_by_the_graph_unless_a_kind_cannot_be(monkeypatch):
    monkeypatch.setattr(throughput, "CONTEXTS", (128, 512))
    monkeypatch.setattr(throughput, "ROUNDS", 1)
    for other, decoder in [("mla", speed.CUDA_GRAPH), ("recurrent", speed.EAGER)]:
        found = timed([random_model("mha"), random_model(other)], torch.device(DEVICE))
        (note,) = found.notes
        assert f" {throughput.CARD_BATCH} rows" in note and note.endswith(f"by {decoder}.")
        assert all(group.decode_speed for group in found.groups)


@card_only
@pytest.mark.parametrize(
    "settings",
    [
        "trainer.precision=auto",
        "trainer.precision=16-mixed",
        "compile=true train.activation_checkpointing=true",
        "trainer.devices=2",
        "trainer.devices=2 trainer.strategy=fsdp",
    ],
)
def test_a_resumed_gpu_run_ends_near_the_cpus(tmp_path, settings):
    if "devices=2" in settings and torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    common = [*SMALL, f"data.path={write_text(tmp_path / 'text.txt')}"]
    cpu, gpu = tmp_path / "cpu", tmp_path / "gpu"
    train(*common, "trainer.accelerator=cpu", f"out={cpu}")
    train(
        *common, "trainer.accelerator=cuda", *settings.split(), "train.stop_after=7", f"out={gpu}"
    )
    train(f"resume={gpu}")
    assert summary(gpu)["val_loss"] == pytest.approx(summary(cpu)["val_loss"], abs=0.1)
    assert column(gpu, "gpu/peak_memory_gib")[-1][1] > 0
    assert checkpoint.load(gpu)[0].head_weight.is_cpu
