"""The sections that time things. Weights are random; what must be compiled comes last in each."""

import time
from statistics import median
from typing import Any

import torch

from benchmarks.workloads import time_transformers, transformers_model
from headlab import checkpoint
from headlab.data import Tokenizer
from headlab.model import GPT, ModelConfig, count_parameters
from headlab.tools import speed

from .support import TARGET, TINY_RUN, Figure, Figures, Setup, missing

GPT2 = ModelConfig(50257, 1024, 12, 768, heads=12, block="gpt2", tie_embeddings=True)
SMOLLM2 = ModelConfig(49152, 2048, 30, 576, 1536, heads=9, kv_heads=3, tie_embeddings=True)
BILLION = ModelConfig(128256, 2048, 16, 2048, 8192, heads=32, kv_heads=8, tie_embeddings=True)
TINY_GPT2 = ModelConfig(301, 32, 1, 48, heads=12, block="gpt2", tie_embeddings=True)
TINY = ModelConfig(301, 128, 1, 64, heads=16, kv_heads=1)
STEP_TOKENS = 524_288  # llm.c's
PEER_ROWS = 16  # in a micro-batch of transformers, which holds all of its logits in fp32
REPEATS = 3


def training(setup: Setup) -> Figures:
    """Through train.py, on the built-in corpus as bytes, with all 50,257 logits computed."""
    config, size = (TINY_GPT2, TINY_RUN) if setup.tiny else (GPT2, [])
    batch = 4 if setup.tiny else STEP_TOKENS // config.context
    start = setup.folder / "start.ckpt"
    checkpoint.save(start, GPT(config), Tokenizer.for_bytes())
    overrides = ["model=gpt2", "attn=mha", "heads=12", "compile=true", f"init={start}", *size]
    overrides += [f"train.batch_size={batch}", "train.micro_batch_size=auto", "train.log_every=1"]
    overrides += [f"train.steps={1 if setup.warm_up else 8}"]

    def through_train_py(optimizer: str) -> Figures:
        summary = setup.train(optimizer, *overrides, f"optimizer={optimizer}")
        name = f"headlab, compiled, {optimizer}"
        yield Figure(name, summary["tokens_per_second"], "tokens/s")
        if used := setup.column(optimizer, "train/mfu"):
            yield Figure(f"{name}: model FLOPs utilisation", 100 * median(used), "%")
        if peaks := setup.column(optimizer, "gpu/peak_memory_gib"):
            yield Figure(f"{name}: peak memory", max(peaks), "GiB")

    yield Figure("Parameters", count_parameters(config), source="counted")
    yield Figure("A step", batch * config.context, "tokens", "counted")
    yield Figure(
        "llm.c at full size, per H100", 468_000, "tokens/s", "published, not measured here"
    )
    yield Figure("headlab at full size", "400,000 to 500,000", "tokens/s", TARGET)
    yield from through_train_py("muon")
    if setup.warm_up:
        return
    yield from missing("transformers") or [
        Figure("transformers, eager, adamw", train_transformers(setup, config, batch), "tokens/s")
    ]
    yield from through_train_py("adamw")  # as llm.c


def train_transformers(setup: Setup, config: ModelConfig, batch: int) -> float:
    """Tokens per second of one step in a bare loop, after a short one that warms up."""
    with torch.device(setup.device):
        model = transformers_model(config).train()
        ids = torch.randint(config.vocab_size, (batch, config.context))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for rows in (ids[: 2 * PEER_ROWS], ids):
        began = time.perf_counter()
        for part in rows.split(PEER_ROWS):
            with torch.autocast(setup.device, setup.dtype, enabled=setup.dtype != torch.float32):
                loss = model(part, labels=part, use_cache=False).loss
            (loss * len(part) / len(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device
    return ids.numel() / (time.perf_counter() - began)


def decoding(setup: Setup) -> Figures:
    length, steps = (8, 32) if setup.tiny else (128, 128)
    shapes = {"SmolLM2-135M's shape": SMOLLM2, "Llama-3.2-1B's shape": BILLION}
    shapes = {"a tiny shape": TINY} if setup.tiny else shapes
    models = {name: setup.random_model(config).to(setup.dtype) for name, config in shapes.items()}
    first = next(iter(models))
    yield Figure("Prompt, and then steps", f"{length}, {steps}", "tokens", "counted")
    yield Figure("SmolLM2-135M's shape, over transformers", 4, "×", TARGET)
    yield Figure("Llama-3.2-1B's shape, of the memory bandwidth", 60, "%", TARGET)
    bandwidth, peer = 0.0, 0.0
    if not setup.warm_up:
        bandwidth = speed.machine_limits(models[first].head_weight)["read_bytes_per_second"]
        yield Figure("Reading memory", bandwidth / 1e9, "GB/s")
        yield from missing("transformers") or [
            Figure(
                f"{first}: transformers, eager",
                peer := decode_transformers(setup, shapes[first], 1, length, steps),
                "tokens/s",
            )
        ]
    for compiled in [True] if setup.warm_up else [False, True]:
        for name, model in models.items():
            rate, decoder = decode(model, 1, length, steps, compiled)
            label = f"{name}: {decoder}"
            yield Figure(label, rate, "tokens/s")
            if peer and name == first:
                yield Figure(f"{label}, over transformers", rate / peer, "×")
            if bandwidth:
                share = rate * speed.step_bytes(model, length + steps // 2, 1) / bandwidth
                yield Figure(f"{label}, of the bandwidth read above", 100 * share, "%")


def kv_heads(setup: Setup) -> Figures:
    """Four layers with 16 heads, as in the CPU's benchmark."""
    context, batch, layers, width = (64, 2, 1, 64) if setup.tiny else (8192, 32, 4, 1024)
    steps = 32
    models = {
        kind: setup.random_model(
            ModelConfig(1024, context + 2 * steps, layers, width, heads=16, kv_heads=count)
        ).to(setup.dtype)
        for kind, count in (("MHA", 16), ("MQA", 1))
    }
    mha, mqa = (speed.step_bytes(model, context + steps // 2, batch) for model in models.values())
    yield Figure("Context, and rows", f"{context}, {batch}", source="counted")
    yield Figure("Bytes read per step, MHA over MQA", mha / mqa, "×", "counted")
    yield Figure("MQA over MHA", "half to all of that ratio", source=TARGET)

    def compared(label: str, rates: list[float]) -> Figures:
        for kind, rate in zip(models, rates, strict=True):
            yield Figure(f"{kind}: {label}", rate, "tokens/s")
        yield Figure(f"MQA over MHA: {label}", rates[1] / rates[0], "×")

    def by_headlab(compiled: bool) -> Figures:
        timed = [decode(model, batch, context, steps, compiled) for model in models.values()]
        return compared(timed[0][1], [rate for rate, _ in timed])

    if not setup.warm_up:
        yield from by_headlab(compiled=False)
        yield from missing("transformers") or compared(
            "transformers, eager",
            [decode_transformers(setup, m.config, batch, context, steps) for m in models.values()],
        )
    if not setup.tiny:  # `decoding` has rehearsed it, and a CPU takes long to compile
        yield from by_headlab(compiled=True)


def decode(model: GPT, batch: int, context: int, steps: int, compiled: bool) -> tuple[float, str]:
    """Tokens per second, and by what. A compiled step is timed once, as each timing compiles it."""
    prompts = [[1] * context] * batch
    timings = [
        speed.time_generation(model, prompts, steps, compiled=compiled)
        for _ in range(1 if compiled else REPEATS)
    ]
    decoder = timings[0].decoder + ", compiled" * compiled
    return median(timing.decode_rate for timing in timings), f"headlab by {decoder}"


def decode_transformers(
    setup: Setup, config: ModelConfig, batch: int, context: int, steps: int
) -> float:
    """The second of two generations, when it has met every length before."""
    with torch.device(setup.device):
        model: Any = transformers_model(config).to(setup.dtype).eval()
        ids = torch.ones(batch, context, dtype=torch.long)
    time_transformers(model, ids, steps)
    return time_transformers(model, ids, steps)[1]
