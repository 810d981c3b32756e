"""The sections that say whether things work."""

import json
import os
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from itertools import product
from xml.etree import ElementTree

import torch

from headlab.devices import DTYPES, has_bf16, memory_bytes
from headlab.model import GPT, Generation, Layout, ModelConfig, Sampling
from headlab.model.fast.step import static_logits
from headlab.tools import speed
from headlab.training.gpus import peak_flops

from .support import ROOT, TINY_RUN, Figure, Figures, Setup, missing, run_script

LAYOUTS = ["mha", "gqa", "mqa", "mla", "gqa-conv4", "gqa-sink", "gqa-nope", "mla-window8"]
LAYOUTS += ["3xdelta+mla"]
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
        if any(child.tag in ("failure", "error") for child in case):
            outcomes["Failed"] += 1
            yield Figure(case.attrib["name"], "failed")
        elif (skipped := case.find("skipped")) is not None:
            outcomes["Skipped"] += 1
            if not setup.tiny:
                yield Figure(case.attrib["name"], skipped.attrib["message"], source="not measured")
        else:
            outcomes["Passed"] += 1
    yield from (Figure(name, outcomes[name], "tests") for name in ("Passed", "Failed", "Skipped"))
    if ended.returncode or not outcomes["Passed"]:
        sys.exit("the tests did not pass")


def kinds(setup: Setup) -> Figures:
    """train.py's default model. Each run is paused halfway, resumed and sampled."""
    steps = 8 if setup.tiny else 100
    size = [*TINY_RUN, "model.layers=4", "train.batch_size=2"] if setup.tiny else []
    for name in LAYOUTS:
        length = f"train.steps={steps}", f"train.stop_after={steps // 2}"
        paused = setup.train(name, f"layout={name}", *length, *size)
        summary = setup.train(name)
        first, last = setup.column(name, "train/loss")[0], summary["val_loss"]
        yield Figure(f"{name}: first training loss", first, "nats per token")
        yield Figure(f"{name}: validation loss after {steps} steps", last, "nats per token")
        if (paused["status"], summary["status"]) != ("paused", "finished") or not last < first:
            sys.exit(f"{name} did not learn: {summary}")
        flags = "--device", setup.device, "--prompt", "def ", "--max-new-tokens=40", "--ignore-eot"
        printed = run_script("sample.py", "--json", "--ckpt", str(setup.folder / name), *flags)
        (sample,) = json.loads(printed)["samples"]
        if len(sample["token_ids"]) != 40:
            sys.exit(f"sample.py stopped early on {name}: {sample}")


def study(setup: Setup) -> Figures:
    """Runs that share the card must each end where they would alone."""
    workers, steps, size = (2, 4, TINY_RUN) if setup.tiny else (4, 100, [])
    shared = ["model=micro", "match=params", f"train.steps={steps}", *size]
    shared += [f"trainer.accelerator={setup.device}", "wandb.mode=disabled"]
    swept = "study=kv", "attn=mha,mla", "seed=0,1", f"workers={workers}"
    print(run_script("train.py", *swept, *shared, f"out={setup.folder / 'study'}"))
    runs = [json.loads(file.read_text()) for file in setup.folder.glob("study/*/summary.json")]
    if [(run["status"], run["workers"]) for run in runs] != [("finished", workers)] * 4:
        sys.exit(f"four runs should have finished, {workers} at a time: {runs}")
    yield Figure("Runs at a time", workers, source="counted")
    together = next(run for run in runs if (run["attn"], run["seed"]) == ("mla", 1))
    alone = setup.train("alone", "attn=mla", "seed=1", *shared)
    yield Figure("mla, seed 1, in the study", together["val_loss"], "nats per token")
    yield Figure("The same run alone", alone["val_loss"], "nats per token")
    if not abs(together["val_loss"] - alone["val_loss"]) < 0.05:  # a card's sums vary in order
        sys.exit("a run ended elsewhere in the study than alone")


def kernels(setup: Setup) -> Figures:
    """With GPT-2's heads. In 16 bits, training is under autocast and generation is not."""
    half = "bf16" if setup.tiny or has_bf16(setup.device) else "fp16"
    length, width = (16, 96) if setup.tiny else (1024, 768)
    unfused = []
    for dtype, name in product([half, "fp32"], LAYOUTS):
        layout = Layout.parse(name, width, heads=12)
        config = ModelConfig(256, length, len(layout.pattern), **vars(layout))
        for phase, found in kernels_by_phase(setup.random_model(config), DTYPES[dtype]).items():
            label = f"{name}, {dtype}, {phase}"
            yield Figure(label, ", ".join(sorted(found)) or "two matrix products, no SDPA")
            unfused += [label] * (UNFUSED in found)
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
        cache = model.new_cache(2, length)
        static = sdpa_kernels(lambda: static_logits(model, cache, first, first, length))
    return found | {"static step": static}


def sdpa_kernels(work: Callable[[], object]) -> set[str]:
    """The operators that scaled_dot_product_attention chose, as the profiler saw them."""
    prefix = "aten::_scaled_dot_product_"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    names = {event.key for event in profile.key_averages()}
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
