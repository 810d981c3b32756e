"""Windows, shared K and V, QK-norm, the gate, and the fields that imported models set."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import given, strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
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
from tests.helpers import IMPORTED, LAYOUTS, random_ids, random_model, small_config
from tests.model.test_cards import fake_card
from tests.model.test_gpt import gradients
from tests.model.test_step import allocations


def grouped(**options):
    return [LayerSpec("grouped", options)]


def frequency(config, pair):
    plain, scaling = config.rope_base ** (-2 * pair / config.rotary_dim), config.rope_scaling
    wavelength = 2 * math.pi / plain
    if not scaling or wavelength < scaling.original_context / scaling.high:
        return plain
    if wavelength > scaling.original_context / scaling.low:
        return plain / scaling.factor
    smooth = (scaling.original_context / wavelength - scaling.low) / (scaling.high - scaling.low)
    return (1 - smooth) * plain / scaling.factor + smooth * plain


def turned(x, config):
    """RoPE on (T, heads, d), as multiplication of complex numbers."""
    half = config.rotary_dim // 2
    speeds = torch.tensor([frequency(config, pair) for pair in range(half)], dtype=torch.float64)
    turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * speeds)
    z = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
    return torch.cat([z.real, z.imag, x[..., 2 * half :]], -1)


def plain_loop(model, ids):
    """One row's logits and each layer's attention weights (H, T, T), a query at a time."""
    config, weights, T, patterns = model.config, dict(model.named_parameters()), len(ids), []
    x, d = weights["embed.weight"][ids], config.head_dim

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() * weights[name]

    for layer, block in enumerate(model.blocks):
        options, name = config.spec(layer).options, f"blocks.{layer}.attn"
        full = (layer + 1) % options.get("full_every", math.inf) == 0
        window, groups = T if full else options.get("window", T), config.group_sizes(layer)
        h = norm(x, f"{name}_norm.weight")
        bias = weights[f"{name}.qkv.bias"] if config.qkv_bias else 0
        heads = (h @ weights[f"{name}.qkv.weight"].T + bias).view(T, -1, d)
        q, kv = heads[:, : sum(groups)], heads[:, sum(groups) :]
        q = turned(norm(q, f"{name}.q_norm.weight") if options.get("qk_norm") else q, config)
        if layer % options.get("share", 1) == 0:
            k, v = kv.chunk(2, 1)
            k = turned(norm(k, f"{name}.k_norm.weight") if options.get("qk_norm") else k, config)
        else:
            assert kv.numel() == 0
        owners = [group for group, size in enumerate(groups) for _ in range(size)]
        rows, pattern = [], x.new_zeros(len(owners), T, T)
        for t in range(T):
            seen = slice(max(0, t - window + 1), t + 1)
            p = ((k[seen, owners] * q[t]).sum(-1) / math.sqrt(d)).softmax(0)
            rows.append((p[..., None] * v[seen, owners]).sum(0).flatten())
            pattern[:, t, seen] = p.detach().T
        y = torch.stack(rows)
        if options.get("gate"):
            y = y * (h @ weights[f"{name}.gate.weight"].T).sigmoid()
        x = x + y @ weights[f"{name}.out.weight"].T
        x = x + block.mlp(block.mlp_norm(x))
        patterns.append(pattern)
    return norm(x, "norm.weight") @ model.head_weight.T, patterns


SHAPES = {name: {"pattern": grouped(**options)} for name, options in LAYOUTS.items()} | {
    "window of 1": {"pattern": grouped(window=1)},
    "window of two blocks": {"pattern": grouped(window=19), "kv_heads": 8},
    "a window for each layer": {"pattern": [*grouped(window=33), *grouped(), *grouped(window=2)]},
    "run of three": {"pattern": grouped(share=3), "layers": 4, "kv_heads": 1},
    "pruned": {"pattern": grouped(window=4, share=2), "groups": ((1, 3), (2, 1), (2,))},
    "imported": {"pattern": grouped(qk_norm=True, gate=True), **IMPORTED},
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_layout_equals_a_plain_loop_forward_and_backward(name):
    model, ids = random_model(**{"layers": 3, "context": 64} | SHAPES[name]), random_ids(2, 54)
    exact = copy.deepcopy(model).double()
    expected, patterns = plain_loop(exact, ids[1])
    drawn = []

    def draw(layer, arguments):
        q, k, mask = layer.query_key_mask(*arguments[:2])
        scores = q @ k.repeat_interleave(torch.tensor(layer.groups), 1).mT * layer.scale
        drawn.append(scores.masked_fill(~mask, -math.inf).softmax(-1)[1])

    for layer in model.attentions:
        layer.register_forward_pre_hook(draw)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # raises where only the slow one would do
        logits = model.train()(ids)[1]
    close = partial(torch.testing.assert_close, atol=1e-4, rtol=0, check_dtype=False)
    close(logits, expected)
    close(drawn, patterns)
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
def test_a_window_allocates_nothing_that_grows_with_the_square(card, monkeypatch):
    if card:
        fake_card(monkeypatch)
    T, shape = 2048, {"vocab_size": 16, "heads": 2, "kv_heads": 1, "layers": 1}
    model, ids = (
        random_model("window-mix", context=2 * T, **shape).train(),
        random_ids(1, T, high=16),
    )
    cache = model.new_cache(1)
    with allocations() as sizes:
        model(ids, targets=ids)[0].backward()
        with torch.no_grad():
            model(ids, cache)
            model(ids, cache)
    assert 0 < max(sizes) < T * T / 4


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


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_blocks_are_checkpointed_and_compiled_one_by_one(backend):
    torch.compiler.reset()
    model, ids = random_model("shared-window-norm-gate").train(), random_ids(2, 30)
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
    assert plain.is_stock and not plain.extras and not plain.to_dict().keys() & IMPORTED.keys()
    windowed = with_attention(plain, "grouped", window=4, gate=False)
    assert windowed.pattern == (LayerSpec("grouped", {"window": 4}),)
    for config in windowed, *(replace(plain, **{name: IMPORTED[name]}) for name in IMPORTED):
        assert config.is_built_in and not config.is_stock
        assert [*config.to_dict().keys() - plain.to_dict().keys()] == config.extras
        assert {ModelConfig(**config.to_dict())} == {config}
    assert not small_config("alternate").is_built_in


def test_a_subclass_has_these_options_only_if_it_asks(monkeypatch):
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
    with pytest.raises(ModelError, match="window"):
        with_attention(small_config(), "bare", window=5)
    heir = random_model(pattern=with_attention(small_config(), "heir", window=5).pattern)
    assert torch.equal(heir(ids), random_model(pattern=grouped(window=5))(ids))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pattern": grouped(window=0)}, "window must be a whole number"),
        ({"pattern": grouped(window=2.5)}, "window must be a whole number"),
        ({"pattern": grouped(share=True)}, "share must be a whole number"),
        ({"pattern": grouped(gate="no")}, "true or false"),
        ({"pattern": grouped(full_every=2)}, "needs a window"),
        ({"pattern": grouped(window=4, full_every=2, share=2)}, "Leave one of the two out"),
        ({"pattern": [*grouped(), *grouped(share=2)]}, "layers 0 to 1 share"),
        ({"pattern": grouped(share=2), "groups": ((4, 4), (4,))}, "number of KV heads"),
        ({"rope_features": 10}, "at most head_dim=8"),
        ({"rope_features": 3}, "rope_features=4"),
        ({"rope_features": 4, "block": "gpt2"}, "block=llama"),
        ({"kind": "mla", "qkv_bias": True}, "MLA takes neither"),
        ({"rope_scaling": vars(RopeScaling(8, 1, 4, 64)) | {"low": 4}}, "low below high"),
    ],
)
def test_what_cannot_work_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        GPT(small_config(**changes))
