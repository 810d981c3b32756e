"""The speed of several models, in turns: decoding against the context, and training."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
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
    speeds: dict[str, dict[int, float]]  # tokens per second, by the model's name and the context
    failures: dict[str, str]
    batch: int
    decoder: str


def decode_speeds(originals: Mapping[str, GPT], device: torch.device) -> Throughput:
    models = {
        name: to_device(with_context(model, CONTEXTS[-1] + HEADROOM), str(device))
        for name, model in originals.items()
    }
    batch, contexts = sizes(list(models.values()), device)
    failures = {}

    def time_each(context: int, eager: bool) -> dict[str, speed.Timing]:
        """In turns, so that a busy moment on the machine slows them all."""
        timings = {}
        for name, model in list(models.items()):
            try:
                timings[name] = time_steps(model, context, batch, eager)
            except Exception as error:  # a user's kind may not take a context that is stretched
                failures[name] = repr(error)
                del models[name]
        return timings

    # All are timed on one decoder, or their speeds would not compare.
    decoders = {timing.decoder for timing in time_each(contexts[0], eager=False).values()}
    decoder = decoders.pop() if len(decoders) == 1 else speed.EAGER
    rounds = {n: [time_each(n, decoder == speed.EAGER) for _ in range(ROUNDS)] for n in contexts}
    speeds = {
        name: {n: median(timings[name].decode_rate for timings in rounds[n]) for n in contexts}
        for name in models
    }
    return Throughput(speeds, failures, batch, decoder)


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
