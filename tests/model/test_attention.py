import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

from headlab.model import GPT, ModelError, default_kv_heads, divisors
from tests.helpers import ALL_KINDS, random_ids, random_model, small_config


def turned(x, base):
    """RoPE on (T, d) as multiplication of complex numbers."""
    half = x.size(1) // 2
    angles = torch.arange(len(x))[:, None] * base ** (-torch.arange(half).double() / half)
    z = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], 1)


def one_head(q, k, v):
    rows = [
        (k[: t + 1] @ q[t] / math.sqrt(q.size(1))).softmax(0) @ v[: t + 1] for t in range(len(q))
    ]
    return torch.stack(rows)


def first_attention(model, length):
    """The first layer's attention as the model runs it: (layer, input, output), in float64."""
    seen = []
    layer = model.attentions[0]
    layer.register_forward_hook(lambda _, args, out: seen.extend([args[0][0], out[0]]))
    model(random_ids(1, length))
    return layer.double(), seen[0].double(), seen[1].double()


@given(
    groups=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    head_dim=st.sampled_from([2, 6, 16]),
    length=st.integers(1, 12),
)
def test_attention_equals_a_loop_over_heads(groups, head_dim, length):
    model = random_model(layers=1, head_dim=head_dim, groups=[groups])
    layer, x, actual = first_attention(model, length)
    q, k, v = (w.split(head_dim) for w in layer.qkv.weight.split(list(layer.qkv.parts.values())))
    owners = [group for group, size in enumerate(groups) for _ in range(size)]
    heads = [
        one_head(turned(x @ q[h].T, 1e4), turned(x @ k[g].T, 1e4), x @ v[g].T)
        for h, g in enumerate(owners)
    ]
    torch.testing.assert_close(actual, torch.cat(heads, 1) @ layer.out.weight.T, atol=1e-4, rtol=0)


def test_latent_attention_equals_a_loop_over_heads():
    layer, x, actual = first_attention(random_model("mla"), 9)
    q, q_rope, k_rope, latent = (x @ layer.qkv.weight.T).split(list(layer.qkv.parts.values()), 1)
    latent = F.rms_norm(latent, (12,), layer.latent_norm.weight, 1e-6)
    k, v = (latent @ layer.expand.weight.T).chunk(2, 1)
    heads = [
        one_head(torch.cat([q, turned(r, 1e4)], 1), torch.cat([k, turned(k_rope, 1e4)], 1), v)
        for q, r, k, v in zip(*(t.chunk(8, 1) for t in (q, q_rope, k, v)), strict=True)
    ]
    torch.testing.assert_close(actual, torch.cat(heads, 1) @ layer.out.weight.T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("heads", divisors(256))
def test_mha_has_four_width_squared_parameters(heads):
    config = small_config(width=512, layers=1, heads=heads, kv_heads=heads, head_dim=512 // heads)
    assert sum(p.numel() for p in GPT(config, None).attentions[0].parameters()) == 1_048_576


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_later_token_never_changes_an_earlier_position(kind, block):
    model, ids = random_model(kind, block=block), random_ids(2, 24)
    changed = ids.clone()
    changed[:, 13] += 1
    before, after = model(ids), model(changed)
    assert torch.equal(before[:, :13], after[:, :13])
    assert not torch.allclose(before[:, 14:], after[:, 14:], atol=1e-3)


def test_default_kv_heads():
    expected = {1: 1, 2: 1, 4: 2, 6: 2, 7: 1, 8: 2, 9: 3, 12: 3, 16: 4, 32: 8}
    assert {heads: default_kv_heads(heads) for heads in expected} == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_heads": 3}, r"\[1, 2, 4, 8\]"),
        ({"head_dim": 7}, "head_dim=8"),
        ({"layers": 0}, "layers must be 1 or more"),
        ({"dropout": 1.0}, "dropout"),
        ({"kind": "linear"}, "Use mha, gqa"),
    ],
)
def test_impossible_shapes_are_refused(change, message):
    with pytest.raises(ModelError, match=message):
        GPT(small_config(**change))
