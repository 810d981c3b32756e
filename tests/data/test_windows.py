import numpy as np
import pytest
from hypothesis import given, strategies as st

from headlab.data import DataError, eval_windows, train_batch


@given(size=st.integers(1, 600), context=st.integers(1, 20), seed=st.integers(-5, 2**64))
def test_a_pass_predicts_no_token_twice_and_nearly_all_once(size, context, seed):
    tokens = np.arange(size + context, dtype=np.uint16)
    windows = max(1, len(tokens) // context - 1)
    for step in (0, 3):
        batch = train_batch(tokens, seed, step, windows, context)
        assert (batch.dtype, batch.shape) == (np.int64, (windows, context + 1))
        assert (np.diff(batch) == 1).all()
        assert len(np.unique(batch[:, 1:])) == windows * context > len(tokens) - 2 * context


def test_a_batch_depends_on_the_seed_and_step_but_not_on_how_it_is_shared_out():
    tokens = np.arange(10_000)
    whole = train_batch(tokens, 1, 7, 8, 16)
    parts = [train_batch(tokens, 1, 7, 8, 16, slice(i, i + 2)) for i in (0, 2, 4, 6)]
    assert (np.concatenate(parts) == whole).all()
    assert (train_batch(tokens, 2, 7, 8, 16) != whole).any()
    assert (train_batch(tokens, 1, 8, 8, 16) != whole).any()


def test_each_pass_has_its_own_order_and_edges():
    passes = [train_batch(np.arange(32_032), 0, step, 1000, 32)[:, 0] for step in range(6)]
    assert len({starts.min() for starts in passes}) > 3
    correlations = np.corrcoef([np.arange(1000), *passes]) - np.eye(7)
    assert np.abs(correlations).max() < 0.15


def test_a_batch_costs_nothing_for_the_size_of_the_corpus(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint16, "w+", shape=2**32)
    assert train_batch(tokens, 0, 10**9, 4, 8).shape == (4, 9)


def test_too_few_tokens_are_refused():
    with pytest.raises(DataError, match="needs 9 tokens, not 8"):
        train_batch(np.arange(8), 0, 0, 1, 8)


def test_eval_windows_are_padded_past_the_end():
    windows = eval_windows(np.arange(5, dtype=np.uint16), 3, [0, 3, 6])
    assert windows.tolist() == [[0, 1, 2, 3], [3, 4, -1, -1], [-1, -1, -1, -1]]
    assert eval_windows(np.arange(5), 3, []).shape == (0, 4)
