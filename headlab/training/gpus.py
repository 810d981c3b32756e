"""CUDA cards: how many a batch keeps busy, how much of it fits one, and how hard they work."""

from contextlib import suppress
from math import ceil

import torch

from headlab import devices
from headlab.model import ModelConfig

from .settings import Settings

BUSY_TOKENS = 8192  # per GPU and step; with fewer, sharing the gradients outweighs the work
# NVIDIA's dense 16-bit TFLOP/s with fp32 sums, by words of the card's name. The first fit counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989,
    "B200": 2250, "A100": 312, "L40S": 362, "L4": 121, "A10": 125, "V100 SXM2": 125, "T4": 65,
    "GeForce 4090": 165,
}  # fmt: skip


def busy_devices(settings: Settings, present: int) -> int:
    """The fewest GPUs that are as quick as all that the batch can keep busy."""
    batch_size = settings.train.batch_size
    most = min(present, batch_size)
    if settings.trainer.strategy == "fsdp":  # it was asked for to save memory
        return most
    most = max(1, min(most, batch_size * settings.model.context // BUSY_TOKENS))
    rows_each = ceil(batch_size / most)
    return ceil(batch_size / rows_each)


def activation_bytes(settings: Settings, config: ModelConfig, precision: str) -> int:
    """A generous count, for one row."""
    block = 14 * config.width + 4 * config.mlp_width  # elements that a token leaves in a layer
    layers = config.layers * block
    if settings.train.activation_checkpointing:
        layers = block + 2 * config.layers * config.width
    itemsize = 4 if precision == "32-true" else 2
    return (layers + 3 * config.vocab_size) * itemsize * settings.model.context


def rows_that_fit(settings: Settings, config: ModelConfig, precision: str, held: int) -> int:
    """A power of two, beside `held` bytes of weights, gradients and optimizer state."""
    free = 0.8 * (devices.memory_bytes(torch.device("cuda")) or 0) - 1.5 * held
    rows = max(1, int(free / activation_bytes(settings, config, precision)))
    return 1 << (rows.bit_length() - 1)


def card_metrics(metrics: dict[str, float], ranks: int, precision: str) -> dict[str, float]:
    found = {"gpu/peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30}
    peak = peak_flops(torch.cuda.get_device_name())  # in 16 bits
    if peak and precision != "32-true" and "train/tflops" in metrics:
        found["train/mfu"] = 1e12 * metrics["train/tflops"] / (peak * ranks)
    with suppress(Exception):  # NVIDIA's library may be missing, and has errors of its own
        found["gpu/utilisation"] = torch.cuda.utilization() / 100
    return found


def peak_flops(card: str) -> float | None:
    """In 16 bits, for the card of this name, if it is known. A part of a card has no figure."""
    words = set(card.replace("-", " ").split())
    for name, peak in PEAK_TFLOPS.items():
        if set(name.split()) <= words and not words & {"MIG", "Laptop", "D"}:
            return 1e12 * peak
    return None
