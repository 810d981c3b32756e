"""The check before a run, on mistakes that people make in an attention of their own."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from headlab.model import (
    GroupedAttention,
    ModelError,
    attend,
    check_model,
    count_parameters,
)
from headlab.model.kinds import KINDS
from headlab.model.matching import match_mha_parameters
from tests.helpers import ALL_KINDS, small_config


def passes_on_the_mask(self, x, span, state):
    q, k, v = self.project(x, span.rotation)
    k, v = self.remember(span, state, k, v)
    return F.scaled_dot_product_attention(q, k, v, span.mask, enable_gqa=True)


def looks_one_ahead(self, x, span, state):
    return GroupedAttention.mix(self, x + 0.1 * F.pad(x[:, 1:], (0, 0, 0, 1)), span, state)


def leaks_in_training(self, x, span, state):
    return GroupedAttention.mix(self, x - self.training * x.mean(1, keepdim=True), span, state)


def ignores_the_state(self, x, span, state):
    return attend(*self.project(x, span.rotation), None, self.scale)


def counts_from_zero(self, x, span, state):
    return GroupedAttention.mix(self, x * torch.arange(1, x.size(1) + 1)[:, None], span, state)


def drops_the_mask(self, x, span, state):
    q, k, v = self.project(x, span.rotation)
    return attend(q, *self.remember(span, state, k, v), None, self.scale)


def decodes_nan(self, x, span, state):
    return GroupedAttention.mix(self, x, span, state) * (1 if state is None else torch.nan)


def keys_as_values(self, x, span, state):
    q, k, _ = self.project(x, span.rotation)
    return attend(q, *self.remember(span, state, k, k), span.mask, self.scale)


@pytest.fixture
def mine(monkeypatch):
    def config_of(**methods):
        monkeypatch.setitem(KINDS, "mine", None)  # so that it is gone afterwards
        type("Mine", (GroupedAttention,), methods, kind="mine")
        return small_config("gqa+mine", context=256)

    return config_of


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_sound_model_passes_and_no_random_number_is_spent(kind):
    before = torch.get_rng_state()
    assert check_model(small_config(kind, context=256, dropout=0.1)) == {}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("mix", [passes_on_the_mask, looks_one_ahead, leaks_in_training])
def test_seeing_the_future_is_refused(mine, mix):
    with pytest.raises(ModelError, match="sees the future"):
        check_model(mine(mix=mix))


@pytest.mark.parametrize("mix", [ignores_the_state, counts_from_zero, drops_the_mask, decodes_nan])
def test_a_cache_that_changes_the_logits_is_refused(mine, mix):
    with pytest.raises(ModelError, match="other logits with its cache"):
        check_model(mine(mix=mix))


def test_a_cost_that_is_not_the_caches_is_refused(mine):
    with pytest.raises(ModelError, match=r"allocates 8,192 .* says 256"):
        check_model(mine(cost=lambda self: replace(GroupedAttention.cost(self), per_token=1)))


def test_unused_weights_are_named_and_not_counted(mine):
    config = mine(mix=keys_as_values)
    assert check_model(config) == {"blocks.1.attn.qkv.weight[v]": 2 * 8 * 32}
    matched, target = match_mha_parameters(config, 512), match_mha_parameters(config)
    assert matched.mlp_width > target.mlp_width
    assert count_parameters(matched, 512) == pytest.approx(count_parameters(target), rel=0.005)


@pytest.mark.parametrize("context", [1, 2, 3])
def test_the_smallest_contexts_pass(context):
    check_model(small_config(context=context))
