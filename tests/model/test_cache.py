import pytest
import torch
from hypothesis import given, strategies as st

from headlab.model import ModelError, cache_elements_per_token
from tests.helpers import ALL_KINDS, random_ids, random_model


@torch.no_grad()
def assert_chunks_match(model, chunks):
    ids, cache = random_ids(2, sum(chunks)), model.new_cache(2)
    pieces = [model(chunk, cache) for chunk in ids.split(chunks, 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "chunks", [[24], [1] * 24, [4, 3, 1] * 3], ids=["whole", "singly", "mixed"]
)
@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_cached_logits_equal_whole_ones(kind, block, chunks):
    assert_chunks_match(random_model(kind, block=block), chunks)


@given(
    chunks=st.lists(st.integers(1, 6), min_size=1, max_size=5),
    groups=st.lists(st.lists(st.integers(1, 3), max_size=3), min_size=2, max_size=2),
    head_dim=st.sampled_from([2, 8, 20]),
)
def test_any_chunks_of_any_shape(chunks, groups, head_dim):
    assert_chunks_match(random_model(groups=groups, head_dim=head_dim), chunks)


@given(chunks=st.lists(st.integers(1, 6), min_size=1, max_size=5), heads=st.integers(1, 5))
def test_any_chunks_of_latent_attention(chunks, heads):
    assert_chunks_match(random_model("mla", heads=heads), chunks)


@pytest.mark.parametrize(
    ("kind", "elements"), [("mha", 256), ("gqa", 64), ("mqa", 32), ("mla", 16)]
)
def test_the_real_tensors_hold_kv_heads_only(kind, elements):
    model = random_model(kind, head_dim=16)
    cache = model.new_cache(batch=3, capacity=10)
    model(random_ids(3, 10), cache)
    assert [held.untyped_storage().nbytes() for held in cache.tensors] == [30 * elements * 4] * 2
    assert cache_elements_per_token(model.config) == 2 * elements


def test_overflow_is_refused():
    model = random_model()
    with pytest.raises(ModelError, match="5 tokens do not fit a cache of 4"):
        model(random_ids(1, 5), model.new_cache(1, 4))
    with pytest.raises(ModelError, match="context of 32"):
        model(random_ids(1, 33))
