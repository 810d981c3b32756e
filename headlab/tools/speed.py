"""How fast a model runs, and how fast the machine could."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from headlab import native
from headlab.devices import require_memory
from headlab.model import GPT, Generation, KVCache, Sampling, forward_flops
from headlab.model.fast.kernels import no_cudnn_attention
from headlab.model.generate import Step

LIMIT_SECONDS = 1.5
EAGER, C_STEP, CUDA_GRAPH = "PyTorch", "the C step", "a CUDA graph"


@dataclass(frozen=True)
class Timing:
    prefill_rate: float  # tokens per second, over all rows
    decode_rate: float
    cache_bytes: int
    decoder: str
    saved_bytes: int = 0  # of weights in each step, where the decoder reads narrower copies


def time_generation(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    steps: int,
    *,
    prefill: bool = True,
    compiled: bool = False,
    eager: bool = False,
) -> Timing:
    """Greedy decoding by the step that `sample` would take, or with `eager` by the plain model.

    Without `prefill` the steps alone are timed, on a cache that is declared full.
    """
    make_step = eager_step if eager else native.make_step
    greedy = Sampling(temperature=0)
    made = Generation(model, prompts, steps + 1, greedy, compiled=compiled, make_step=make_step)
    assert made.cache
    if prefill:
        list(made)
        rates = made.prefill_tokens / made.prefill_seconds, made.decode_tokens / made.decode_seconds
    else:  # a step costs the same whatever the cache holds
        made.cache.lengths = [len(prompt) - 1 for prompt in prompts]
        step = made.step or eager_step(model, made.cache)
        rates = 0.0, step_rate(step, made.upload([[0]] * len(prompts)), steps)
    tuned = CUDA_GRAPH if model.head_weight.is_cuda else EAGER if compiled else C_STEP
    decoder = tuned if made.step and not eager else EAGER
    return Timing(*rates, made.cache.nbytes, decoder, getattr(made.step, "saved_bytes", 0))


@torch.inference_mode()
def step_rate(step: Step, ids: Tensor, steps: int) -> float:
    """Tokens per second after a warm-up. Generation's work for each row would hide a card's."""
    clock = []
    with no_cudnn_attention():
        for _ in range(steps + 1):
            ids = step(ids).argmax(-1, keepdim=True)
            ids.cpu()  # the one wait for the device
            clock.append(time.perf_counter())
    return steps * len(ids) / (clock[-1] - clock[0])


def eager_step(model: GPT, cache: KVCache) -> Step:
    return lambda ids: model(ids, cache)[:, 0]


def measure(
    model: GPT, context: int, batch: int, steps: int, repeats: int, compiled: bool = False
) -> tuple[dict[str, float], str]:
    """Medians over `repeats` generations, after one that warms up; and the decoder."""
    config, weight = model.config, model.head_weight
    # A lower bound: the cache, the stream and the MLP's hidden layer, and the last logits.
    work = context * (2 * config.width + 2 * config.mlp_width) * weight.element_size()
    needed = batch * (cache_bytes(model, context + steps) + work + 4 * config.vocab_size)
    what = f"{batch:,} rows of {context + steps:,} tokens"
    require_memory(needed, weight.device, what, "Lower --batch or --context")
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(config.vocab_size, (batch, context), generator=generator).tolist()
    _, *timings = (
        time_generation(model, prompts, steps, compiled=compiled) for _ in range(repeats + 1)
    )
    prefill_rate = median(timing.prefill_rate for timing in timings)
    decode_rate = median(timing.decode_rate for timing in timings)
    # Prefill takes the logits of the last position only.
    flops = forward_flops(config, context) - 2 * (context - 1) * weight.numel()
    read = step_bytes(model, context + steps // 2, batch) - timings[0].saved_bytes
    return {
        "prefill_tokens_per_second": prefill_rate,
        "decode_tokens_per_second": decode_rate,
        "kv_cache_bytes": timings[0].cache_bytes,
        "prefill_flops_per_second": flops / context * prefill_rate,
        "decode_bytes_per_second": read * decode_rate / batch,
    }, timings[0].decoder


def cache_bytes(model: GPT, context: int) -> int:
    """What one row holds after `context` tokens, in the model's precision."""
    itemsize = model.head_weight.element_size()
    return sum(attention.cost().nbytes(context, itemsize) for attention in model.attentions)


def step_bytes(model: GPT, context: int, batch: int) -> int:
    """What one decoding step must read: the blocks, the output head and the cache."""
    weights = sum(p.nbytes for p in model.blocks.parameters()) + model.head_weight.nbytes
    weights += sum(b.nbytes for b in model.blocks.buffers())
    itemsize = model.head_weight.element_size()
    return weights + batch * sum(a.cost().bytes_read(context, itemsize) for a in model.attentions)


def machine_limits(like: Tensor) -> dict[str, float]:
    """The best rates of a large matrix product and a plain sum, on this device and dtype."""
    # Larger than any cache, and on a GPU long beside the wait for the result.
    side, length = (8192, 1 << 29) if like.is_cuda else (1536 if like.is_cpu else 4096, 1 << 27)
    matrix, memory = like.new_ones(side, side), like.new_ones(length)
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
