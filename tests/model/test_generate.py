import math
import time

import pytest
import torch

from headlab.model import Generation, ModelError, Sampling
from tests.helpers import ALL_KINDS, random_ids, random_model

GREEDY = Sampling(temperature=0)


def generate(model, prompts, count, sampling=GREEDY, **options):
    steps = list(Generation(model, prompts, count, sampling, **options))
    return [[step[row] for step in steps] for row in range(len(prompts))]


def prompts_of(*lengths):
    return [random_ids(length, seed=length).tolist() for length in lengths]


@pytest.mark.parametrize("block", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_full_context_keeps_its_last_half(kind, block):
    model, prompts = random_model(kind, context=16, block=block), prompts_of(15, 16, 17, 40)
    expected = []
    for prompt in prompts:
        window, tokens = prompt[-16:], []
        for _ in range(50):
            tokens.append(model(torch.tensor([window]))[0, -1].argmax().item())
            window = (window[-8:] if len(window) == 16 else window) + tokens[-1:]
        expected.append(tokens)
    assert generate(model, prompts, 50) == expected
    assert generate(model, prompts, 50, use_cache=False) == expected


@pytest.mark.parametrize("context", [1, 2, 3])
def test_the_smallest_contexts(context):
    model, prompts = random_model(context=context), prompts_of(1, 2, 5)
    assert generate(model, prompts, 9) == generate(model, prompts, 9, use_cache=False)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_each_row_of_a_batch_equals_its_solo_run(kind):
    model, prompts, sampling = random_model(kind), prompts_of(1, 5, 11), Sampling(0.9, 50, 0.9, 3)
    solo = [generate(model, [prompt], 40, sampling)[0] for prompt in prompts]
    assert generate(model, prompts, 40, sampling) == solo
    assert generate(model, prompts, 40, Sampling(0.9, 50, 0.9, 4)) != solo


def test_temperature_and_top_k_at_their_limits():
    model, prompts = random_model(), prompts_of(4)
    greedy, free = generate(model, prompts, 20), generate(model, prompts, 20, Sampling(top_k=0))
    assert generate(model, prompts, 20, Sampling(temperature=1e-8)) == greedy != free
    assert generate(model, prompts, 20, Sampling(top_k=1)) == greedy
    assert generate(model, prompts, 20, Sampling(top_k=10**6)) == free


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": math.nan}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.1}],
)
def test_bad_sampling_settings_are_refused(bad):
    with pytest.raises(ModelError, match=next(iter(bad)).replace("_", "-")):
        Sampling(**bad)


@pytest.mark.parametrize(
    ("top_p", "expected"), [(0.6, [0.375, 0, 0.625]), (1e-9, [0, 0, 1]), (1, [0.3, 0.2, 0.5])]
)
def test_top_p_keeps_the_smallest_set_that_reaches_it(top_p, expected):
    logits, sampling = torch.tensor([[0.3, 0.2, 0.5]]).log(), Sampling(top_p=top_p)
    assert sampling.probabilities(logits)[0].tolist() == pytest.approx(expected)
    drawn = sampling.choose(logits.expand(4000, 3), [torch.Generator().manual_seed(0)] * 4000)
    assert (drawn.bincount(minlength=3) / 4000).tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling()])
def test_a_padding_id_is_never_drawn(sampling):
    model = random_model(vocab_size=320)
    model.head.weight.data[300:] *= 100
    assert min(generate(model, prompts_of(3), 30, sampling)[0]) >= 300
    assert max(generate(model, prompts_of(3), 30, sampling, vocab_size=257)[0]) < 257


def test_speed_counts_the_tokens_really_made_and_not_the_readers_time():
    generation = Generation(random_model(), prompts_of(3, 6), 5, GREEDY)
    began = time.perf_counter()
    for step, _ in enumerate(generation):
        time.sleep(0.02)
        if step == 1:
            generation.stop(0)
    assert (generation.prefill_tokens, generation.decode_tokens) == (9, 2 + 3)
    busy = time.perf_counter() - began - 0.1
    assert 0 < generation.prefill_seconds < generation.prefill_seconds + generation.decode_seconds
    assert generation.prefill_seconds + generation.decode_seconds <= busy


@pytest.mark.parametrize("sampling", [GREEDY, Sampling()])
def test_an_overflow_at_a_later_token_is_named(sampling):
    model = random_model().half()
    made = iter(Generation(model, [[1, 2]], 9, sampling))
    next(made)
    model.blocks[0].mlp.down.weight.data *= 60_000
    with pytest.raises(ModelError, match=r"overflows in fp16\. Use --dtype bf16"):
        next(made)
