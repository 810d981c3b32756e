import math
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from headlab.model import GPT
from headlab.model.gpt import ATTENTION
from headlab.studies import decoding
from headlab.studies.recall import distances, recall
from tests.helpers import KINDS, needs_gcc, random_ids, random_model

VOCABULARY = 100_000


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
    assert recall(Copier(64), tokens, 128) == pytest.approx(
        {24: saved, 40: saved, 64: saved, 112: 0}
    )
    assert recall(Copier(63), tokens, 128)[64] == pytest.approx(0)


def test_a_model_that_sees_only_the_last_token_scores_nothing():
    model = random_model()
    for attention in model.attentions:
        attention.out.weight.data.zero_()
    scores = recall(model, random_ids(500).numpy().astype(np.uint16), 32)
    assert list(scores.values()) == pytest.approx([0] * len(scores), abs=1e-5)


@torch.no_grad()
def test_recall_equals_the_same_figure_from_plain_logits():
    model, seen = random_model(), []
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(torch.cat([args[0], kwargs["targets"][:, -1:]], 1)),
        with_kwargs=True,
    )
    score = recall(model, random_ids(500).numpy(), 32)[12]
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
    model, calls = decoding.with_context(random_model(kind, block=block), 200), []
    model.register_forward_pre_hook(lambda _, args: calls.append((args[0].shape, args[1].lengths)))
    monkeypatch.setattr("time.perf_counter", count().__next__)  # a second for each step
    assert decoding.decode_speed(model, 128, in_c=False) == decoding.BATCH
    assert calls == [((8, 1), [length] * 8) for length in range(127, 160)]


@needs_gcc
def test_all_models_are_timed_on_one_decoder(monkeypatch):
    monkeypatch.setitem(ATTENTION, "mine", ATTENTION["grouped"])
    monkeypatch.setattr(decoding, "CONTEXTS", (128,))
    ran, forward = set(), GPT.forward

    def noting(model, ids, *arguments, **options):
        ran.update([model.config.kind] if len(ids) == decoding.BATCH else [])
        return forward(model, ids, *arguments, **options)

    monkeypatch.setattr(GPT, "forward", noting)
    decoding.decode_speeds([random_model("mha"), random_model("mla")])
    assert ran == set()
    decoding.decode_speeds([random_model("mha"), random_model(attention="mine")])
    assert ran == {"mha", "mine"}


def test_models_take_turns_and_one_slow_round_is_ignored(monkeypatch):
    order = []

    def timed(model, context, in_c):
        order.append(model.config.kind)
        return 1.0 if len(order) == 1 else 1e6 / context

    monkeypatch.setattr(decoding, "decode_speed", timed)
    speeds = decoding.decode_speeds([random_model("mha"), random_model("mqa")])
    assert order == ["mha", "mqa"] * (len(order) // 2)
    assert speeds == [{context: 1e6 / context for context in decoding.CONTEXTS}] * 2
