import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.profiler import profile

from headlab.model import GPT, Generation, ModelError, Sampling, Span, cache_bytes, with_attention
from headlab.model.config import STORED_BITS
from headlab.model.fast import step
from headlab.model.quantise import LEVELS, TRIES, Codec, mixing
from headlab.tools.compress.bits import calibrate, with_cache_bits
from tests.helpers import KINDS, LAYOUTS, random_ids, random_model, small_config

GREEDY = Sampling(temperature=0)
PROMPTS = [[1, 2, 3, 4, 5, 6, 7], [8, 9], [10, 11]]
MODELS = {kind: {"kind": kind} for kind in (*KINDS, *LAYOUTS, "lowrank", "delta")} | {
    "gpt2": {"block": "gpt2"},
    "odd": {"block": "gpt2", "head_dim": 37},
    "pruned": {"groups": ((3, 1), ()), "layers": 2},
    "pruned-mla": {"kind": "mla", "groups": ((), (5,))},
}


def quantised(name, bits, recent=0):
    """In float64, where no two orders of summing fall on different sides of a rounding."""
    model = random_model(**MODELS[name])
    model = with_cache_bits(model, bits, calibrate(model, random_ids(2, 17), recent).fit, recent)
    return model if name == "delta" else model.double()  # DeltaNet computes in fp32


def plain_row(y, bits):
    """The format, from its description."""
    levels, stream, scales, values = np.array(LEVELS[bits]), 0, b"", []
    for first in range(0, len(y), 32):
        block = y[first : first + 32]
        peak = max(block, key=abs)
        options = [[np.abs(levels - x / peak * t).argmin() for x in block] for t in TRIES[bits]]
        codes = max(options, key=lambda c: (block @ levels[c]) ** 2 / (levels[c] @ levels[c]))
        (word,) = struct.unpack("<I", struct.pack("<f", block @ block / (block @ levels[codes])))
        scales += struct.pack("<H", (word + 0x8000) >> 16)
        values += list(levels[codes] * struct.unpack("<f", b"\0\0" + scales[-2:])[0])
        stream += sum(int(code) << (first + i) * bits for i, code in enumerate(codes))
    return stream.to_bytes(-(-len(y) * bits // 8), "little") + scales, values


@pytest.mark.parametrize("features", [5, 64, 75])
@pytest.mark.parametrize("bits", STORED_BITS)
def test_rows_are_those_of_a_plain_loop(bits, features):
    codec = Codec(1, features, bits)
    codec.basis[:] = torch.eye(features)
    sizes = torch.tensor([1e-20, 1, 1, 1, 1e20])[:, None]
    x = torch.randn(1, 1, 5, features, generator=torch.Generator().manual_seed(0)) * sizes
    rows = codec.pack(x)
    for vector, row, read in zip(x[0, 0], rows[0, 0], codec.unpack(rows)[0, 0], strict=True):
        assert (bytes(row.tolist()), read.tolist()) == plain_row(vector.double().numpy(), bits)
    assert not codec.unpack(codec.pack(0 * x)).any()


@pytest.mark.parametrize(("bits", "error"), [(2, 0.1175), (3, 0.0345), (4, 0.0095), (5, 0.0025)])
def test_rounding_is_unbiased_and_beats_the_best_fixed_scale(bits, error):
    """The errors are those of the Lloyd-Max quantiser of a Gaussian."""
    x = torch.randn(1, 1, 500, 64, generator=torch.Generator().manual_seed(0))
    rounded = Codec(1, 64, bits)(x)
    assert (rounded - x).square().mean() < error
    assert (rounded * x).sum() / x.square().sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("n", [1, 2, 37, 64])
def test_the_mixing_is_orthogonal_and_flat(n):
    torch.testing.assert_close(mixing(n) @ mixing(n).T, torch.eye(n))
    assert mixing(n).square().max() < 2.001 / n


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8, [3, 16], [16, 5]])
@pytest.mark.parametrize("name", MODELS)
def test_allocated_bytes_are_the_costs(name, bits):
    model = random_model(**MODELS[name]).bfloat16()
    packed = with_cache_bits(model, bits).bfloat16()
    assert packed.new_cache(3, 20).nbytes == 3 * cache_bytes(packed.config, 20)
    if isinstance(bits, int):  # as `plan --cache-bits` counts
        costs = [replace(layer.cost(), bits=bits) for layer in model.attentions]
        assert packed.new_cache(1, 20).nbytes == sum(cost.nbytes(20, 2) for cost in costs)


def test_a_hybrid_packs_its_full_layers_alone():
    config = with_attention(small_config(), "delta", full_every=2)
    cache = with_cache_bits(GPT(config), 4).new_cache(1)
    assert [state.tensors[0].dtype for state in cache.layers] == [torch.float32, torch.uint8]


def test_keys_and_values_apart_and_shared_layers_follow_their_owner():
    model = with_cache_bits(random_model("shared", head_dim=64), [(4, 3), 8])
    assert model.new_cache(1, 10).nbytes == 10 * 2 * (36 + 28) == cache_bytes(model.config, 10)
    assert [layer.cost().bytes_read(10, 2) for layer in model.attentions] == [1280, 1280]


@pytest.mark.parametrize(
    ("name", "bits"),
    [*((name, 3) for name in MODELS), *(("gqa", b) for b in (2, 4, 5, 6, (4, 2), [16, 8]))],
)
@torch.no_grad()
def test_chunks_single_tokens_and_no_cache_round_alike(name, bits):
    model, ids = quantised(name, bits), random_ids(2, 14)
    whole = model(ids)
    for sizes in (1, [14], [5, 1, 8]):
        cache = model.new_cache(2)
        pieces = [model(chunk, cache) for chunk in ids.split(sizes, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-4, rtol=0)
    rounds = any(layer.quantiser for layer in model.attentions)
    assert rounds == ((random_model(**MODELS[name])(ids) - whole).abs().max() > 1e-3)


@pytest.mark.parametrize("name", ["gqa", "gpt2", "pruned", "window-mix", "conv-sink"])
@torch.no_grad()
def test_exact_tokens_are_the_same_with_any_cache_and_are_counted(name, monkeypatch):
    monkeypatch.setattr("headlab.model.recent.QUERIES", 5)
    model, ids = quantised(name, 2, recent=3), random_ids(2, 14)
    whole = model(ids)
    for sizes in (1, [14], [2, 1, 4, 7]):
        cache = model.new_cache(2, 14)
        pieces = [model(chunk, cache) for chunk in ids.split(sizes, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), whole, atol=1e-4, rtol=0)
    assert cache.nbytes == 2 * cache_bytes(model.config, 14, 8)
    assert cache.nbytes > quantised(name, 2).new_cache(2, 14).nbytes


@torch.no_grad()
def test_a_query_reads_the_first_and_the_newest_tokens_exact_and_the_rest_rounded():
    attention = quantised("mha", 2, recent=3).attentions[0]
    x = torch.randn(1, 12, 32, generator=torch.Generator().manual_seed(0)).double()
    mixed = attention.mix(x, Span(torch.arange(12)[None], 12, 0), attention.quantiser)
    q, *exact = attention.project(x, None)
    rounded = [codec(part) for codec, part in zip(attention.quantiser.codecs, exact, strict=True)]
    for at in range(12):
        is_exact = torch.tensor([key == 0 or at - key < 3 for key in range(at + 1)])[:, None]
        pairs = zip(exact, rounded, strict=True)
        k, v = (a[:, :, : at + 1].where(is_exact, b[:, :, : at + 1]) for a, b in pairs)
        expected = (q[:, :, at, None] @ k.mT / 8**0.5).softmax(-1) @ v
        torch.testing.assert_close(mixed[:, :, at, None], expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("name", ["gqa", "mla", "lowrank", "shared-window-norm-gate", "mqa"])
def test_uneven_rows_and_the_static_step_give_the_uncached_tokens(name, monkeypatch):
    monkeypatch.setattr(step, "SMALLEST_BUCKET", 8)
    model = quantised(name, 4, recent=3 if name == "mqa" else 0)
    expected = list(Generation(model, PROMPTS, 30, GREEDY, use_cache=False))  # past the context
    assert list(Generation(model, PROMPTS, 30, GREEDY)) == expected
    static = partial(step.StaticStep, compiled=False)
    assert list(Generation(model, PROMPTS, 30, GREEDY, make_step=static)) == expected


def test_a_step_neither_waits_for_the_device_nor_uploads():
    model = with_cache_bits(random_model("window-mix"), (5, 4), recent=3)
    cache, ids = model.new_cache(2), random_ids(2, 1)
    with profile() as profiler:
        step.static_logits(model, cache, ids, ids % 8, 8)
    names = {event.name for event in profiler.events()}
    assert "aten::index_select" in names
    assert not names & {"aten::item", "aten::nonzero", "aten::lift_fresh"}


@pytest.mark.slow
def test_compiled_decoding_gives_the_eager_tokens(monkeypatch):
    monkeypatch.setattr(step, "SMALLEST_BUCKET", 8)
    model = with_cache_bits(random_model("window-mix"), (4, 3), recent=3)
    compiled = list(Generation(model, PROMPTS, 12, GREEDY, compiled=True))
    assert compiled == list(Generation(model, PROMPTS, 12, GREEDY))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gqa", "mla"])
@torch.no_grad()
def test_half_precision(kind, dtype):
    model, ids = with_cache_bits(random_model(kind), 8), random_ids(1, 9)
    expected = model(ids)
    cache = model.to(dtype).new_cache(1)
    logits = torch.cat([model(chunk, cache) for chunk in ids.split([8, 1], 1)], 1)
    torch.testing.assert_close(logits, expected, atol=0.3, rtol=0)


def test_gradients_pass_straight_through():
    model, ids = random_model(), random_ids(2, 16)
    exact, rounded = (
        torch.autograd.grad(m(ids, targets=ids)[0], m.blocks[0].attn.qkv.weight)[0]
        for m in (model, with_cache_bits(model, 8))
    )
    assert 0 < (rounded - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("bits", [7, 0, 4.0, (4, 16), (4, 4, 4), "4"])
def test_other_bits_are_refused(bits):
    with pytest.raises(ModelError, match="cache_bits takes"):
        small_config(cache_bits=(bits,))


def test_a_latent_takes_one_number():
    with pytest.raises(ModelError, match="give --cache-bits one number"):
        with_cache_bits(random_model("mla"), (4, 3))
