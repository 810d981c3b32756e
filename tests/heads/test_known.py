"""Each tool is right on a layout, or refuses it by name."""

import pytest
import torch

from headlab.errors import UserError
from headlab.heads import attention_patterns, head_importance, regroup, remove_heads
from headlab.model import GroupedAttention, cache_bytes_per_token, kinds
from headlab.tools.compress.bits import with_cache_bits
from headlab.tools.compress.compressor import Compressor
from tests.heads.test_pruning import assert_same_logits, masked
from tests.helpers import IMPORTED, random_ids, random_model

IDS = random_ids(8, 17)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("gqa-window5-qk_norm-gate+mha-nope", {}),
        ("mla-window5-qk_norm-gate-nope+mqa", {}),
        ("gqa-gate", {"block": "gpt2"}),
        ("gqa", IMPORTED),
    ],
)
@pytest.mark.parametrize("gone", [[(0, 1), (0, 2), (1, 7)], [(0, head) for head in range(8)]])
def test_pruning_equals_masking(layout, changes, gone):
    model = random_model(layout, **changes)
    assert_same_logits(remove_heads(model, gone), masked(model, gone))


@pytest.mark.parametrize("method", ["mean", "calibrated"])
@torch.no_grad()
def test_equal_heads_merge_exactly_under_windows_nope_and_scaled_rope(method):
    model = random_model("mha-window5+mha-nope", rope_scaling=IMPORTED["rope_scaling"])
    for attention in model.attentions:
        pairs = attention.qkv.weight[64:].view(8, 2, 8, 32)
        pairs[:, 1] = pairs[:, 0]
    merged = regroup.convert(model, 4, method, windows=IDS)
    torch.testing.assert_close(merged(IDS), model(IDS), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "changes", "word"),
    [
        *((f"gqa-{o}", {}, o.strip("2")) for o in ("share2", "conv2", "sink", "qk_norm", "gate")),
        ("gqa+mla", {}, "MLA"),
        ("mha+gqa", {}, "differ in KV heads"),
        ("gqa", {"rope_features": 4}, "rope_features"),
        ("gqa", {"qkv_bias": True}, "qkv_bias"),
        ("gqa", {"cache_bits": (4,)}, "before quantising"),
    ],
)
def test_merging_heads_names_what_it_does_not_know(layout, changes, word):
    with pytest.raises(UserError, match=word):
        regroup.convert(random_model(layout, **changes), 1, "mean")


@pytest.mark.parametrize("layout", ["gqa-share2", "gqa-conv2", "mla-sink", "delta+gqa"])
def test_pruning_names_what_it_does_not_know(layout):
    with pytest.raises(UserError, match=r"prune knows only.*(share|conv|sink|delta)\."):
        remove_heads(random_model(layout), [(1, 0)])


@pytest.mark.parametrize("layout", ["conv-sink", "mla-options", "gqa-nope", "delta+mla", "mha+mqa"])
@torch.no_grad()
def test_a_ratio_is_reached_by_bits_alone_and_stays_close(layout):
    model = random_model(layout)
    assert list(Compressor(model, IDS).smallest()) == ["bits"]
    budget = int(cache_bytes_per_token(model.config) / 1.5)
    made = Compressor(model, IDS).make("bits", budget)
    assert cache_bytes_per_token(made.config) <= budget
    assert 0 < (made(IDS) - model(IDS)).std() < 0.1 * model(IDS).std()


def test_a_subclass_is_not_taken_for_its_parent(monkeypatch):
    class Sharp(GroupedAttention):
        kind = "sharp"

        def attend_to(self, q, k, v, span):
            return super().attend_to(2 * q, k, v, span)

    monkeypatch.setitem(kinds.KINDS, "sharp", Sharp)
    model = random_model("gqa+sharp")
    calls = {attention_patterns: IDS, head_importance: IDS, remove_heads: [], regroup.convert: 1}
    for tool, argument in calls.items():
        with pytest.raises(UserError, match="this model's sharp"):
            tool(model, argument)
    assert list(Compressor(model, IDS).smallest()) == ["bits"]
    assert (with_cache_bits(model, 8)(IDS) - model(IDS)).std() < 0.05 * model(IDS).std()


def test_a_model_with_no_heads_left_is_refused():
    model = random_model(groups=((), ()))
    calls = {attention_patterns: IDS, head_importance: IDS, remove_heads: [], regroup.convert: 1}
    for tool, argument in calls.items():
        with pytest.raises(UserError, match="no heads left"):
            tool(model, argument)


def test_exact_tokens_are_refused_by_heads():
    with pytest.raises(UserError, match="before quantising"):
        attention_patterns(with_cache_bits(random_model(), 4, recent=3), IDS)
