import copy

import pytest
import torch
from hypothesis import given, strategies as st
from torch.testing import assert_close

from headlab import checkpoint
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.heads import head_names, remove_heads
from headlab.heads.curve import measure
from headlab.heads.pruning import (
    gate_order,
    importance_order,
    open_probability,
    sample_gates,
    schedule,
)
from headlab.tools.evaluation import mean_loss
from tests.helpers import KINDS, random_ids, random_model


@torch.no_grad()
def masked(model, heads):
    """The same shapes, with nothing reading these heads."""
    model = copy.deepcopy(model)
    for layer, head in heads:
        model.attentions[layer].out.weight[:, 8 * head : 8 * head + 8] = 0
    return model


@torch.no_grad()
def assert_same_logits(pruned, original):
    ids = random_ids(2, 12)
    cache = pruned.new_cache(2)
    cached = torch.cat([pruned(chunk, cache) for chunk in ids.split([5, 1, 3, 1, 2], 1)], 1)
    for logits in (pruned(ids), cached):
        assert_close(logits, original(ids), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "block"), [*((kind, "llama") for kind in KINDS), ("mha", "gpt2"), ("gqa", "gpt2")]
)
def test_prune_unevenly_save_load_and_prune_again(kind, block, tmp_path):
    original = random_model(kind, block=block, layers=3)
    first = [(0, 0), (0, 5), (0, 6), (1, 2), *((2, head) for head in range(4))]
    checkpoint.save(tmp_path / "last.ckpt", remove_heads(original, first), Tokenizer.for_bytes())
    once, tokenizer = checkpoint.load(tmp_path)
    assert_same_logits(once, masked(original, first))

    # Heads are numbered anew: 0.2 was 0.3. Layer 1 loses all that it has left.
    twice = remove_heads(once, [(0, 2), *((1, head) for head in range(7))])
    checkpoint.save(tmp_path / "last.ckpt", twice, tokenizer)
    twice, _ = checkpoint.load(tmp_path)
    assert_same_logits(twice, masked(original, [*first, (0, 3), *((1, h) for h in range(8))]))
    assert [attention.out.weight.size(1) for attention in twice.attentions] == [32, 0, 32]
    assert twice.new_cache(1).layers[1].tensors[0].numel() == 0
    assert head_names(twice) == [(layer, head) for layer in (0, 2) for head in range(4)]


@given(st.sampled_from(list(KINDS)), st.sets(st.tuples(st.integers(0, 1), st.integers(0, 7))))
def test_any_heads_can_go(kind, heads):
    model = random_model(kind)
    assert_same_logits(remove_heads(model, heads), masked(model, heads))


def test_a_head_that_is_not_there_is_refused():
    with pytest.raises(UserError, match=r"no head 1\.8"):
        remove_heads(random_model(), [(0, 0), (1, 8)])


@pytest.mark.parametrize(
    ("kind", "heads", "parameters", "cached"),
    [
        ("mha", [3], 4 * 8 * 32, 2 * 8),
        ("gqa", [0, 1, 2, 4], 4 * 2 * 8 * 32, 0),
        ("gqa", [0, 1, 2, 3], 5 * 2 * 8 * 32, 2 * 8),
        ("mla", [3], (8 + 4 + 8) * 32 + 2 * 8 * 12, 0),
    ],
)
def test_cache_is_saved_only_with_a_whole_group(kind, heads, parameters, cached):
    model, text = random_model(kind), random_ids(20).tolist()
    order = [(1, head) for head in heads]
    before, after = measure(model, model, order, [], [len(order)], text, 16)
    assert before["params"] - after["params"] == parameters
    assert before["kv_elements_per_token"] - after["kv_elements_per_token"] == cached


def test_schedule():
    assert schedule(144, 0.4, 4) == [15, 29, 44, 58]
    assert schedule(16, 0.125, 4) == [1, 2]
    for fraction, word in [(0.01, "none"), (0.99, "all")]:
        with pytest.raises(UserError, match=f"is {word} of them"):
            schedule(16, fraction, 4)


IDLE = [(0, 1), (0, 2), (0, 6), (1, 0), (1, 3), (1, 7)]


@torch.no_grad()
def own_text(model):
    """Windows drawn from the model itself, so that it needs every head that does anything."""
    generator, ids = torch.Generator().manual_seed(0), random_ids(256, 1)
    for _ in range(16):
        p = model(ids, last_only=True)[:, 0].softmax(-1)
        ids = torch.cat([ids, torch.multinomial(p, 1, generator=generator)], 1)
    return ids


def test_importance_finds_idle_heads_across_rounds():
    model = masked(random_model(), IDLE)
    assert sorted(importance_order(model, random_ids(6, 17), [2, 4, 6])) == IDLE


def test_importance_spares_the_layer_that_a_model_leans_on():
    model = random_model()
    model.attentions[1].out.weight.data *= 0.01
    assert sorted(importance_order(model, own_text(model), [4, 8])) == [(1, h) for h in range(8)]


def test_gates_find_idle_heads_and_a_rate_of_0_keeps_the_weights():
    model = masked(random_model(), IDLE)
    weights = copy.deepcopy(model.state_dict())
    assert sorted(gate_order(model, own_text(model), 6, steps=60, lr=0, seed=0)) == IDLE
    assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_gates_train_the_weights_for_the_heads_that_stay():
    model, text = random_model(), torch.tensor(list(b"heads or tails? " * 9))
    trained = copy.deepcopy(model)
    order = gate_order(trained, text.unfold(0, 17, 15), 8, steps=30, lr=1e-2, seed=0)
    before = mean_loss(model, text.tolist(), 16)
    assert mean_loss(remove_heads(trained, order), text.tolist(), 16) < before / 4


def test_the_penalty_is_the_share_of_gates_that_are_not_shut():
    logits = torch.tensor([-3.0, 0.0, 2.0])
    gates = sample_gates(logits, 20_000, torch.Generator().manual_seed(0))
    assert_close((gates > 0).float().mean(0), open_probability(logits), atol=0.01, rtol=0)
    assert (gates.min(), gates.max()) == (0, 1)
