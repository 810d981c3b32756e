import math
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headlab.model import attention_class
from headlab.model.generate import GRAPH_TOKENS
from headlab.tools import speed
from headlab.tools.studies import throughput
from headlab.tools.studies.copying import copying, distances
from tests.helpers import KINDS, fake_cards, needs_gcc, random_ids, random_model
from tests.studies.folders import timed

VOCABULARY = 100_000
CPU = torch.device("cpu")


class Copier:
    """Gives half its probability to what followed the current token, if that was within reach."""

    head_weight = torch.zeros(1)

    def __init__(self, reach):
        self.reach = reach

    def __call__(self, ids, targets):
        total = 0.0
        for row, wanted in zip(ids.tolist(), targets.tolist(), strict=True):
            for at, target in enumerate(wanted):
                earlier = range(max(0, at - self.reach), at)
                if target != -1:
                    copied = any(row[i : i + 2] == [row[at], target] for i in earlier)
                    total -= math.log(0.5 if copied else 1 / VOCABULARY)
        return None, torch.tensor(total, dtype=torch.float64)


def test_a_model_that_copies_scores_up_to_its_reach_and_no_further():
    tokens = np.random.default_rng(0).permutation(VOCABULARY)
    saved = math.log(0.5 * VOCABULARY)
    assert copying(Copier(64), tokens, 128) == pytest.approx(
        {24: saved, 40: saved, 64: saved, 112: 0}
    )
    assert copying(Copier(63), tokens, 128)[64] == pytest.approx(0)


def test_a_model_that_sees_only_the_last_token_scores_nothing():
    model = random_model()
    for attention in model.attentions:
        attention.out.weight.data.zero_()
    scores = copying(model, random_ids(500).numpy().astype(np.uint16), 32)
    assert list(scores.values()) == pytest.approx([0] * len(scores), abs=1e-5)


@torch.no_grad()
def test_copying_equals_the_same_figure_from_plain_logits():
    model, seen = random_model(), []
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(torch.cat([args[0], kwargs["targets"][:, -1:]], 1)),
        with_kwargs=True,
    )
    score = copying(model, random_ids(500).numpy(), 32)[12]
    hook.remove()
    control, repeated = seen[:2]
    assert torch.equal(repeated[:, :8], repeated[:, 12:])
    assert torch.equal(control[:, 8:], repeated[:, 8:])
    a, b = (F.cross_entropy(model(w)[:, 12:-1].mT, w[:, 13:]).item() for w in (control, repeated))
    assert score == pytest.approx(a - b, abs=1e-4)


@pytest.mark.parametrize("context", [8, 9, 17, 32, 100, 128, 1024, 8192])
def test_every_distance_fits_the_context(context):
    found = distances(context)
    assert len(found) >= 2 and max(found) + min(16, context // 4) <= context


@pytest.mark.parametrize(("kind", "block"), [*((kind, "llama") for kind in KINDS), ("mha", "gpt2")])
def test_timed_steps_decode_one_token_a_row_against_a_full_cache(kind, block, monkeypatch):
    model, calls = throughput.with_context(random_model(kind, block=block), 200), []
    model.register_forward_pre_hook(lambda _, args: calls.append((args[0].shape, args[1].lengths)))
    monkeypatch.setattr("time.perf_counter", count().__next__)  # a second for each step
    assert throughput.time_steps(model, 128, 8, eager=True).decode_rate == 8
    assert calls == [((8, 1), [length] * 8) for length in range(127, 160)]


def decode_speeds(*kinds):
    return timed([random_model(kind) for kind in kinds], CPU)


@needs_gcc
def test_all_models_are_timed_on_one_decoder(monkeypatch):
    monkeypatch.setattr(throughput, "CONTEXTS", (16,))
    monkeypatch.setattr(throughput, "ROUNDS", 1)
    ran, eager_step = set(), speed.eager_step

    def noting(model, cache):
        ran.add(model.config.layout.kind)
        return eager_step(model, cache)

    monkeypatch.setattr(speed, "eager_step", noting)
    assert decode_speeds("mha", "mla").notes[0].endswith("by the C step.")
    assert ran == set()
    assert decode_speeds("mha", "recurrent", "alternate").notes[0].endswith("by PyTorch.")
    assert ran == {"mha", "recurrent", "alternate"}


def test_models_take_turns_and_one_slow_round_is_ignored(monkeypatch):
    order = []

    def time_steps(model, context, batch, eager):
        order.append(model.config.layout.kind)
        return speed.Timing(0, 1.0 if len(order) == 3 else 1e6 / context, 0, "PyTorch")

    monkeypatch.setattr(throughput, "time_steps", time_steps)
    mha, mqa = decode_speeds("mha", "mqa").groups
    assert order == ["mha", "mqa"] * (len(order) // 2)
    assert (
        mha.decode_by_context == mqa.decode_by_context == {n: 1e6 / n for n in throughput.CONTEXTS}
    )


@pytest.mark.parametrize("reach", [0, 60])
def test_a_kind_of_the_users_that_fails_is_a_warning(monkeypatch, reach):
    monkeypatch.setattr(throughput, "CONTEXTS", (16, 64))
    monkeypatch.setattr(throughput, "ROUNDS", 1)
    mix = attention_class("recurrent").mix

    def limited(self, x, span, state):
        if span.visible > reach:
            raise IndexError("past my table")
        return mix(self, x, span, state)

    monkeypatch.setattr(attention_class("recurrent"), "mix", limited)
    result = decode_speeds("recurrent", "mqa")
    assert [list(group.decode_by_context) for group in result.groups] == [[], [16, 64]]
    (warning,), (note,) = result.warnings, result.notes
    assert "layers=1" in warning and "IndexError('past my table')" in warning
    assert "8 rows at a context of 64, timed now on cpu" in note


@pytest.mark.parametrize(
    ("kind", "mib", "batch", "longest"),
    [
        ("mha", 80 * 1024, 512, 8192),
        ("mha", 4096, 64, 8192),  # a row takes 8 MiB at 8,192
        ("mha", 128, 8, 2048),
        ("recurrent", 128, 512, 8192),
    ],
)
def test_a_card_gets_as_many_rows_as_it_has_room_for(monkeypatch, kind, mib, batch, longest):
    fake_cards(monkeypatch, 1, memory=mib * 2**20)
    found, contexts = throughput.sizes([random_model(kind)], torch.device("cuda"))
    assert (found, contexts[-1]) == (batch, longest)
    assert throughput.MOST_STEPS >= GRAPH_TOKENS
