"""The sections that say whether things work."""

import json
import os
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from xml.etree import ElementTree

import torch

from headlab.devices import DTYPES, has_bf16, memory_bytes, peak_flops
from headlab.model import GPT, Generation, ModelConfig, Sampling
from headlab.tools import speed

from .support import ROOT, TINY_RUN, Figure, Figures, Setup, missing, run_script

KINDS = {"mha": 12, "gqa": 3, "mqa": 1, "mla": None}  # KV heads, of 12
UNFUSED = "attention_math"  # the kernel that holds all T × T weights


def machine(setup: Setup) -> Figures:
    card = "none" if setup.tiny else torch.cuda.get_device_name()
    yield Figure("GPU", card)
    yield Figure("Memory", (memory_bytes(torch.device(setup.device)) or 0) / 2**30, "GiB")
    yield Figure("CPU cores", os.cpu_count())
    yield Figure("Python", platform.python_version())
    yield Figure("CUDA", torch.version.cuda or "none")
    for package in ("torch", "lightning", "transformers"):
        yield from missing(package) or [Figure(package, version(package))]
    limits = speed.machine_limits(torch.zeros((), device=setup.device, dtype=setup.dtype))
    yield Figure("Precision of the timings", str(setup.dtype).removeprefix("torch."))
    yield Figure("A large matrix product", limits["matmul_flops_per_second"] / 1e12, "TFLOP/s")
    yield Figure("Reading memory", limits["read_bytes_per_second"] / 1e9, "GB/s")
    if peak := peak_flops(card):
        yield Figure("Peak in 16 bits", peak / 1e12, "TFLOP/s", "published by NVIDIA")


def tests(setup: Setup) -> Figures:
    if absent := missing("pytest", "hypothesis"):
        yield from absent
        return
    # Only these files, since others import packages that a training machine may lack.
    files = [path for path in (ROOT / "tests").rglob("*.py") if b"mark.gpu" in path.read_bytes()]
    workers = [] if setup.tiny or missing("xdist") else ["-n", "4"]
    xml = setup.folder / "tests.xml"
    options = ["-v", "--tb=short", "-m", "gpu", "-p", "no:cacheprovider", f"--junitxml={xml}"]
    env = os.environ | {"HEADLAB_TEST_DEVICE": setup.device}
    ended = subprocess.run([sys.executable, "-m", "pytest", *options, *workers, *files], env=env)
    outcomes: Counter[str] = Counter()
    for case in ElementTree.parse(xml).iter("testcase"):
        failed = any(child.tag in ("failure", "error") for child in case)
        outcomes[
            "Failed" if failed else "Passed" if case.find("skipped") is None else "Skipped"
        ] += 1
        if failed:
            yield Figure(case.attrib["name"], "failed")
    yield from (Figure(name, outcomes[name], "tests") for name in ("Passed", "Failed", "Skipped"))
    if ended.returncode or not outcomes["Passed"]:
        sys.exit("the tests did not pass")


def kinds(setup: Setup) -> Figures:
    """train.py's default model. GQA is paused halfway, resumed and sampled."""
    steps = 8 if setup.tiny else 200
    size = TINY_RUN if setup.tiny else []
    for kind in KINDS:
        overrides = [f"attn={kind}", "heads=8", f"train.steps={steps}", *size]
        if kind == "gqa":
            paused = setup.train(kind, *overrides, f"train.stop_after={steps // 2}")
            yield Figure(f"{kind}: {paused['status']} at", paused["steps"], "steps")
            overrides = []
        summary = setup.train(kind, *overrides)
        first, last = setup.column(kind, "train/loss")[0], summary["val_loss"]
        yield Figure(f"{kind}: first training loss", first, "nats per token")
        yield Figure(f"{kind}: validation loss after {steps} steps", last, "nats per token")
        if summary["status"] != "finished" or not last < first:
            sys.exit(f"{kind} did not learn: {summary}")
    flags = ["--device", setup.device, "--prompt", "def ", "--max-new-tokens=64", "--ignore-eot"]
    printed = run_script("sample.py", "--json", "--ckpt", str(setup.folder / "gqa"), *flags)
    (sample,) = json.loads(printed)["samples"]
    yield Figure("gqa: sampled", len(sample["token_ids"]), "tokens")
    if len(sample["token_ids"]) != 64:
        sys.exit(f"sample.py stopped early: {sample}")


def kernels(setup: Setup) -> Figures:
    """With GPT-2's heads. In 16 bits, training is under autocast and generation is not."""
    half = "bf16" if setup.tiny or has_bf16(setup.device) else "fp16"
    unfused = []
    for dtype in (half, "fp32"):
        for kind, kv_heads in KINDS.items():
            attention = "grouped" if kv_heads else "latent"
            length, head_dim = (16, 8) if setup.tiny else (1024, 64)
            config = ModelConfig(
                256, length, 1, 12 * head_dim, heads=12, kv_heads=kv_heads, attention=attention
            )
            for phase, found in kernels_by_phase(setup.random_model(config), DTYPES[dtype]).items():
                name = f"{kind}, {dtype}, {phase}"
                yield Figure(name, ", ".join(sorted(found)) or "two matrix products, no SDPA")
                unfused += [name] * (UNFUSED in found)
    if unfused:
        sys.exit(f"these fell to the T × T kernel: {'; '.join(unfused)}")


def kernels_by_phase(model: GPT, dtype: torch.dtype) -> dict[str, set[str]]:
    """It leaves the model in that precision."""
    device, length = model.head_weight.device, model.config.context
    ids = torch.randint(model.config.vocab_size, (2, length), device=device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        found = {"training": sdpa_kernels(lambda: model.train()(ids, targets=ids))}
    prompts = ids[:, : length // 2].tolist()
    generation = Generation(model.eval().to(dtype), prompts, 2, Sampling(temperature=0))
    steps, first = iter(generation), torch.zeros_like(ids[:, :1])
    found |= {phase: sdpa_kernels(lambda: next(steps)) for phase in ("prefill", "eager step")}
    with torch.inference_mode():  # what a CUDA graph records
        return found | {"static step": sdpa_kernels(lambda: generation.static_step(first, first))}


def sdpa_kernels(work: Callable[[], object]) -> set[str]:
    """The operators that scaled_dot_product_attention chose, as the profiler saw them."""
    prefix = "aten::_scaled_dot_product_"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = {event.key for event in profile.key_averages()}
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
