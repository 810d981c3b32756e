"""A sliding window against full attention, on one CPU thread: `python -m benchmarks.layouts`."""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import median

import torch

from headlab import native
from headlab.model import GPT, KVCache, ModelConfig, keep_freed_memory, with_attention

CONTEXT, LONG_CONTEXT, WINDOW = 4096, 40_960, 256
FULL = ModelConfig(vocab_size=256, context=CONTEXT, layers=4, width=256, heads=8, kv_heads=2)
WINDOWED = with_attention(FULL, "grouped", window=WINDOW)
PASSES, STEPS = 5, 200
LEAST_SPEEDUP, MOST_GROWTH = 1.5, 1.15  # the second leaves room for noise

Work = Callable[[], object]


def take_turns(sides: Mapping[str, Work], turns: int) -> dict[str, float]:
    """Each side's median CPU seconds, after a turn that warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(turns + 1):
        for name, work in sides.items():
            began = time.process_time()
            work()
            seconds[name].append(time.process_time() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}


def training_pass(config: ModelConfig) -> Work:
    model, ids = GPT(config).train(), torch.randint(config.vocab_size, (1, CONTEXT))
    return lambda: model(ids, targets=ids)[0].backward()


def prefilled(model: GPT, tokens: int) -> KVCache:
    cache = model.new_cache(1, tokens + 2 * (STEPS + 1))
    for chunk in torch.randint(FULL.vocab_size, (1, tokens)).split(CONTEXT, 1):
        model(chunk, cache, last_only=True)
    return cache


def train() -> bool:
    seconds = take_turns({"full": training_pass(FULL), "window": training_pass(WINDOWED)}, PASSES)
    speedup = seconds["full"] / seconds["window"]
    print(
        f"Forward and backward, {CONTEXT:,} tokens: full {seconds['full']:.2f} s, "
        f"window of {WINDOW} {seconds['window']:.2f} s, {speedup:.2f}× as fast"
    )
    return speedup >= LEAST_SPEEDUP


@torch.inference_mode()
def decode() -> bool:
    model, token = GPT(replace(WINDOWED, context=2 * LONG_CONTEXT)).eval(), torch.tensor([[1]])
    short, long = prefilled(model, CONTEXT), prefilled(model, LONG_CONTEXT)
    lengths = f"after {CONTEXT:,} and {LONG_CONTEXT:,} tokens"
    print(f"Cache {lengths}: {short.nbytes:,} and {long.nbytes:,} bytes")
    steps = {"PyTorch": {"short": lambda: model(token, short), "long": lambda: model(token, long)}}
    if (early := native.make_step(model, short)) and (late := native.make_step(model, long)):
        steps["C"] = {"short": lambda: early(token), "long": lambda: late(token)}
    else:
        print(f"No C step: {native.why_not(model, 1)}")
    flat = short.nbytes == long.nbytes
    for name, sides in steps.items():
        before, after = take_turns(sides, STEPS).values()
        print(f"{name} step {lengths}: {1e3 * before:.3f} and {1e3 * after:.3f} ms")
        flat &= after <= MOST_GROWTH * before
    return flat


def main() -> None:
    torch.set_num_threads(1)  # so that CPU time is the time taken, however busy the machine
    torch.manual_seed(0)
    keep_freed_memory()
    fast, flat = train(), decode()
    if not fast:
        sys.exit(f"The window should train at least {LEAST_SPEEDUP}× as fast")
    if not flat:
        sys.exit("The window's decoding time and cache should not grow with the context")


if __name__ == "__main__":
    main()
