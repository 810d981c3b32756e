"""One side of one comparison, in a process of its own. It prints its figures as JSON.

`benchmarks.speed` runs these. Peers get their own defaults, and none of headlab's tuning.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from headlab import checkpoint, native
from headlab.model import GPT, ModelConfig, forward_flops, keep_freed_memory
from headlab.native.training import training_kernels
from headlab.tools import speed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
DECODE_CASES = ["16x1", "896x1", "896x8"]  # prompt tokens x batch
DECODE_STEPS = 32
Figures = dict[str, float]


def seconds(work: Callable[[], object], repeats: int, warm_ups: int = 2) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times[warm_ups:])


def limits() -> Figures:
    return speed.machine_limits(torch.zeros(()))


def transformers_model(config: ModelConfig) -> Any:
    """The same shape in transformers, with random weights."""
    import transformers

    shape = {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "tie_word_embeddings": config.tie_embeddings,
    }
    if config.block == "gpt2":  # no dropout, as in headlab's preset
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **rates))
    shape |= {"intermediate_size": config.mlp_width, "num_key_value_heads": config.kv_heads or 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))


def training_pass(side: str, config: ModelConfig, batch: int) -> Callable[[], None]:
    ids = torch.randint(config.vocab_size, (batch, config.context))
    model: Any
    if side == "headlab":
        keep_freed_memory()
        model = GPT(config)
    else:
        model = transformers_model(config)
        model.config.use_cache = False

    def run() -> None:
        model.zero_grad()
        loss = model(ids, targets=ids)[0] if side == "headlab" else model(ids, labels=ids).loss
        loss.backward()

    return run


def step(side: str) -> Figures:
    """After a warm-up, one timed pass for each line of input, so that two sides can take turns."""
    config = ModelConfig(1024, 256, 4, 256, 704, heads=8, kv_heads=2, head_dim=32)
    work = training_pass(side, config, batch=8)
    with training_kernels():  # as in train.py. They act on headlab's model alone
        seconds(work, repeats=2)
        for _ in sys.stdin:
            took = seconds(work, repeats=1, warm_ups=0)
            figures = {"ms": 1000 * took, "flops": 3 * 8 * forward_flops(config, 256) / took}
            print(json.dumps(figures), flush=True)
    return limits() if side == "headlab" else {}


def prompts(batch: int, length: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(0))


def sizes(case: str) -> tuple[int, int, int]:
    """Prompt tokens, batch, and the repeats that a median is taken over."""
    length, batch = map(int, case.split("x"))
    return length, batch, 3 if length * batch < 100 else 1


def decode(side: str, *cases: str) -> Figures:
    """`side` is transformers, or the bits of headlab's weights."""
    model: Any
    if ours := side != "transformers":
        keep_freed_memory()
        os.environ["HEADLAB_WEIGHT_BITS"] = side
        model, time_case = checkpoint.load(SMOLLM)[0], time_headlab
    else:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        time_case = time_transformers
    time_case(model, prompts(1, 16))  # a warm-up
    figures: Figures = {}
    for case in cases:
        length, batch, repeats = sizes(case)
        rates = [time_case(model, prompts(batch, length)) for _ in range(repeats)]
        prefill, decoding = map(median, zip(*rates, strict=True))
        figures |= {f"prefill {case}": prefill, f"decode {case}": decoding}
        if ours:
            step = native.make_step(model, model.new_cache(1, 1))
            read = speed.step_bytes(model, length + DECODE_STEPS // 2, batch)
            figures[f"read {case}"] = (read - getattr(step, "saved_bytes", 0)) * decoding / batch
    return figures | limits() | {"in C": not native.why_not(model, 8)} if ours else figures


def time_headlab(model: GPT, ids: torch.Tensor) -> tuple[float, float]:
    """Tokens per second of the prefill, and of decoding."""
    timing = speed.time_generation(model, ids.tolist(), DECODE_STEPS)
    return timing.prefill_rate, timing.decode_rate


@torch.inference_mode()
def time_transformers(
    model: Any, ids: torch.Tensor, steps: int = DECODE_STEPS
) -> tuple[float, float]:
    """The same two rates, in a bare loop, which spares transformers the overhead of `generate`."""
    cache, clock, prompt_tokens = None, [time.perf_counter()], ids.numel()
    for _ in range(steps + 1):
        out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache, ids = out.past_key_values, out.logits.argmax(-1)
        ids.tolist()  # waits for the device, as any loop does that looks for an end token
        clock.append(time.perf_counter())
    return prompt_tokens / (clock[1] - clock[0]), steps * len(ids) / (clock[-1] - clock[1])


def long_cache(kv_heads: str, bits: str = "16") -> Figures:
    config = ModelConfig(1024, 4200, 4, 1024, 2752, 16, int(kv_heads), 64, cache_bits=(int(bits),))
    model = GPT(config, seed=None).eval()  # seeded, some matrices are zeros, which fit in 16 bits
    rate = speed.time_generation(model, [[1] * 4096] * 8, 20, prefill=False).decode_rate
    read = speed.step_bytes(model, 4096, 8)
    return {"tokens/s": rate, "bytes": read, "read": read * rate / 8} | limits()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
