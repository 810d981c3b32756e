"""How fast a model runs, and how fast the machine could."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from headlab import native
from headlab.model import GPT, Generation, Sampling, cache_elements_per_token, forward_flops

LIMIT_SECONDS = 1.5


def measure(
    model: GPT, context: int, batch: int, steps: int, repeats: int, compiled: bool = False
) -> dict[str, float]:
    """Medians over `repeats` generations, after one that warms up."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    prompts = torch.randint(config.vocab_size, (batch, context), generator=generator).tolist()
    prefill, decode = [], []
    for _ in range(repeats + 1):
        if compiled:  # each cache needs a graph of its own, and torch allows only a few
            torch.compiler.reset()
        made = Generation(
            model,
            prompts,
            steps + 1,
            Sampling(temperature=0),
            compiled=compiled,
            make_step=native.make_step,
        )
        for _ in made:
            pass
        prefill.append(made.prefill_tokens / made.prefill_seconds)
        decode.append(made.decode_tokens / made.decode_seconds)
    assert made.cache
    prefill_rate, decode_rate = median(prefill[1:]), median(decode[1:])
    # Prefill takes the logits of the last position only.
    flops = forward_flops(config, context) - 2 * (context - 1) * model.head_weight.numel()
    return {
        "prefill_tokens_per_second": prefill_rate,
        "decode_tokens_per_second": decode_rate,
        "kv_cache_bytes": made.cache.nbytes,
        "prefill_flops_per_second": flops / context * prefill_rate,
        "decode_bytes_per_second": step_bytes(model, context + steps // 2, batch)
        * decode_rate
        / batch,
    }


def step_bytes(model: GPT, context: int, batch: int) -> int:
    """What one decoding step must read: the blocks, the output head and the cache."""
    weights = sum(p.numel() for p in model.blocks.parameters()) + model.head_weight.numel()
    cached = batch * context * cache_elements_per_token(model.config)
    return (weights + cached) * model.head_weight.element_size()


def machine_limits(like: Tensor) -> dict[str, float]:
    """The best rates of a large matrix product and a plain sum, on this device and dtype."""
    side = 1536 if like.is_cpu else 8192
    matrix, memory = like.new_ones(side, side), like.new_ones(1 << 27)  # larger than any cache
    return {
        "matmul_flops_per_second": 2 * side**3 / best_seconds(lambda: (matrix @ matrix)[0, 0]),
        "read_bytes_per_second": memory.nbytes / best_seconds(memory.sum),
    }


def best_seconds(work: Callable[[], Tensor]) -> float:
    # For a fixed time, because cores that were idle can take a second to reach their speed.
    seconds: list[float] = []
    while len(seconds) < 4 or sum(seconds) < LIMIT_SECONDS:
        began = time.perf_counter()
        work().item()  # waits for the device
        seconds.append(time.perf_counter() - began)
    return min(seconds)
