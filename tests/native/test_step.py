"""The C decoding step, against the PyTorch model in float64 with no cache."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies as st

from headlab import native
from headlab.model import Generation, LayerSpec, ModelError, Sampling
from headlab.native.step import KNOWN, Step
from tests.helpers import IMPORTED, KINDS, LAYOUTS, needs_gcc, random_ids, random_model

pytestmark = needs_gcc
STARTS = st.lists(st.integers(1, 20), min_size=1, max_size=16)
EVERY_KIND = [*KINDS, *LAYOUTS, "lowrank", "delta-negative-conv_width3+mla-c12-r4"]


def in_float64(model, ids):
    """DeltaNet too, which asks for fp32 by name."""
    torch.set_default_dtype(torch.float64)
    try:
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            return copy.deepcopy(model).double()(ids)
    finally:
        torch.set_default_dtype(torch.float32)


@torch.no_grad()
def decode(model, ids, starts, count):
    """Logits (B, count, V) from the C step, with row b going on from `starts[b]` tokens."""
    cache = model.new_cache(len(ids), max(starts) + count)
    for row, start in enumerate(starts):
        if start:
            model(ids[row : row + 1, :start], cache.restart(row, row + 1))
    cache.lengths = list(starts)
    step = Step(model, cache)
    positions = torch.tensor(starts)[:, None]
    return torch.stack([step(ids.gather(1, positions + i)) for i in range(count)], 1)


@torch.no_grad()
def assert_exact(model, starts, count=3):
    ids = random_ids(len(starts), max(starts) + count)
    exact = in_float64(model, ids)
    expected = torch.stack([exact[row, start : start + count] for row, start in enumerate(starts)])
    logits = decode(model, ids, starts, count)
    torch.testing.assert_close(logits.double(), expected, atol=1e-4, rtol=0)
    assert native.why_not(model, len(starts)) is None


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_logits_across_the_chunks_of_a_long_cache(kind, block):
    assert_exact(random_model(kind, block=block, context=400), [0, 5, 190, 383, 390])


def test_windows_of_several_chunks_and_the_fields_of_imported_models():
    pattern = [LayerSpec("grouped", {"window": window}) for window in (192, 200, 1, 500)]
    model = random_model(layers=4, context=420, pattern=pattern, **IMPORTED)
    assert_exact(model, [0, 190, 198, 398])


def any_model(data):
    """One to three parts of any kinds, each with any of its options."""

    def size(most):
        return data.draw(st.integers(1, most))

    def flags(*names):
        return {name: data.draw(st.booleans()) for name in names}

    def softmax_options():
        sizes = {"window": size(24), "share": size(2), "conv": 1 + size(4)}
        chosen = {name: sizes[name] for name, on in flags(*sizes).items() if on}
        return chosen | flags("qk_norm", "gate", "sink", *["nope"] * has_rope)

    kv_heads, group, has_rope = size(3), size(19), data.draw(st.booleans())
    pattern = []
    for kind in data.draw(st.lists(st.sampled_from(list(KNOWN)), min_size=1, max_size=3)):
        if kind == "grouped":
            options = softmax_options()
        elif kind == "latent":
            options = softmax_options() | {"latent_dim": 4 + size(130), "rope_dim": 2 * size(5)}
        elif kind == "lowrank":
            options = {"rank": 20 + size(70)} | flags(*["centred"] * has_rope)
            options = options if size(2) > 1 else {"rank": 1 + size(70), "rotary": 0}
        else:
            options = {"key_heads": kv_heads, "value_heads": kv_heads * size(3)} | flags("negative")
            options |= {"key_dim": 3 + size(20), "value_dim": 7 + size(70), "conv_width": size(5)}
        pattern += [LayerSpec(kind, options)] * options.get("share", 1)
    shape = {"heads": kv_heads * group, "kv_heads": kv_heads, "head_dim": 2 * size(12)}
    shape |= {"width": 8 + size(40), "mlp_width": size(100), "layers": len(pattern)}
    shape |= flags("tie_embeddings") | {"rope_base": 500.0, "norm_eps": 0.01}
    return random_model(pattern=pattern, block="llama" if has_rope else "gpt2", **shape)


@settings(max_examples=80)
@given(st.data())
def test_any_shape(data):
    assert_exact(any_model(data), data.draw(STARTS))


def test_low_rank_layers_among_others_with_frequencies_of_their_own():
    options = {"rank": 40, "rotary": 10, "centred": True}
    pattern = [LayerSpec("lowrank", options), LayerSpec("grouped")]
    model = random_model(pattern=pattern, context=210, **IMPORTED)
    model.blocks[0].attn.frequencies[:] = torch.tensor([2, 2, 0, 1, 0])
    assert_exact(model, [0, 9, 200])
    model.blocks[0].attn.frequencies[0] = -1  # which PyTorch can index by
    assert_exact(model, [0, 9, 200])


@pytest.mark.parametrize("kind", EVERY_KIND)
@torch.no_grad()
def test_short_prompts_are_prefilled_into_their_own_rows(kind):
    model, ids = random_model(kind, context=64), random_ids(4, 40)
    exact, cache = in_float64(model, ids).float(), model.new_cache(4)
    step, starts = Step(model, cache), torch.tensor([[2], [3], [3], [1]])
    model(ids[:, -9:], cache)  # which each row must forget
    for first, last in (1, 3), (0, 1), (3, 4):
        length = int(starts[first])
        logits = step.prefill(ids[first:last, :length], first)
        torch.testing.assert_close(logits, exact[first:last, length - 1], atol=1e-4, rtol=0)
    assert step.prefill(ids[:1], 0) is None
    assert cache.lengths == [2, 3, 3, 1]
    expected = exact[range(4), starts[:, 0]]
    torch.testing.assert_close(
        model(ids.gather(1, starts), cache)[:, 0], expected, atol=1e-4, rtol=0
    )
    if "window" in model.config.name:
        assert step.prefill(ids[:1, :20], 0) is None
    else:
        torch.testing.assert_close(step.prefill(ids[:1, :20], 2), exact[:1, 19], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="rows"):
        step.prefill(ids[:2, :2], 3)


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("kind", "groups"), [("gqa", ((1, 4), (), (2,))), ("mla", ((), (3,), (8,))), ("mha", ((),) * 3)]
)
def test_pruned_models(kind, groups, block):
    assert_exact(random_model(kind, layers=3, groups=groups, block=block), [2, 9])


@pytest.mark.parametrize("kind", [*KINDS, "shared-window-norm-gate", "delta"])
def test_the_number_of_threads_changes_no_bit(kind, monkeypatch):
    model, ids, starts = random_model(kind, context=300), random_ids(7, 300), range(0, 280, 40)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda n=threads: n)  # only the C step asks
        results.append(decode(model, ids, starts, 4))
    assert torch.equal(*results)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_generation_gives_the_plain_tokens_past_the_context(kind):
    model, sampling = random_model(kind, context=16), Sampling(0.9, 50, 0.9)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 15, 16, 17, 40)]
    in_c = Generation(model, prompts, 50, sampling, make_step=native.make_step)
    plain = Generation(model, prompts, 50, sampling, use_cache=False)
    assert in_c.step
    for step, (ours, expected) in enumerate(zip(in_c, plain, strict=True)):
        assert ours == expected
        if step == 20:
            in_c.stop(1)
            plain.stop(1)


def test_generation_leaves_only_long_prompts_to_pytorch():
    model, lengths = random_model(context=64), []
    made = Generation(model, [[1] * 32, [1] * 33], 3, Sampling(0), make_step=native.make_step)
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))
    assert len(list(made)) == 3 and lengths == [33]


def test_large_scores_stay_finite_and_a_nan_is_not_hidden():
    model, ids = random_model(context=300), random_ids(1, 300)
    model.blocks[0].attn.qkv.weight.data[:80] *= 30  # Q and K
    model.blocks[0].mlp.up.weight.data *= 100
    expected = model(ids)[:, 250:253]
    torch.testing.assert_close(decode(model, ids, [250], 3), expected, atol=1e-3, rtol=0)
    model.blocks[1].attn.qkv.weight.data[0, 0] = torch.nan
    assert decode(model, ids, [250], 1).isnan().all()


def test_nothing_out_of_bounds_reaches_c():
    model = random_model()
    for cache in (random_model("mqa").new_cache(2), model.new_cache(3).restart(0, 2)):
        with pytest.raises(ValueError, match="new_cache"):
            native.make_step(model, cache)
    for kind in "window-mix", "shared":
        with pytest.raises(ValueError, match="new_cache"):
            native.make_step(model, random_model(kind).new_cache(2))
    for kind, other in ("gqa-conv4", "gqa"), ("gqa-conv4", "gqa-conv3"), ("delta", "gqa"):
        with pytest.raises(ValueError, match="new_cache"):
            native.make_step(random_model(kind), random_model(other).new_cache(2))
    step = native.make_step(model, model.new_cache(2, 1))
    with pytest.raises(ValueError, match="shape"):
        step(random_ids(3, 1))
    step.cache.layers.reverse()
    with pytest.raises(ValueError, match="replaced"):
        step(random_ids(2, 1))
    step.cache.layers.reverse()
    step(random_ids(2, 1))
    with pytest.raises(ModelError, match="do not fit"):
        step(random_ids(2, 1))
