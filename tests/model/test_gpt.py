from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from headlab.model import GPT, ModelError, count_parameters, forward_flops
from headlab.model.fast import kernels, loss
from headlab.model.matching import match_mha_parameters
from tests.helpers import KINDS, LAYOUTS, random_ids, random_model, small_config


def gradients(model, value):
    return torch.autograd.grad(value, list(model.parameters()))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_sliced_loss_equals_cross_entropy(monkeypatch, smoothing, tied):
    monkeypatch.setattr(loss, "CPU_SLICE", 257 * 7)
    model, ids, targets = (
        random_model(tie_embeddings=tied),
        random_ids(3, 10),
        random_ids(3, 10, seed=1),
    )
    targets[1, 4:] = -1
    smoothed, plain = model(ids, targets=targets, label_smoothing=smoothing)
    arguments = model(ids).flatten(0, 1), targets.flatten()
    expected = F.cross_entropy(
        *arguments, ignore_index=-1, reduction="sum", label_smoothing=smoothing
    )
    torch.testing.assert_close(smoothed, expected)
    torch.testing.assert_close(plain, F.cross_entropy(*arguments, ignore_index=-1, reduction="sum"))
    torch.testing.assert_close(
        gradients(model, smoothed * 0.3), gradients(model, expected * 0.3), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("rows", "outputs"), [(1, 768), (8, 768), (3, 1021), (1, 1021)])
def test_the_thin_product_equals_the_plain_one(rows, outputs):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(rows, 1, 256),
        torch.randn(outputs, 256) / 16,
        torch.randn(outputs),
    )
    with torch.no_grad():
        torch.testing.assert_close(kernels.linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("kind", KINDS)
def test_attention_stays_on_the_fused_kernel(kind):
    model, ids = random_model(kind, dropout=0.1).train(), random_ids(2, 8)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # raises where only the slow one would do
        model(ids, targets=ids)[0].backward()
        cache = model.new_cache(2)
        with torch.no_grad():
            for chunk in ids.split([4, 3, 1], 1):
                model(chunk, cache)
    assert cache.lengths == [8, 8]


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", [*KINDS, *LAYOUTS])
def test_no_tensor_is_left_on_the_cpu(kind, block):
    model, ids = random_model(kind, block=block).to("meta"), random_ids(2, 8).to("meta")
    model(ids, targets=ids, label_smoothing=0.1)[0].backward()
    cache = model.new_cache(2)
    cache.lengths = [3, 5]
    assert model(ids[:, :1], cache).is_meta
    assert all(p.grad.is_meta for p in model.parameters())


@pytest.mark.parametrize("kind", [*KINDS, *LAYOUTS])
def test_autocast_stays_near_fp32(kind):
    model, ids = random_model(kind), random_ids(2, 8)
    exact = model(ids, targets=ids)[0]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(ids, targets=ids)[0]
        assert model(ids, model.new_cache(2)).dtype == torch.bfloat16
    assert mixed.dtype == torch.float32
    torch.testing.assert_close(mixed, exact, rtol=1e-2, atol=0)
    for a, b in zip(gradients(model, mixed), gradients(model, exact), strict=True):
        assert (a - b).norm() < 0.1 * b.norm()


def test_models_with_one_seed_start_equal_where_they_overlap():
    mha, mqa = GPT(small_config("mha"), seed=1), GPT(small_config("mqa", mlp_width=300), seed=1)
    a, b = mha.blocks[1], mqa.blocks[1]
    assert torch.equal(mha.embed.weight, mqa.embed.weight)
    assert torch.equal(a.attn.qkv.weight[:72], b.attn.qkv.weight[:72])  # Q, and K's first head
    assert torch.equal(a.attn.qkv.weight[128:136], b.attn.qkv.weight[72:])  # V's first head
    assert torch.equal(a.mlp.up.weight[48:], b.mlp.up.weight[300:348])
    assert not torch.equal(a.attn.qkv.weight, mha.blocks[0].attn.qkv.weight)
    assert not torch.equal(mha.embed.weight, GPT(mha.config, seed=2).embed.weight)


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("width", [64, 128, 768])
@pytest.mark.parametrize("kind", KINDS)
def test_matched_parameters_are_within_half_a_percent(kind, width, block):
    shape = {"width": width, "head_dim": width // 8, "mlp_width": 3 * width, "block": block}
    matched = GPT(match_mha_parameters(small_config(kind, **shape)), None)
    target = count_parameters(small_config("mha", **shape))
    assert sum(p.numel() for p in matched.parameters()) == pytest.approx(target, rel=0.005)


def test_matching_that_leaves_no_mlp_is_refused():
    with pytest.raises(ModelError, match="match=none"):
        match_mha_parameters(small_config("mha", head_dim=64))


@pytest.mark.parametrize("kind", ["mha", "gqa"])
def test_flops_equal_torchs_count(kind):
    model = random_model(kind)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(random_ids(1, 20))
    assert forward_flops(model.config, 20) == counter.get_total_flops()


def test_dropout_acts_in_training_only():
    model, ids = random_model(dropout=0.5), random_ids(1, 8)
    plain = GPT.from_weights(replace(model.config, dropout=0.0), model.state_dict())
    assert torch.equal(model(ids), plain(ids))
    assert not torch.equal(model.train()(ids), plain(ids))


def test_the_heads_gradient_is_summed_in_fp32():
    x, weight = torch.full((4096, 8), 100.0), torch.zeros(4, 8, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss.linear_cross_entropy(x, weight, torch.zeros(4096, dtype=torch.long), 0.0)[0].backward()
    assert weight.grad[:, 0].tolist() == [
        -307_200,
        102_400,
        102_400,
        102_400,
    ]  # fp16 ends at 65,504
