import itertools
import random

import pytest
import torch

from headlab.heads import remove_heads
from headlab.model import cache_bytes_per_token
from headlab.tools.compress import bits, formats, rounding
from headlab.tools.compress.compressor import Compressor
from headlab.tools.compress.formats import Format, allocate
from headlab.tools.compress.rounding import noise
from tests.helpers import IMPORTED, random_ids, random_model

WINDOWS, UNSEEN = random_ids(8, 33), random_ids(4, 32, seed=1)


@torch.no_grad()
def error(converted, model):
    return float((converted(UNSEEN) - model(UNSEEN)).square().mean().sqrt())


@pytest.mark.parametrize("groups", [None, [[1] * 5, [1] * 8]])
def test_with_learned_positions_a_latent_as_wide_as_the_model_is_exact(groups):
    model = random_model("mha", block="gpt2", groups=groups)
    converted = Compressor(model, WINDOWS).make("latent", 2 * 2 * model.config.width)
    assert [attention.rank for attention in converted.attentions] == [32, 32]
    assert error(converted, model) < 1e-4


@pytest.mark.parametrize("changes", [{}, IMPORTED], ids=["plain", "imported"])
@pytest.mark.parametrize("kind", ["mha", "gqa", "mqa"])
def test_with_rope_on_every_key_the_full_rank_is_exact(kind, changes):
    model = random_model(kind, **changes)
    compressor = Compressor(model, WINDOWS)
    spectra = [factors.spectra[max(factors.spectra)] for factors in compressor.factors]
    assert all(spectrum.unturned == 0 for spectrum in spectra)
    converted = compressor.build([Format(0, 0, 16, len(s.worth), s.rotary) for s in spectra])
    assert {layer.kind for layer in converted.attentions} == {"lowrank"}
    assert error(converted, model) < 1e-3


def test_keys_that_are_one_head_turned_and_scaled_need_one_head_of_rope():
    model = random_model("mha")
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for attention in model.attentions:
            keys = attention.qkv.weight[64:128].view(8, 2, 4, 32)
            factors = torch.randn(8, 4, 1, dtype=torch.cfloat, generator=generator)
            keys.copy_(torch.view_as_real(factors * torch.complex(*keys[0])).permute(0, 3, 1, 2))
    compressor = Compressor(model, WINDOWS)
    assert error(compressor.build([Format(0, 0, 16, 8 + 32, 8)] * 2), model) < 5e-3
    assert error(compressor.build([Format(0, 0, 16, 4 + 32, 4)] * 2), model) > 5e-2


def test_rank_goes_to_what_the_loss_feels_and_not_to_what_is_large():
    model = random_model("mha", block="gpt2")
    with torch.no_grad():
        model.attentions[0].qkv.weight[128:] *= 100
        model.attentions[0].out.weight *= 1e-6
    converted = Compressor(model, WINDOWS).make("latent", 2 * 34)
    assert [attention.rank for attention in converted.attentions] == [2, 32]
    assert error(converted, model) < 1e-2


@pytest.mark.parametrize("block", ["llama", "gpt2"])
def test_each_method_keeps_to_its_budget_and_gains_from_a_larger_one(block):
    model = random_model("mha", block=block)
    compressor = Compressor(model, WINDOWS)
    limits = compressor.smallest()
    assert len(limits) == 4
    for method, least in limits.items():
        tight, roomy = (compressor.make(method, budget) for budget in (least, 300))
        assert cache_bytes_per_token(tight.config) == least
        assert cache_bytes_per_token(roomy.config) <= 300
        assert error(roomy, model) < error(tight, model)


@pytest.mark.parametrize(
    ("model", "methods"),
    [
        (random_model("mqa"), ["latent", "bits", "latent+bits"]),
        (remove_heads(random_model("gqa"), [(0, 0)]), ["bits"]),
        *((random_model(kind), ["bits"]) for kind in ("mla", "shared", "window-mix", "lowrank")),
    ],
)
def test_only_the_methods_that_apply_are_offered(model, methods):
    assert set(Compressor(model, WINDOWS).smallest()) == set(methods)
    budget = cache_bytes_per_token(model.config) // 2
    assert cache_bytes_per_token(Compressor(model, WINDOWS).make("bits", budget).config) <= budget


def test_a_latents_format_from_the_samples_is_that_of_a_pass_of_its_own():
    compressor = Compressor(random_model(context=64), WINDOWS)
    latent = compressor.build([Format(0, 0, 4, 32, 16), Format(0, 0, 4)])
    own = bits.calibrate(latent, WINDOWS).fit
    for name in "blocks.0.attn.quantiser.0.centre", "blocks.1.attn.quantiser.1.centre":
        torch.testing.assert_close(latent.state_dict()[name], own[name], atol=0.03, rtol=0)


def test_bits_go_to_the_layer_that_the_loss_feels():
    model = random_model("gqa-qk_norm", head_dim=32)
    model.attentions[0].out.weight.data *= 1e-4
    made = Compressor(model, WINDOWS).make("bits", cache_bytes_per_token(model.config) // 4)
    assert made.config.cache_bits[0] == 1


@pytest.mark.parametrize(("kind", "block"), [("gqa", "gpt2"), ("mha", "gpt2"), ("gqa", "llama")])
def test_streamlining_keeps_the_logits_and_leaves_the_original_alone(kind, block, monkeypatch):
    model = random_model(kind, block=block)
    before, compressor = model(UNSEEN), Compressor(model, WINDOWS)
    chosen = [Format(0, 0, 8, 24, 8 if block == "llama" else 0)] * 2
    made = compressor.build(chosen)
    monkeypatch.setattr(rounding, "streamline", lambda _: None)
    exact = compressor.build([each._replace(bits=16) for each in chosen])
    assert error(made, exact) < 1.2 * error(compressor.build(chosen), exact)
    assert torch.equal(model(UNSEEN), before)
    (codec,) = made.attentions[0].quantiser.codecs
    assert torch.equal(codec.basis[0], torch.eye(24)) == (block == "gpt2")
    assert all(torch.equal(w, w.half().float()) for w, _ in made.matrices[:3])


def test_each_bit_removes_most_of_the_noise():
    assert all(3 < noise(n) / noise(n + 1) < 6 for n in (2, 3, 4, 5))
    assert formats.latent_bytes(64, 4) == 32 + 4 and formats.latent_bytes(64, 16) == 128


@pytest.mark.parametrize("seed", range(10))
def test_allocation_equals_trying_every_combination(seed):
    draw = random.Random(seed)
    menus = [[Format(draw.randint(0, 9), draw.random()) for _ in range(4)] for _ in range(4)]
    budget = sum(min(menu).nbytes for menu in menus) + draw.randint(0, 12)
    fitting = (c for c in itertools.product(*menus) if sum(f.nbytes for f in c) <= budget)
    assert allocate(menus, budget) == list(min(fitting, key=lambda c: sum(f.price for f in c)))
