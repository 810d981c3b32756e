import numpy as np
import pytest
from hypothesis import given, strategies as st

from headlab.data import eval_windows, train_batch

from .helpers import load, prose, write


def inputs_of(*args):
    return train_batch(*args)[0]


@given(size=st.integers(1, 600), context=st.integers(1, 20), seed=st.integers(-5, 2**64))
def test_a_pass_predicts_no_token_twice_and_nearly_all_once(size, context, seed):
    tokens = np.arange(size + context, dtype=np.uint16)
    windows = max(1, len(tokens) // context - 1)
    for step in (0, 3):
        inputs, targets = train_batch(tokens, seed, step, windows, context)
        assert (inputs.dtype, inputs.shape) == (np.int64, (windows, context))
        assert (np.diff(inputs) == 1).all() and (targets == inputs + 1).all()
        assert len(np.unique(targets)) == windows * context > len(tokens) - 2 * context


def test_a_batch_depends_on_the_seed_and_step():
    tokens = np.arange(10_000)
    whole = inputs_of(tokens, 1, 7, 8, 16)
    assert (inputs_of(tokens, 1, 7, 8, 16) == whole).all()
    assert (inputs_of(tokens, 2, 7, 8, 16) != whole).any()
    assert (inputs_of(tokens, 1, 8, 8, 16) != whole).any()


def test_each_pass_has_its_own_order_and_edges():
    passes = [inputs_of(np.arange(32_032), 0, step, 1000, 32)[:, 0] for step in range(6)]
    assert len({starts.min() for starts in passes}) > 3
    correlations = np.corrcoef([np.arange(1000), *passes]) - np.eye(7)
    assert np.abs(correlations).max() < 0.15


def test_a_batch_costs_nothing_for_the_size_of_the_corpus(tmp_path):
    tokens = np.memmap(tmp_path / "sparse", np.uint16, "w+", shape=2**32)
    assert inputs_of(tokens, 0, 10**9, 4, 8).shape == (4, 8)


def test_targets_past_the_end_do_not_count():
    inputs, targets = eval_windows(np.arange(5, dtype=np.uint16), 3, [0, 3, 6])
    assert inputs.tolist() == [[0, 1, 2], [3, 4, 0], [0, 0, 0]]
    assert targets.tolist() == [[1, 2, 3], [4, -1, -1], [-1, -1, -1]]
    assert eval_windows(np.arange(5), 3, [])[0].shape == (0, 3)


@pytest.mark.parametrize("context", [1, 7, 500])
def test_the_validation_rows_predict_each_token_but_the_first_once(tmp_path, context):
    corpus = load(write(tmp_path / "a.txt", prose(200)))
    _, targets = corpus.val_batch(context, range(corpus.val_rows(context) + 1))
    assert targets[targets >= 0].tolist() == corpus.val[1:].tolist()
    assert targets[-2, 0] >= 0 and (targets[-1] == -1).all()
