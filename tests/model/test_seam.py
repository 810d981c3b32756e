"""What a kind of attention may count on, and what it must keep to."""

import pytest
import torch
from torch import nn

from headlab.model import (
    GPT,
    Attention,
    GroupedAttention,
    LayerSpec,
    ModelConfig,
    ModelError,
    Span,
    cache_bytes,
    check_model,
    count_parameters,
    forward_flops,
    with_attention,
)
from headlab.model.kinds import KINDS as ATTENTION
from headlab.model.matching import match_mha_parameters
from tests.helpers import ALL_KINDS, ROOT, random_ids, random_model, small_config


@pytest.mark.parametrize("context", [3, 32, 100])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_cost_is_what_the_cache_allocates(kind, context):
    model = random_model(kind, context=100)
    assert model.new_cache(3, context).nbytes == 3 * cache_bytes(model.config, context, 4)
    assert model.bfloat16().new_cache(1, context).nbytes == cache_bytes(model.config, context)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_seed_alone_decides_the_weights(kind):
    config, before = small_config(kind), torch.get_rng_state()
    first = GPT(config, 1).state_dict()
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    torch.testing.assert_close(GPT(config, 1).state_dict(), first, atol=0, rtol=0)
    name = "blocks.0.attn.qkv.weight"
    assert not torch.equal(GPT(config, 2).state_dict()[name], first[name])


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_layer_built_alone_has_usable_weights(kind):
    config = small_config(kind)
    layer = ATTENTION[config.spec(0).kind](config, 0)
    y = layer(torch.randn(1, 9, 32), Span(torch.arange(9)[None], 9, 0), None)
    assert 1e-3 < y.std() < 10


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_parameters_are_matched(kind):
    shape = {"width": 128, "head_dim": 16, "mlp_width": 384}
    matched = count_parameters(match_mha_parameters(small_config(kind, **shape)))
    assert matched == pytest.approx(count_parameters(small_config("mha", **shape)), rel=0.005)


def test_a_pattern_is_repeated_over_the_layers():
    config = with_attention(small_config(layers=3), "alternate", window=4)
    assert [layer.cost().window for layer in GPT(config).attentions] == [4, None, 4]
    assert ModelConfig(**config.to_dict()) == config
    assert hash(config) == hash(ModelConfig(**config.to_dict()))
    saved = forward_flops(small_config(layers=3), 32) - forward_flops(config, 32)
    assert saved == 2 * 32 * (32 - 4) * 4 * 8 * 8


@pytest.mark.parametrize("kind", ["example", "alternate"])
def test_a_window_sees_just_its_tokens(kind):
    model = random_model(kind, layers=1, context=64)
    window, ids = model.attentions[0].options.window, random_ids(1, 60)
    changed = ids.clone()
    changed[0, 10] += 1
    differs = (model(ids) != model(changed)).any(-1)[0]
    assert differs.nonzero().flatten().tolist() == list(range(10, 10 + window))


def test_sizes_that_follow_from_others_can_be_left_out():
    config = ModelConfig(vocab_size=100, context=8, layers=1, width=128)
    assert (config.mlp_width, config.heads, config.kv_heads, config.head_dim) == (352, 8, 8, 16)
    latent = with_attention(ModelConfig(100, 8, 1, 768, heads=12, block="gpt2"), "latent")
    assert latent.mlp_width == 3072
    assert latent.spec(0).options == {"latent_dim": 352, "rope_dim": 32}


def test_mistakes_in_a_kind_are_named(monkeypatch):
    class Loose(GroupedAttention):
        kind = "loose"

        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.slopes = torch.ones(3)

    class Costless(Attention):
        kind = "costless"

        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.out = nn.Linear(2, 2)

    monkeypatch.setitem(ATTENTION, "loose", Loose)
    monkeypatch.setitem(ATTENTION, "costless", Costless)
    mistakes = {
        "register_buffer": lambda: GPT(small_config("loose")),
        "new_state and cost": lambda: GPT(small_config("costless")).new_cache(1),
        "HEADLAB_PLUGINS": lambda: GPT(small_config("unknown")),
        "built in": lambda: type("Mine", (GroupedAttention,), {}, kind="gqa"),
        "widow": lambda: with_attention(small_config(), "example", widow=3),
        "1 or more": lambda: with_attention(small_config(), "example", window=0),
        "a number, text": lambda: LayerSpec("example", {"window": [1]}),
        "at most 4,096": lambda: small_config(heads=10**9 + 7),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ModelError, match=message):
            mistake()


def test_the_kinds_in_the_guide_pass_the_check(monkeypatch):
    for kind in "scaled", "tied":
        monkeypatch.setitem(ATTENTION, kind, None)  # so that they are gone afterwards
    guide = (ROOT / "docs/extending.md").read_text()
    exec(guide.split("```python")[1].split("```")[0], {"__name__": __name__})
    assert check_model(small_config("scaled-window4-share2+tied", layers=4)) == {}
