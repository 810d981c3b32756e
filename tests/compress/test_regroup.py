from itertools import combinations

import pytest
import torch

from headlab.errors import UserError
from headlab.heads import remove_heads
from headlab.heads.gradients import spread_positions
from headlab.heads.regroup import convert
from headlab.heads.regroup.merge import partition
from headlab.model import GPT
from tests.helpers import random_ids, random_model, small_config

blocks = pytest.mark.parametrize("block", ["llama", "gpt2"])
WINDOWS = random_ids(32, 33, seed=1)
IDS = random_ids(8, 32)


def kv_views(attention):
    """K and V of the weight and of the bias, each (G, d, ·). Writing to them edits the model."""
    G, d = attention.kv_heads, attention.head_dim
    tensors = [t.detach() for t in attention.qkv.parameters()]
    return [t[attention.heads * d :].view(2, G, d, -1) for t in tensors]


def assert_same_logits(a, b):
    torch.testing.assert_close(a(IDS), b(IDS), atol=1e-3, rtol=0)


def divergence(original, converted, ids=IDS):
    p, q = (model(ids).detach().log_softmax(-1) for model in (original, converted))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@blocks
@pytest.mark.parametrize("method", ["mean", "first", "calibrated"])
@pytest.mark.parametrize(("before", "after"), [(8, 2), (8, 1), (4, 2)])
def test_heads_that_are_already_equal_merge_with_no_change(block, method, before, after):
    model = random_model(block=block, kv_heads=before)
    for attention in model.attentions:
        for kv in kv_views(attention):
            kv.copy_(kv[:, :: before // after].repeat_interleave(before // after, 1))
    converted = convert(model, after, method, windows=WINDOWS)
    assert_same_logits(converted, model)
    assert converted.new_cache(1).nbytes * before == model.new_cache(1).nbytes * after


@blocks
def test_calibration_finds_equivalent_heads_that_are_apart_and_in_other_bases(block):
    model = random_model("mha", block=block)
    generator = torch.Generator().manual_seed(0)

    def basis(rotary):
        if not rotary:
            return torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q * 1.3
        a, b = torch.randn(2, 4, generator=generator).diag_embed()  # one factor a frequency
        return torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)])

    for attention in model.attentions:
        for source, copy in [(0, 5), (1, 3), (2, 7), (4, 6)]:
            maps = torch.stack([basis(block == "llama"), basis(False)])
            for kv in kv_views(attention):
                kv[:, copy] = maps @ kv[:, source]
    assert_same_logits(convert(model, 4, windows=WINDOWS), model)
    assert divergence(model, convert(model, 4, "mean")) > 0.1


@blocks
def test_mean_and_first_pool_neighbours_and_leave_the_rest(block):
    model = random_model("mha", block=block)
    mean, first = convert(model, 4, "mean"), convert(model, 4, "first")
    views = (kv_views(each.attentions[1]) for each in (model, mean, first))
    for old, pooled, picked in zip(*views, strict=True):
        torch.testing.assert_close(pooled[:, 3], (old[:, 6] + old[:, 7]) / 2)
        assert torch.equal(picked[:, 3], old[:, 6])
    for name, weight in mean.state_dict().items():
        rows = slice(64 if "qkv" in name else None)
        assert torch.equal(weight[rows], model.state_dict()[name][rows])


def test_random_heads_follow_the_seed_and_have_a_new_models_scale():
    model = random_model("mha", block="gpt2")
    (a, bias), (again, _), (other, _) = (
        kv_views(convert(model, 4, "random", seed=seed).attentions[0]) for seed in (1, 1, 2)
    )
    assert torch.equal(a, again) and not torch.equal(a, other) and not bias.any()
    fresh = kv_views(GPT(model.config).attentions[0])[0]
    assert a.std().item() == pytest.approx(fresh.std().item(), rel=0.1)


@blocks
def test_calibration_stays_closer_than_mean_pooling_and_keeps_the_weights_scale(block):
    model = random_model("mha", block=block)
    calibrated = convert(model, 4, windows=WINDOWS)
    assert divergence(model, calibrated) < 0.75 * divergence(model, convert(model, 4, "mean"))
    for old, new in zip(model.attentions, calibrated.attentions, strict=True):
        assert 0.5 < kv_views(new)[0].std() / kv_views(old)[0].std() < 2


def test_short_windows_reach_the_late_learned_positions_and_keep_position_zero():
    positions = spread_positions(random_ids(4, 12), small_config("mha", block="gpt2"))
    assert positions.tolist() == [[0, *range(start + 1, start + 12)] for start in (0, 12, 20, 0)]


@blocks
def test_first_tokens_that_start_no_window_are_calibrated_too(block):
    model = random_model("mha", block=block)
    alike = WINDOWS.index_fill(1, torch.tensor(0), 7)
    firsts = torch.arange(256)[:, None]
    one, many = (divergence(model, convert(model, 4, windows=w), firsts) for w in (alike, WINDOWS))
    assert one < 1.2 * many


def test_the_input_model_is_untouched_and_its_dropout_plays_no_part():
    model = random_model("mha", dropout=0.5).train()
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    one, two = (convert(model, 2, windows=WINDOWS) for _ in range(2))
    assert torch.equal(one(IDS), two(IDS))
    for parameter in one.parameters():
        assert parameter.requires_grad
        parameter.detach().zero_()
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())


@blocks
def test_dead_heads_and_one_repeated_token_give_finite_weights(block):
    model = random_model("mha", block=block)
    model.attentions[0].out.weight.detach().zero_()
    for kv in kv_views(model.attentions[1]):
        kv[:, :5] = 0
    converted = convert(model, 2, windows=torch.full((1, 3), 7))
    assert converted(IDS).isfinite().all()


@pytest.mark.parametrize("seed", range(5))
def test_the_search_for_groups_matches_trying_them_all(seed):
    cost = torch.rand(8, 8, generator=torch.Generator().manual_seed(seed)).double().triu(1)
    splits = (
        [[0, *rest], [head for head in range(1, 8) if head not in rest]]
        for rest in combinations(range(1, 8), 3)
    )
    best = min(splits, key=lambda groups: sum(cost[g][:, g].sum() for g in groups))
    assert partition((cost + cost.T).numpy(), 2) == best


@pytest.mark.parametrize("kv_heads", [3, 4, 8, 0])
def test_a_count_that_cannot_work_is_refused_with_those_that_can(kv_heads):
    with pytest.raises(UserError, match=rf"from 4 KV heads to {kv_heads}.*\[1, 2\]"):
        convert(random_model(kv_heads=4), kv_heads, "mean")


def test_what_cannot_be_converted_is_refused_with_the_reason():
    damaged = random_model()
    damaged.embed.weight.detach().fill_(torch.nan)
    for model, options, reason in [
        (random_model("mla"), {}, "MLA"),
        (random_model("mqa"), {}, "one KV head already"),
        (remove_heads(random_model("mha"), [(0, 3)]), {}, "pruned unevenly"),
        (random_model(), {"method": "median"}, "one of mean"),
        (random_model(), {}, "needs windows"),
        (damaged, {"windows": WINDOWS}, "not finite"),
    ]:
        with pytest.raises(UserError, match=reason):
            convert(model, 1, **options)


def test_an_evenly_pruned_model_converts():
    pruned = remove_heads(random_model("mha"), [(0, 0), (0, 3), (1, 5), (1, 6)])
    converted = convert(pruned, 3, windows=WINDOWS)
    assert (converted.config.heads, converted.config.kv_heads) == (6, 3)
    assert divergence(pruned, converted) < divergence(pruned, convert(pruned, 3, "mean"))
