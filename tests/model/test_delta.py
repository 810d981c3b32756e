"""Gated DeltaNet beyond its chunk, which the tests of every kind do not reach."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.delta import peer
from headlab.model import (
    GPT,
    LayerSpec,
    ModelConfig,
    ModelError,
    cache_bytes,
    forward_flops,
    with_attention,
)
from headlab.model.kinds import KINDS
from headlab.model.kinds.delta import DeltaAttention
from headlab.training import settings
from headlab.training.optimizer import MuonAdamW
from tests.helpers import random_ids, random_model, small_config

UNEVEN = {"key_heads": 2, "value_heads": 6, "key_dim": 12, "value_dim": 5, "conv_width": 3}
WIDE = {"value_heads": 1, "key_dim": 72, "conv_width": 1}  # takes the longer chunk
SIZES = pytest.mark.parametrize("options", [{}, UNEVEN, WIDE], ids=["plain", "uneven", "wide"])


def delta_config(**options):
    return with_attention(small_config(context=512, heads=4), "delta", **options)


def delta_model(log_rate=-3.0, **options):
    """By default it forgets slowly, so that early chunks matter to late ones."""
    model = random_model(**delta_config(**options).to_dict())
    for name, parameter in model.named_parameters():
        if name.endswith("log_rate"):
            parameter.data += log_rate
    return model


def inputs(length):
    noise = torch.randn(2, length, 32, generator=torch.Generator().manual_seed(0))
    return noise.requires_grad_()


def results(layer, x, y):
    """The output, and a gradient for the input and for each weight."""
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).type_as(y)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def assert_near(actual, expected, share):
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() <= share * b.norm() + 1e-6


def token_by_token(layer, x):
    H, taps = layer.heads, layer.conv.weight[:, 0].T
    projected = F.pad(x @ layer.qkv.weight.T, (0, 0, len(taps) - 1, 0))
    owners = torch.arange(H) // (H // layer.key_heads)
    S, outputs = x.new_zeros(len(x), H, layer.key_dim, layer.head_dim), []
    for t, token in enumerate(x.unbind(1)):
        mixed = F.silu((projected[:, t : t + len(taps)] * taps).sum(1))
        q, k, v = mixed.split(list(layer.qkv.parts.values()), 1)
        q, k = (a.view(len(x), layer.key_heads, -1, 1)[:, owners] for a in (q, k))
        q, k = (a / (a.square().sum(2, keepdim=True) + 1e-6).sqrt() for a in (q, k))
        beta = (token @ layer.beta.weight.T).sigmoid()[..., None, None]
        beta = beta * (1 + layer.options.negative)
        step = F.softplus(token @ layer.step.weight.T + layer.step_bias)
        alpha = (-layer.log_rate.exp() * step).exp()[..., None, None]
        u = beta * (v.view(len(x), H, -1, 1) - alpha * S.mT @ k)
        S = alpha * S + k @ u.mT
        o = (S.mT @ q)[..., 0] / layer.key_dim**0.5
        o = F.rms_norm(o, [layer.head_dim], layer.norm.weight, 1e-5).flatten(1)
        outputs.append(o * F.silu(token @ layer.gate.weight.T))
    return torch.stack(outputs, 1) @ layer.out.weight.T


@pytest.mark.parametrize(
    ("length", "log_rate", "options"),
    [
        (1, 0.0, {}),
        (64, -3.0, {}),
        (150, -12.0, {}),
        (150, 0.0, UNEVEN),
        (70, 4.0, {}),  # e to the power of a chunk's decay, negated, overflows
        (131, -3.0, WIDE),
        (150, -6.0, {"negative": True}),
    ],
)
def test_a_layer_equals_the_recurrence_in_float64(length, log_rate, options):
    layer, x = delta_model(log_rate, **options).attentions[0], inputs(length)
    exact, x64 = copy.deepcopy(layer).double(), x.double()
    expected = results(exact, x64, token_by_token(exact, x64))
    assert_near(results(layer, x, layer(x, None, None)), expected, 1e-3)


@SIZES
def test_a_layer_equals_transformers(options):
    layer, x = delta_model(**options).attentions[0], inputs(200)
    torch.testing.assert_close(layer(x, None, None), peer(layer)(x), atol=1e-4, rtol=0)


@SIZES
@torch.no_grad()
def test_cached_pieces_equal_the_whole_and_stay_in_place(options):
    model, ids = delta_model(full_every=2, **options), random_ids(2, 300)
    cache = model.new_cache(2, 300)
    places = [tensor.data_ptr() for tensor in cache.tensors]
    pieces = [model(piece, cache) for piece in ids.split([1, 70, 1, 1, 2, 64, 161], 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids), atol=2e-4, rtol=0)
    assert [tensor.data_ptr() for tensor in cache.tensors] == places
    assert cache.nbytes == 2 * cache_bytes(model.config, 300, 4)


@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_stay_near_fp32_and_keep_an_fp32_state(autocast):
    layer, x = delta_model().attentions[0], inputs(100)
    expected = results(layer, x, layer(x, None, None))
    if not autocast:
        layer, x = layer.bfloat16(), x.bfloat16()
    state = layer.new_state(2, 100)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = layer(x, None, None)
        with torch.no_grad():
            pieces = [layer(piece, None, state) for piece in x.split([70, 1, 29], 1)]
    assert_near(results(layer, x, y), expected, 0.1)
    assert_near([torch.cat(pieces, 1)], expected[:1], 0.05)
    memory = state.tensors[0]
    assert memory.dtype == torch.float32 and not torch.equal(memory, memory.bfloat16().float())


def test_recomputation_gives_the_same_gradients():
    layer, x = delta_model().attentions[0], inputs(100)
    again = checkpoint(layer, x, None, None, use_reentrant=False)
    torch.testing.assert_close(results(layer, x, again), results(layer, x, layer(x, None, None)))


def test_it_runs_on_the_meta_device():
    model, ids = delta_model().to("meta"), random_ids(2, 70).to("meta")
    model(ids, targets=ids)[0].backward()
    assert model(ids[:, :1], model.new_cache(2)).is_meta
    assert all(p.grad.is_meta for p in model.parameters())


def test_the_compiled_graph_grows_slowly_with_the_length():
    layer, sizes = delta_model().attentions[0], []
    for length in (256, 4096):
        torch.compiler.reset()
        counter = CompileCounter()
        torch.compile(layer, backend=counter, fullgraph=True)(inputs(length), None, None)
        sizes.append(counter.op_count)
    assert sizes[1] < 2 * sizes[0]


@SIZES
def test_flops_are_near_torchs_count(options):
    model = delta_model(**options)
    with FlopCounterMode(display=False) as counter:
        model(random_ids(1, 512))
    layer, chunk = model.attentions[0], 64 if options is WIDE else 16
    solver = 2 * 512 * layer.heads * chunk**2  # in two layers; torch does not count it
    counted = counter.get_total_flops() + solver
    assert forward_flops(model.config, 512) == pytest.approx(counted, rel=0.05)


def test_a_hybrid_saves_only_the_options_that_are_on():
    config = delta_config(full_every=3, gate=True)
    linear = LayerSpec("delta")
    assert config.pattern == (linear, linear, LayerSpec("grouped", {"gate": True}))
    assert ModelConfig(**config.to_dict()) == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qk_norm": True}, "give full_every"),
        ({"gate": True}, "give full_every"),
        ({"full_every": 1}, "2 or more"),
        ({"full_every": 10**12}, "at most 4,096"),
        ({"conv_width": 0}, "1 or more"),
        ({"conv": 4}, "has a convolution already"),
        ({"sink": True}, "DeltaNet has none"),
        ({"window": 4}, "no window"),
        ({"key_dim": 2.5}, "not 2.5"),
        ({"key_heads": 3}, "divide the 4 value heads"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        GPT(delta_config(**options))


def test_it_starts_paired_with_mha():
    delta, mha = (GPT(small_config(kind), 1).attentions[0] for kind in ("delta", "mha"))
    assert torch.equal(delta.qkv.weight, mha.qkv.weight)
    assert not delta.out.weight.any()


def test_a_hybrid_learns_as_gqa_does():
    def final_loss(config):
        model = GPT(config, 0)
        optimizer = MuonAdamW(model, settings.Optimizer("muon", [0.9, 0.95], 1e-8, 0.1))
        for group in optimizer.param_groups:
            group["lr"] = 0.02
        for step in range(50):
            ids = random_ids(8, 4, seed=step, high=8).repeat(1, 10)  # only the past tells the next
            loss = model(ids[:, :-1], targets=ids[:, 1:])[0] / ids[:, 1:].numel()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    hybrid, gqa = map(final_loss, [delta_config(full_every=2), small_config(context=64, heads=4)])
    assert hybrid < min(gqa + 0.1, 1.0)  # chance is 2.08


def test_a_subclass_starts_equal_and_gives_muon_the_same_matrices(monkeypatch):
    monkeypatch.setitem(KINDS, "heir", None)  # so that it is gone afterwards
    type("Heir", (DeltaAttention,), {}, kind="heir")
    parent, heir = (GPT(small_config(f"{kind}-full_every2"), 1) for kind in ("delta", "heir"))
    torch.testing.assert_close(heir.state_dict(), parent.state_dict(), atol=0, rtol=0)
    for model in parent, heir:
        names = {weight: name for name, weight in model.named_parameters()}
        trained = {names[weight] for weight, _ in model.matrices if ".0.attn" in names[weight]}
        assert trained == {f"blocks.0.attn.{name}.weight" for name in ("qkv", "gate", "out")}
