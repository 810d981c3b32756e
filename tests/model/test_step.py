"""The static decoding step, as far as a CPU can hold it."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from headlab.model import Generation, Sampling
from headlab.model.fast import kernels, step
from headlab.model.fast.step import StaticStep
from tests.helpers import ALL_KINDS, KINDS, random_ids, random_model

GREEDY = Sampling(temperature=0)
PROMPTS = [[1, 2, 3], [4] * 7]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(step, "SMALLEST_BUCKET", 4)
    torch.compiler.reset()


@pytest.mark.parametrize("cuda_kernels", [False, True])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_static_step_gives_the_eager_tokens(kind, cuda_kernels, monkeypatch):
    model = random_model(kind, context=20)
    expected = list(Generation(model, PROMPTS, 40, GREEDY))
    monkeypatch.setattr(kernels, "on_cuda", lambda x: cuda_kernels)
    static = partial(StaticStep, compiled=False)
    assert list(Generation(model, PROMPTS, 40, GREEDY, make_step=static)) == expected


@pytest.mark.parametrize("kind", ["gqa-conv4-nope", "mla", "alternate", "shared-window-norm-gate"])
def test_one_graph_serves_every_position_and_bucket(kind, monkeypatch):
    model, counter = random_model(kind, context=20, layers=2), CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    compiled = list(Generation(model, PROMPTS, 30, GREEDY, compiled=True))
    assert compiled == list(Generation(model, PROMPTS, 30, GREEDY))
    assert counter.frame_count == 1


def test_the_work_follows_the_filled_length(monkeypatch):
    monkeypatch.setattr(kernels, "on_cuda", lambda x: True)  # whose products torch can count
    model, flops = random_model(context=4096), {}
    for capacity, filled in [(64, 40), (4096, 40), (4096, 4000)]:
        cache = model.new_cache(1, capacity)
        decode, cache.lengths = StaticStep(model, cache, compiled=False), [filled]
        with FlopCounterMode(display=False) as counter:
            decode(random_ids(1, 1))
        flops[capacity, filled] = counter.get_total_flops()
    assert flops[64, 40] == flops[4096, 40] < flops[4096, 4000] / 10


@contextmanager
def allocations():
    sizes = []
    with profile(profile_memory=True) as profiler:
        yield sizes
    sizes += [event.self_cpu_memory_usage for event in profiler.events()]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cuda_kernels", [False, True])
@pytest.mark.parametrize("kind", ["gqa", "mla-c252-r4"])
def test_a_step_allocates_nothing_of_the_caches_size(kind, cuda_kernels, compiled, monkeypatch):
    monkeypatch.setattr(step, "SMALLEST_BUCKET", 2048)
    monkeypatch.setattr(kernels, "on_cuda", lambda x: cuda_kernels)
    model = random_model(kind, context=4096, head_dim=64)
    cache = model.new_cache(2)
    decode = StaticStep(model, cache, compiled)
    for lengths in ([1500, 9], [4000, 9]):
        cache.lengths = lengths
        with allocations() as found:
            decode(random_ids(2, 1))
        assert 0 < max(found) < cache.tensors[0].nbytes / 8
        assert cache.tensors[0][:, 0, :, lengths[0]].any()


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.8, 40, 0.9)])
def test_a_token_reads_from_the_device_once(sampling, monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    made = Generation(
        random_model(), PROMPTS, 9, sampling, make_step=partial(StaticStep, compiled=False)
    )
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    with profile() as profiler:
        list(made)
    names = {event.name for event in profiler.events()}
    assert (len(reads), names & {"aten::item", "aten::nonzero"}) == (9, set())


def test_cudnn_attention_is_off_while_decoding_and_only_then():
    model, seen = random_model(), []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    for _ in Generation(model, [[1]], 3, GREEDY):
        assert torch.backends.cuda.cudnn_sdp_enabled()
    assert seen == [False] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_16_bit_model_has_fp32_logits(kind):
    model = random_model(kind).bfloat16()
    logits = Generation(model, [[1, 2, 3]], 1, GREEDY).next_logits()
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gqa", "recurrent", "window-mix", "shared-window-norm-gate"])
def test_compiled_decoding_gives_the_eager_tokens(kind):
    model = random_model(kind, context=16)
    compiled = list(Generation(model, PROMPTS, 30, GREEDY, compiled=True))
    assert compiled == list(Generation(model, PROMPTS, 30, GREEDY))
