"""The speed of several models, in turns: decoding against the context, and training."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

import torch

from headlab.devices import choose_device, memory_bytes
from headlab.inference import to_device
from headlab.model import GPT
from headlab.native.training import training_kernels
from headlab.tools import speed

from .comparison import Comparison
from .groups import Group

CONTEXTS = (128, 512, 2048, 8192)
TABLE_CONTEXT = 2048  # the table shows decoding at this context, the chart at all of them
BATCH = 8  # on a CPU, and the least on a card
CARD_BATCH = 512  # at most. With few rows, a small model's step is all launches and no cache
MOST_STEPS = 32  # always on a card, where fewer would get no CUDA graph
CACHE_READS = 16384  # tokens per row in one timing on a CPU, so long contexts take fewer steps
ROUNDS = 5
LARGEST_CACHE = 2**30  # bytes, on a CPU; longer contexts are left out
CARD_SHARE = 1 / 8  # of its memory, for the same purpose
PASS_TOKENS = 2048  # in a timed forward and backward pass, or one row if that is longer
HEADROOM = 128  # positions past the longest context: the steps, and a card's aligned cache
Models = dict[Group, GPT]
Tick = Callable[[], object]  # moves the progress bar


def measure_speeds(result: Comparison, models: Models, tick: Tick) -> None:
    time_decoding(result, models, choose_device(), tick)
    if not all(group.train_speed for group in result.groups):
        with training_kernels():
            rates = in_turns(models, train_rate, tick)
        for group in result.groups:
            group.train_speed = rates.get(group)
        result.notes.append("Training: fp32 passes, timed now, since runs trained side by side.")


def in_turns(models: Models, rate: Callable[[GPT], float], tick: Tick) -> dict[Group, float]:
    """The median of several rounds. A busy moment on the machine slows all the models alike."""
    rates: dict[Group, list[float]] = {group: [] for group in models}
    for group in ROUNDS * list(models):
        rates[group].append(rate(models[group]))
        tick()
    return {group: median(found) for group, found in rates.items()}


def time_decoding(result: Comparison, trained: Models, device: torch.device, tick: Tick) -> None:
    models = {
        group: to_device(with_context(model, CONTEXTS[-1] + HEADROOM), str(device))
        for group, model in trained.items()
    }
    batch, contexts = sizes(list(models.values()), device)
    decoders = set()
    for group in trained:
        try:
            decoders.add(time_steps(models[group], contexts[-1], batch, eager=False).decoder)
        except Exception as error:  # a user's kind may not take a context that is stretched
            result.warnings.append(f"Decoding speed is missing for {group.name}: {error!r}")
            del models[group]
    # All are timed on one decoder, or their speeds would not compare.
    decoder = decoders.pop() if len(decoders) == 1 else speed.EAGER
    eager = decoder == speed.EAGER
    for n in contexts:
        rates = in_turns(models, lambda m: time_steps(m, n, batch, eager).decode_rate, tick)  # noqa: B023
        for group, rate in rates.items():
            group.decode_by_context[n] = rate
            if n <= TABLE_CONTEXT:
                group.decode_speed, result.decode_context = rate, n
    if models:
        result.notes.append(
            f"Decoding: {batch} rows at a context of {result.decode_context:,}, "
            f"timed now on {device} by {decoder}."
        )


def train_rate(model: GPT) -> float:
    """Tokens per second through the forward and backward passes."""
    context, device = model.config.context, model.head_weight.device
    shape = max(1, PASS_TOKENS // context), context
    ids = torch.randint(model.config.vocab_size, shape, device=device)
    began = time.perf_counter()
    model.train()(ids, targets=ids)[0].backward()
    ids.cpu()  # waits for a card
    seconds = time.perf_counter() - began
    model.zero_grad()
    return ids.numel() / seconds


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
