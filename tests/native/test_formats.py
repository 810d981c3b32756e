"""The C step on packed caches, and on weights of 16 and 8 bits."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, strategies as st

from headlab import native
from headlab.errors import UserError
from headlab.model import Generation, LayerSpec, Sampling
from headlab.model.config import STORED_BITS
from headlab.model.quantise import Codec
from headlab.native import copies
from headlab.native.step import Step
from headlab.tools.compress.bits import codecs, with_cache_bits
from tests.helpers import needs_gcc, random_ids, random_model
from tests.native.test_step import EVERY_KIND, STARTS, any_model, assert_exact, decode, in_float64

pytestmark = needs_gcc
HALVES = [torch.bfloat16, torch.float16]


def quantised(model, bits, recent=0):
    """With a centre, and a basis that is not orthogonal, as calibration gives."""
    model, generator = with_cache_bits(model, bits, {}, recent), torch.Generator().manual_seed(0)
    for codec in codecs(model).values():
        codec.centre.normal_(generator=generator)
        codec.basis *= 0.5 + torch.rand(*codec.basis.shape[:2], 1, generator=generator)
        codec.inverse.copy_(codec.basis.inverse())
    return model


@torch.no_grad()
def assert_reads_and_writes(model, starts, count=3):
    """A tie may round either way, so logits are compared in the rows where none has."""
    ids, positions = random_ids(len(starts), max(starts) + count), torch.tensor(starts)[:, None]
    theirs, ours = (model.new_cache(*ids.shape) for _ in range(2))
    for row, start in enumerate(starts):
        model(ids[row : row + 1, :start], theirs.restart(row, row + 1))
    step, compared = Step(model, ours), 0
    written, differing = torch.zeros(2, len(ours.tensors))
    for i in range(count):
        token, before = ids.gather(1, positions + i), [t.clone() for t in theirs.tensors]
        for tensor, old in zip(ours.tensors, before, strict=True):
            tensor.copy_(old)
        ours.lengths, theirs.lengths = ([start + i for start in starts] for _ in range(2))
        logits, expected = step(token), model(token, theirs)[:, 0]
        alike = torch.ones(len(starts), dtype=torch.bool)  # after a tie, later layers differ too
        for n, (mine, right) in enumerate(zip(ours.tensors, theirs.tensors, strict=True)):
            if mine.dtype == torch.uint8:
                written[n] += (right != before[n])[alike].any(-1).sum()
                differing[n] += (right != mine)[alike].any(-1).sum()
                alike &= (right == mine).flatten(1).all(1)
            elif mine.dtype == torch.bfloat16:  # the exact tokens
                torch.testing.assert_close(mine[alike], right[alike], atol=1e-4, rtol=0.01)
                alike &= (right == mine).flatten(1).all(1)
        torch.testing.assert_close(logits[alike], expected[alike], atol=2e-4, rtol=0)
        compared += alike.sum()
    assert (differing <= 1 + written // 4).all() and 2 * compared >= count * len(starts)
    assert native.why_not(model, len(starts)) is None


@pytest.mark.parametrize("bits", STORED_BITS)
@pytest.mark.parametrize(("head_dim", "heads"), [(64, 2), (32, 6), (96, 14), (46, 10)])
def test_each_width_of_bits_across_chunks(bits, head_dim, heads):
    model = random_model(head_dim=head_dim, heads=heads, layers=1, context=210)
    assert_reads_and_writes(quantised(model, bits), [1, 191, 200])


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_bits_by_layer_and_by_part(kind, block):
    pair = 3 if "mla" in kind or kind == "lowrank" else (3, 8)
    model = quantised(random_model(kind, layers=5, block=block), [pair, 5, 16, 2, 4])
    assert_reads_and_writes(model, [1, 4, 11], count=4)


@pytest.mark.parametrize(("kind", "head_dim"), [("gqa", 32), ("conv-sink", 10), ("mqa", 32)])
def test_exact_tokens_beside_packed_ones(kind, head_dim):
    model = quantised(random_model(kind, head_dim=head_dim, context=210), [(3, 1), 2], recent=4)
    assert_reads_and_writes(model, [1, 3, 195, 201], count=4)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 4, 5, 9)]
    in_c = Generation(model, prompts, 8, Sampling(0), make_step=native.make_step)
    assert in_c.step and list(in_c) == list(Generation(model, prompts, 8, Sampling(0)))


def test_a_centred_latent_that_is_packed():
    pattern = [LayerSpec("lowrank", {"rank": 64, "rotary": 10, "centred": True})]
    assert_reads_and_writes(quantised(random_model(pattern=pattern), 4), [1, 20])


def test_pruned_models_with_a_packed_cache():
    for kind, groups in ("gqa", ((1, 6), (), (2,))), ("mla", ((), (3,), (8,))):
        assert_reads_and_writes(quantised(random_model(kind, layers=3, groups=groups), 4), [2, 9])


@given(st.data())
def test_any_shape_with_a_packed_cache(data):
    model = quantised(
        any_model(data), data.draw(st.sampled_from(STORED_BITS)), data.draw(st.integers(0, 3))
    )
    # A block of one or two features has many encodings that are as good as each other.
    if not any(codec.features % 32 in (1, 2) for codec in codecs(model).values()):
        assert_reads_and_writes(model, data.draw(STARTS)[:5], count=2)


def test_generation_with_a_packed_cache_gives_the_plain_tokens():
    model = quantised(random_model("window-mix", context=16), 4)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 5, 15, 40)]
    in_c = Generation(model, prompts, 24, Sampling(0), make_step=native.make_step)
    assert in_c.step
    assert list(in_c) == list(Generation(model, prompts, 24, Sampling(0)))


def test_zeros_are_packed_and_a_nan_is_not_hidden():
    model = with_cache_bits(random_model(), 4)
    model.blocks[0].attn.qkv.weight.data[80:] = 0  # V
    assert_reads_and_writes(model, [3])
    for fault in torch.nan, torch.inf:
        model.blocks[1].attn.qkv.weight.data[-1, 0] = fault
        assert decode(model, random_ids(1, 1), [0], 1).isnan().all()


def test_a_codec_that_changes_nothing_is_skipped():
    model = with_cache_bits(random_model("lowrank-rank40-rotary0"), 5, {})
    for codec in codecs(model).values():
        codec.basis[:] = codec.inverse[:] = torch.eye(40)
        codec.centre.zero_()
    model.blocks[1].attn.quantiser.codecs[0].centre += 0.5
    skipped = [not layer.keys.centre for layer in Step(model, model.new_cache(1)).layers]
    assert skipped == [True, False]
    assert_reads_and_writes(model, [1, 20])


def test_a_format_that_the_step_does_not_know_is_left_to_pytorch():
    uneven, edited, reshaped = (quantised(random_model(), 6) for _ in range(3))
    uneven.blocks[1].attn.quantiser.codecs[1].levels[-1] += 2
    edited.blocks[1].attn.scale *= 1.05
    codec = reshaped.blocks[0].attn.quantiser.codecs[0]
    codec.centre = codec.centre[:1]
    assert "uneven levels" in native.why_not(uneven, 1)
    assert "blocks.1.attn is not" in native.why_not(edited, 1)
    assert "blocks.0.attn.quantiser.0 is not" in native.why_not(reshaped, 1)
    four = quantised(random_model(), 4)
    for model, other in (four, edited), (random_model(), four), (four, random_model(layers=1)):
        with pytest.raises(ValueError, match="new_cache"):
            native.make_step(model, other.new_cache(2))


def rounded(dtype, **shape):
    """An fp32 model whose values have 16 bits, as most published models' do."""
    return random_model(**shape).to(dtype).float()


def assert_as_in_fp32(step):
    step.cache.lengths, ids = [0] * 5, random_ids(5, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADLAB_WEIGHT_BITS", "32")
        expected = Step(step.model, step.model.new_cache(5))(ids)
    torch.testing.assert_close(step(ids), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["gqa", "mla", "lowrank"])
@torch.no_grad()
def test_a_16_bit_copy_is_read_where_it_loses_nothing(kind, dtype):
    model = rounded(dtype, kind=kind, width=44, mlp_width=51)
    model.blocks[0].mlp.up.weight[0] = -(2**-15)  # subnormal in fp16
    model.blocks[1].mlp.down.weight[-1, -1] += 1e-6
    exact = [model.head_weight, *(weight for weight, _ in model.matrices[:-1])]
    step = Step(model, model.new_cache(5))
    assert step.saved_bytes == sum(2 * weight.numel() for weight in exact)
    assert_as_in_fp32(step)
    assert_exact(model, [0, 7])


@torch.no_grad()
def test_a_copy_is_made_once_follows_the_weights_and_goes_with_them():
    model = rounded(torch.bfloat16)
    weight = model.blocks[0].mlp.up.weight
    made = weakref.ref(copies.smallest(weight, 16))
    for user in model, with_cache_bits(model, 8):
        assert Step(user, user.new_cache(1)).layers[0].up.weight.start == made().data_ptr()

    step = Step(model, model.new_cache(5))
    for factor in 2, 1.01, 0:  # still in 16 bits, not, and again
        weight[3] *= factor
        assert_as_in_fp32(step)
    weight.data[[0, 1]] = weight.data[[1, 0]]  # which PyTorch does not count as a change
    assert_as_in_fp32(Step(model, model.new_cache(5)))

    made = weakref.ref(copies.smallest(weight, 16))
    assert made() is not None and made().dtype == torch.bfloat16
    del model, user, weight, step
    gc.collect()
    assert made() is None


def test_copies_can_be_refused_and_are_not_made_without_room(monkeypatch):
    with torch.inference_mode():  # whose tensors count no changes
        model = rounded(torch.bfloat16)
    assert native.make_step(model, model.new_cache(1)).saved_bytes
    monkeypatch.setattr(copies, "memory_bytes", lambda _: model.head_weight.nbytes)
    assert not native.make_step(model, model.new_cache(1)).saved_bytes
    for value, saves in ("16", True), ("32", False):
        monkeypatch.setenv("HEADLAB_WEIGHT_BITS", value)
        assert bool(native.make_step(model, model.new_cache(1)).saved_bytes) == saves
    monkeypatch.setenv("HEADLAB_WEIGHT_BITS", "4")
    with pytest.raises(UserError, match="8, 16 or 32"):
        native.make_step(model, model.new_cache(1))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["gqa", "mla", "shared-window-norm-gate", "delta+gqa-conv3"])
@torch.no_grad()
def test_a_16_bit_model_and_its_cache(kind, dtype):
    model, ids = random_model(kind, block="gpt2", head_dim=38).to(dtype), random_ids(3, 12)
    exact = in_float64(model, ids)
    error = (decode(model, ids, [0] * 3, 12) - exact).abs().max()
    assert error < (model(ids) - exact).abs().max()
    assert native.why_not(model, 3) is None
    assert native.why_not(with_cache_bits(model, 4).to(dtype), 3) is None


@pytest.mark.parametrize("dtype", HALVES)
@torch.no_grad()
def test_a_16_bit_cache_is_rounded_as_by_pytorch(dtype):
    model = random_model(layers=1)
    model.blocks[0].attn.qkv.weight[80:] *= torch.logspace(-7, 4.8, 16)[:, None]  # V, past all fp16
    caches = []
    for each in model.to(dtype), copy.deepcopy(model).float():
        caches.append(each.new_cache(16, 1))
        Step(each, caches[-1])(random_ids(16, 1))
    narrow, expected = caches[0].tensors[0], caches[1].tensors[0].to(dtype)
    assert expected.isinf().any() == (dtype == torch.float16)
    assert torch.equal(narrow.isnan(), expected.isinf())  # a NaN cannot miss the logits
    assert torch.equal(narrow.nan_to_num(0), expected.nan_to_num(0, 0, 0))


@pytest.mark.parametrize("kind", ["gqa", "lowrank"])
@torch.no_grad()
def test_8_bit_weights(kind, monkeypatch):
    model = random_model(kind, width=64, heads=4, head_dim=16, tie_embeddings=False)
    model.head_weight[0] = 0
    same, ids = copy.deepcopy(model), random_ids(6, 4)
    for weight in same.head_weight, *(weight for weight, _ in same.matrices):
        if weight.size(1) % 32 == 0:
            read = Codec(1, weight.size(1), 8).unpack(copies.in_8_bits(weight))
            assert (read - weight).abs().max() < weight.abs().max() / 250
            weight.copy_(read)
    monkeypatch.setenv("HEADLAB_WEIGHT_BITS", "8")
    assert native.why_not(model, 1) is None
    torch.testing.assert_close(decode(model, ids, [0] * 6, 4), same(ids), atol=1e-4, rtol=0)
