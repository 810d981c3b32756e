"""The options of softmax attention, and the fields that imported models set."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from headlab.model import (
    GPT,
    Generation,
    GroupedAttention,
    LayerSpec,
    ModelConfig,
    ModelError,
    RopeScaling,
    Sampling,
    with_attention,
)
from headlab.model.fast.step import StaticStep
from headlab.model.kinds import KINDS as ATTENTION
from headlab.model.softmax import SoftmaxAttention
from tests.helpers import IMPORTED, LAYOUTS, random_ids, random_model, small_config
from tests.model.reference import plain_loop
from tests.model.test_cards import fake_card
from tests.model.test_gpt import gradients
from tests.model.test_step import allocations


def grouped(**options):
    return [LayerSpec("grouped", options)]


SHAPES = {name: {"kind": name} for name in LAYOUTS} | {
    "window of 1": {"kind": "gqa-window1"},
    "window of two blocks": {"kind": "mha-window19"},
    "a window for each layer": {"kind": "gqa-window33+gqa+gqa-window2"},
    "run of three": {"kind": "mqa-share3", "layers": 4},
    "shared within each type": {"kind": "gqa-window5-full_every2-share2", "layers": 5},
    "pruned": {"kind": "gqa-window4-share2", "groups": ((1, 3), (2, 1), (2,))},
    "imported": {"kind": "gqa-qk_norm-gate-conv2", **IMPORTED},
    "sinks": {"kind": "gqa-window19-sink+mqa-sink"},
    "NoPE": {"kind": "2xgqa+gqa-nope-conv4"},
    "MLA, an option each": {"kind": "mla-gate+mla-qk_norm+mla-window7"},
    "MLA, more of them": {"kind": "mla-conv3+mla-sink+mla-nope"},
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_layout_equals_a_plain_loop_forward_and_backward(name):
    model, ids = random_model(**{"layers": 3, "context": 64} | SHAPES[name]), random_ids(2, 54)
    exact = copy.deepcopy(model).double()
    expected = plain_loop(exact, ids[1])
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # raises where only the slow one would do
        logits = model.train()(ids)[1]
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=0, check_dtype=False)
    close(logits, expected)
    close(gradients(model, logits.square().mean()), gradients(exact, expected.square().mean()))


@given(
    window=st.integers(1, 20),
    starts=st.lists(st.integers(0, 25), min_size=1, max_size=3),
    chunks=st.lists(st.sampled_from([1, 2, 5, 24]), min_size=1, max_size=3),
)
@torch.no_grad()
def test_a_ring_serves_ragged_rows_in_any_chunks(window, starts, chunks):
    model = random_model(context=100, pattern=grouped(window=window, share=2))
    ids = random_ids(len(starts), max(starts) + sum(chunks))
    cache = model.new_cache(*ids.shape)
    model(ids.flip(1), cache)  # what a restart leaves in the ring must not be seen
    for row, start in enumerate(starts):
        part = cache.restart(row, row + 1)
        if start:
            model(ids[row : row + 1, :start], part)
        cache.rejoin(row, part)
    at = torch.tensor(starts)[:, None] + torch.arange(sum(chunks))
    logits = torch.cat([model(chunk, cache) for chunk in ids.gather(1, at).split(chunks, 1)], 1)
    expected = model(ids)[torch.arange(len(starts))[:, None], at]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("card", [False, True])
@pytest.mark.parametrize("kind", ["window-mix", "mla-d4-r2-window6-sink"])
def test_a_window_allocates_nothing_that_grows_with_the_square(kind, card, monkeypatch):
    if card:
        fake_card(monkeypatch)
    T, shape = 2048, {"vocab_size": 16, "heads": 2, "kv_heads": 1, "layers": 1}
    model, ids = (
        random_model(kind, context=2 * T, **shape).train(),
        random_ids(1, T, high=16),
    )
    cache = model.new_cache(1)
    with allocations() as sizes:
        model(ids, targets=ids)[0].backward()
        with torch.no_grad():
            model(ids, cache)
            model(ids, cache)
    assert 0 < max(sizes) < T * T / 4


def peak_bytes(kind):
    """Of the tensors alive at once in a training step of 4,096 tokens."""
    shape = {"width": 128, "heads": 4, "head_dim": 32, "mlp_width": 352, "context": 4096}
    model, ids = random_model(kind, **shape).train(), random_ids(1, 4096)
    with profile(profile_memory=True) as profiler:
        model(ids, targets=ids)[0].backward()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def test_sinks_and_windows_train_in_about_the_memory_of_plain_attention():
    plain = peak_bytes("gqa")
    assert plain > 4096 * 128 * 4 * 10
    for kind in "gqa-sink", "gqa-window128-sink+gqa-sink":
        assert peak_bytes(kind) < 1.3 * plain, kind


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_decoding_writes_one_slot_and_copies_no_ring(static):
    model = random_model(context=2048, head_dim=64, pattern=grouped(window=1000, share=2))
    cache = model.new_cache(2)
    decode = StaticStep(model, cache, False) if static else partial(model, cache=cache)
    ring, borrowed = cache.tensors
    ring.zero_()
    cache.lengths = [1500, 9] if static else [1500, 1500]
    with allocations() as sizes:
        decode(random_ids(2, 1))
    assert 0 < max(sizes) < ring.nbytes / 8
    assert ring[0, 0, 0].any(-1).nonzero().tolist() == [[500]]
    assert (ring.size(3), borrowed.nbytes) == (1000, 0)


def test_a_very_long_context_is_not_allocated():
    with allocations() as sizes:
        model = random_model("window-mix", context=2**20, **IMPORTED)
        model(random_ids(1, 9))
        list(Generation(model, [[1, 2, 3]], 9, Sampling(0)))
    assert 0 < max(sizes) < 2**18


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("gqa-share2-window3-qk_norm-gate-conv4-sink", None),
        pytest.param("gqa-window3-conv4-sink+mla-sink", "aot_eager", marks=pytest.mark.slow),
        pytest.param("shared-window-norm-gate", "inductor", marks=pytest.mark.slow),
    ],
)
def test_blocks_are_checkpointed_and_compiled_one_by_one(layout, backend):
    torch.compiler.reset()
    model, ids = (
        random_model(layout).train(),
        random_ids(2, 30),
    )
    expected = gradients(model, model(ids).square().mean())
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if backend:
            block.forward = torch.compile(block.forward, fullgraph=True, backend=backend)
    actual = gradients(model, model(ids).square().mean())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_matrices_that_two_layouts_have_start_equal():
    plain = GPT(small_config(), 3).state_dict()
    other = GPT(small_config("shared-window-norm-gate"), 3).state_dict()
    for name, weight in plain.items():
        rows = 64 if name == "blocks.1.attn.qkv.weight" else None  # it has Q alone
        assert torch.equal(other[name], weight[:rows])


def test_a_shared_layer_holds_nothing_and_reads_as_much():
    first, second = (a.cost() for a in GPT(small_config("shared-window-norm-gate")).attentions)
    assert (first.elements(32), second.elements(32)) == (3 * 2 * 2 * 8, 0)
    assert first.bytes_read(32, 1) == second.bytes_read(32, 1) == first.elements(32)
    assert first.flops(32) == second.flops(32) == 3 * 4 * 8 * 8


def test_only_what_is_on_is_saved():
    plain = small_config()
    assert with_attention(plain, "grouped", window=None, gate=False) == plain
    windowed = with_attention(plain, "grouped", window=4, gate=False)
    assert windowed.pattern == (LayerSpec("grouped", {"window": 4}),)
    for config in windowed, *(replace(plain, **{name: IMPORTED[name]}) for name in IMPORTED):
        assert {ModelConfig(**config.to_dict())} == {config}


def test_a_subclass_keeps_these_options(monkeypatch):
    for kind in "bare", "heir":
        monkeypatch.setitem(ATTENTION, kind, None)  # so that they are gone afterwards

    class Bare(GroupedAttention, kind="bare"):
        pass

    class Heir(GroupedAttention, kind="heir"):
        @dataclass(frozen=True)
        class Options(GroupedAttention.Options):
            slope: float = 1.0

    ids = random_ids(1, 12)
    assert torch.equal(random_model("bare")(ids), random_model()(ids))
    expected = random_model("gqa-window5-conv2")(ids)
    for kind in "bare", "heir":
        assert torch.equal(random_model(f"{kind}-window5-conv2")(ids), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pattern": grouped(window=0)}, "window must be 1 or more"),
        ({"pattern": grouped(window=2.5)}, "window must be a whole number"),
        ({"pattern": grouped(share=True)}, "share must be a whole number"),
        ({"pattern": grouped(gate="no")}, "true or false"),
        ({"pattern": grouped(full_every=2)}, "needs a window"),
        ({"kind": "gqa-conv1"}, "conv must be 2 or more"),
        ({"kind": "gqa-conv"}, "conv must be a whole number"),
        ({"kind": "mla-nope", "block": "gpt2"}, "block=gpt2 has none"),
        ({"kind": "gqa-sink", "groups": ((1, 3), (4,))}, "sink needs the same number"),
        ({"kind": "gqa-negative"}, "negative is an option of delta"),
        ({"pattern": grouped(share=2), "groups": ((4, 4), (4,))}, "number of KV heads"),
        ({"rope_features": 10}, "rope_features must be at most 8"),
        ({"rope_features": 3}, "rope_features=4"),
        ({"rope_features": 4, "block": "gpt2"}, "block=llama"),
        ({"kind": "mla", "qkv_bias": True}, "MLA takes neither"),
        ({"rope_scaling": vars(RopeScaling(8, 1, 4, 64)) | {"low": 4}}, "low below high"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        GPT(small_config(**changes))


@pytest.mark.parametrize("kind", ["gqa", "mla"])
@pytest.mark.parametrize("bits", [(), (8,)])
@torch.no_grad()
def test_an_edit_to_the_common_softmax_reaches_every_kind_and_its_cache(kind, bits, monkeypatch):
    ids, plain = random_ids(1, 9), random_model(kind, cache_bits=bits)
    expected, build, attend_to = plain(ids), SoftmaxAttention.__init__, SoftmaxAttention.attend_to

    def sharper(self, *arguments):
        build(self, *arguments)
        self.scale *= 2

    monkeypatch.setattr(SoftmaxAttention, "__init__", sharper)
    monkeypatch.setattr(SoftmaxAttention, "attend_to", lambda s, q, *r: attend_to(s, q / 2, *r))
    model = random_model(kind, cache_bits=bits)  # the two edits cancel, if both take effect
    cache = model.new_cache(1)
    logits = torch.cat([model(piece, cache) for piece in ids.split([7, 1, 1], 1)], 1)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
