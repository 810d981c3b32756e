"""Each answer is worked out again here, from the example's text."""

import re
from itertools import combinations

import numpy as np
import pytest

from headlab.data import DataConfig, DataError
from headlab.data.tasks import SyntheticTask

CONTEXT, STEPS, SIZE = 64, 40, 4


def make(name, context=CONTEXT, **options):
    return SyntheticTask(DataConfig(name=name, task=name, **options), context, STEPS, SIZE)


def examples(task, batch):
    """Each row's text without its padding, and the text of its targets by position."""
    for inputs, targets in zip(*batch, strict=True):
        places = np.flatnonzero(targets >= 0).tolist()
        text = task.tokenizer.decode(inputs[: places[-1] + 1])
        yield text, {place: task.tokenizer.decode([targets[place]]) for place in places}


def held_out(task):
    return list(examples(task, task.val_batch(CONTEXT, range(task.val_rows(CONTEXT)))))


def trained_on(task, seed=0):
    batches = (task.train_batch(seed, step, SIZE, CONTEXT) for step in range(STEPS))
    return [example for batch in batches for example in examples(task, batch)]


def looked_up(text, key_tokens):
    pairs = re.findall("([^0-9A-Z]+)([0-9A-Z])", text)
    values, start = dict(pairs), len(pairs) * (key_tokens + 1)
    asked = {end - 1: text[end - key_tokens : end] for end in range(len(text), start, -key_tokens)}
    assert sorted(asked.values()) == sorted(values) and len(values) == len(pairs)
    return {place: values[key] for place, key in asked.items()}


@pytest.mark.parametrize(("key_tokens", "sizes"), [(1, [4, 6, 8, 12, 16]), (3, [4, 6, 8])])
def test_recall_asks_for_each_value_once(key_tokens, sizes):
    task = make("recall", key_tokens=key_tokens)
    tests = held_out(task)
    assert [len(answers) for _, answers in tests] == np.repeat(sizes, 128).tolist()
    assert task.difficulties == sizes
    assert all(targets == looked_up(text, key_tokens) for text, targets in tests)
    hinted = []
    for text, targets in trained_on(task):
        answers = looked_up(text, key_tokens)
        hints = dict(targets.items() - answers.items())
        assert answers.items() <= targets.items()
        assert all(target == text[place - 1] for place, target in hints.items())
        hinted.append(bool(hints))
    assert 0.4 < np.mean(hinted) < 0.6


def test_no_one_token_tells_a_longer_key():
    keys = re.findall("([^0-9A-Z]+)[0-9A-Z]", held_out(make("recall", key_tokens=2))[-1][0])
    assert all(len({key[place] for key in keys}) < len(keys) for place in range(2))


@pytest.mark.parametrize("items", [3, 5])
def test_swaps_follow_an_item(items):
    def places(text):
        row, found = [place == int(text[0]) for place in range(items)], {}
        for position, letter in enumerate(text[1:], 1):
            a, b = list(combinations(range(items), 2))[ord(letter) - ord("a")]
            row[a], row[b] = row[b], row[a]
            found[position] = str(row.index(True))
        return found

    task = make("swaps", items=items)
    assert all(targets == places(text) for text, targets in trained_on(task))
    tests = held_out(task)
    assert all(list(targets.items()) == [places(text).popitem()] for text, targets in tests)
    assert [len(text) - 1 for text, _ in tests[::128]] == task.difficulties


@pytest.mark.parametrize("name", ["recall", "swaps"])
def test_no_training_example_begins_as_a_test_does(name):
    task = make(name, items=3) if name == "swaps" else make(name)  # few enough to collide by chance
    trained = {text[:5] for seed in range(3) for text, _ in trained_on(task, seed)}
    assert not trained & {text[:5] for text, _ in held_out(task)}


def test_rows_grow_and_a_batch_depends_on_the_seed_and_step_alone():
    task = make("recall")
    batches = [task.train_batch(0, step, SIZE, CONTEXT)[0] for step in range(STEPS)]
    shapes = [batch.shape for batch in batches]
    assert list(dict.fromkeys(shapes)) == [(32, 8), (16, 16), (8, 32), (4, 64)]
    assert shapes == sorted(shapes, reverse=True)
    assert np.array_equal(make("recall").train_batch(0, 38, SIZE, CONTEXT)[0], batches[38])
    assert not np.array_equal(task.train_batch(1, 38, SIZE, CONTEXT)[0], batches[38])
    assert not np.array_equal(batches[38], batches[39])


@pytest.mark.parametrize("context", [13, 17, 100, 257])
def test_any_context_that_holds_four_pairs_trains(context):
    task = make("recall", context)
    for step in range(0, STEPS, 4):
        inputs, targets = task.train_batch(0, step, SIZE, context)
        assert inputs.shape == targets.shape and inputs.size <= SIZE * context
        assert inputs.max() < task.tokenizer.eot_id


def test_a_shorter_context_is_refused():
    with pytest.raises(DataError, match="4 pairs do not fit"):
        make("recall", 12)
