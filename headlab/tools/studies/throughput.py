"""The speed of several models, in turns: decoding against the context, and training."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import median

import torch

from headlab.devices import memory_bytes, to_device
from headlab.model import GPT
from headlab.tools import speed

CONTEXTS = (128, 512, 2048, 8192)
BATCH = 8  # on a CPU, and the least on a card
CARD_BATCH = 512  # at most. With few rows, a small model's step is all launches and no cache
MOST_STEPS = 32  # always on a card, where fewer would get no CUDA graph
CACHE_READS = 16384  # tokens per row in one timing on a CPU, so long contexts take fewer steps
ROUNDS = 5
LARGEST_CACHE = 2**30  # bytes, on a CPU; longer contexts are left out
CARD_SHARE = 1 / 8  # of its memory, for the same purpose
PASS_TOKENS = 2048  # in a timed forward and backward pass, or one row if that is longer
HEADROOM = 128  # positions past the longest context: the steps, and a card's aligned cache


@dataclass
class Throughput:
    """The models are known by their names."""

    speeds: dict[str, dict[int, float]] = field(default_factory=dict)  # tokens/s, by context
    failures: dict[str, str] = field(default_factory=dict)
    batch: int = BATCH
    decoder: str = speed.EAGER
    dtype: torch.dtype = torch.float32


def decode_speeds(originals: Mapping[str, GPT], device: torch.device) -> Throughput:
    found, decoders = Throughput(), set()
    models: dict[str, GPT] = {}

    @contextmanager
    def dropped_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a kind of the user's own can raise anything
            if originals[name].config.is_built_in and not isinstance(error, torch.OutOfMemoryError):
                raise
            found.failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            models.pop(name, None)

    for name, original in originals.items():
        with dropped_on_failure(name):
            models[name] = to_device(with_context(original, CONTEXTS[-1] + HEADROOM), str(device))
            decoders.add(time_steps(models[name], CONTEXTS[0], BATCH, eager=False).decoder)
            found.dtype = models[name].head_weight.dtype
    if not models:
        return found
    # All are timed on one decoder, or their speeds would not compare.
    eager = len(decoders) > 1
    found.decoder = speed.EAGER if eager else decoders.pop()
    found.batch, contexts = sizes(list(models.values()), device)
    rates: dict[tuple[str, int], list[float]] = {}
    for context in contexts:
        for _ in range(ROUNDS):  # in turns, so that a busy moment on the machine slows them all
            for name, model in list(models.items()):
                with dropped_on_failure(name):
                    timing = time_steps(model, context, found.batch, eager)
                    rates.setdefault((name, context), []).append(timing.decode_rate)
    found.speeds = {name: {n: median(rates[name, n]) for n in contexts} for name in models}
    return found


def train_speeds(models: list[GPT]) -> list[float]:
    """Tokens per second through the forward and backward passes."""

    def one_pass(model: GPT) -> float:
        context, device = model.config.context, model.head_weight.device
        ids = torch.randint(model.config.vocab_size, (max(1, PASS_TOKENS // context), context))
        ids, began = ids.to(device), time.perf_counter()
        model.train()(ids, targets=ids)[0].backward()
        next(model.parameters()).sum().item()  # waits for a card
        seconds = time.perf_counter() - began
        model.eval().zero_grad()
        return ids.numel() / seconds

    rounds = [[one_pass(model) for model in models] for _ in range(1 + ROUNDS)]
    return [median(rates) for rates in zip(*rounds[1:], strict=True)]


def sizes(models: list[GPT], device: torch.device) -> tuple[int, list[int]]:
    """The batch, and the contexts at which the largest of the caches has room."""
    on_card = device.type == "cuda"
    room = CARD_SHARE * (memory_bytes(device) or 0) if on_card else LARGEST_CACHE
    row_bytes = {n: max(speed.cache_bytes(model, n) for model in models) for n in CONTEXTS}
    batch = CARD_BATCH if on_card else BATCH
    while batch > BATCH and batch * row_bytes[CONTEXTS[-1]] > room:
        batch //= 2
    return batch, [n for n in CONTEXTS if batch * row_bytes[n] <= room] or [CONTEXTS[0]]


def with_context(model: GPT, context: int) -> GPT:
    """The same layers with room for more positions: right for timing, and for nothing else."""
    weights = model.state_dict()
    if model.embed_positions is not None:
        weights["embed_positions.weight"] = model.embed_positions.weight[:1].expand(context, -1)
    return GPT.from_weights(replace(model.config, context=context), weights)


def time_steps(model: GPT, context: int, batch: int, eager: bool) -> speed.Timing:
    steps = MOST_STEPS if model.head_weight.is_cuda else min(MOST_STEPS, CACHE_READS // context)
    return speed.time_generation(model, [[0] * context] * batch, steps, prefill=False, eager=eager)
