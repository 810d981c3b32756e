"""Decoding speed against the length of the context, for several models side by side."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from headlab import native
from headlab.model import GPT, Generation, Sampling, cache_elements_per_token

CONTEXTS = (128, 512, 2048, 8192)
BATCH = 8
MOST_STEPS = 32
CACHE_READS = 16384  # tokens a row in one timing, so that long contexts take fewer steps
ROUNDS = 5
LARGEST_CACHE = 2**30  # bytes; longer contexts are left out


def decode_speeds(models: Sequence[GPT]) -> list[dict[int, float]]:
    """For each model, tokens a second over all rows, by context."""
    elements = max(cache_elements_per_token(model.config) for model in models)
    contexts = [n for n in CONTEXTS if 4 * elements * BATCH * n <= LARGEST_CACHE] or [CONTEXTS[0]]
    models = [with_context(model, contexts[-1] + MOST_STEPS + 1) for model in models]
    speeds: list[dict[int, float]] = [{} for _ in models]
    in_c = all_in_c(models)
    for context in contexts:
        # The models take turns, so that a busy moment on the machine slows them all.
        rounds = [[decode_speed(model, context, in_c) for model in models] for _ in range(ROUNDS)]
        for found, timings in zip(speeds, zip(*rounds, strict=True), strict=True):
            found[context] = median(timings)
    return speeds


def all_in_c(models: Sequence[GPT]) -> bool:
    """All are timed on one decoder, or their speeds would not compare."""
    return not any(native.why_not(model, BATCH) for model in models)


def with_context(model: GPT, context: int) -> GPT:
    """The same layers with room for more positions: right for timing, and for nothing else."""
    weights = model.state_dict()
    if model.embed_positions is not None:
        weights["embed_positions.weight"] = model.embed_positions.weight[:1].expand(context, -1)
    return GPT.from_weights(replace(model.config, context=context), weights)


def decode_speed(model: GPT, context: int, in_c: bool = False) -> float:
    steps = min(MOST_STEPS, CACHE_READS // context)
    prompts, make_step = [[0] * context] * BATCH, native.make_step if in_c else None
    generation = Generation(model, prompts, steps + 1, Sampling(temperature=0), make_step=make_step)
    assert generation.cache
    # A step costs the same whatever the cache holds, so it is declared full and not prefilled.
    # The first step, which Generation counts as the prefill, is then a warm-up.
    generation.cache.lengths = [context - 1] * BATCH
    for _ in generation:
        pass
    return generation.decode_tokens / generation.decode_seconds
