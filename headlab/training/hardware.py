"""Which devices a job runs on, at what precision, and how much of a batch each takes at once."""

import os
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch

from headlab import devices as cards
from headlab.errors import UserError
from headlab.model import ModelConfig, count_parameters

from .settings import PRECISIONS, Settings

BUSY_TOKENS = 8192  # per GPU and step; with fewer, sharing the gradients outweighs the work
CPU_TOKENS = 4096  # in a micro-batch of `auto` off CUDA, where more is no faster


@dataclass(frozen=True)
class Hardware:
    accelerator: str = "cpu"
    devices: int = 1  # on each node
    nodes: int = 1
    precision: str = "32-true"
    accumulation: int = 1  # micro-batches per step, on each device

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


class Cluster(NamedTuple):
    """The processes that a launcher has started, one for each device."""

    launcher: str
    rank: int
    devices: int
    nodes: int


def find_cluster() -> Cluster | None:
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "RANK" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return Cluster("torchrun", int(env["RANK"]), devices, int(env["WORLD_SIZE"]) // devices)
    # A batch script has these variables too, and is one process: only srun starts a step.
    in_step = "SLURM_STEP_ID" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    if in_step and (tasks := int(env.get("SLURM_NTASKS", 1))) > 1:
        if "SLURM_NTASKS_PER_NODE" not in env:
            raise UserError("give srun --nodes and --ntasks-per-node, in place of --ntasks")
        nodes = int(env.get("SLURM_NNODES", 1))
        return Cluster("SLURM", int(env["SLURM_PROCID"]), tasks // nodes, nodes)
    return None


def is_first_rank() -> bool:
    cluster = find_cluster()
    return cluster is None or cluster.rank == 0


def find_hardware(settings: Settings, config: ModelConfig, in_process: bool = False) -> Hardware:
    """With `in_process`, no further process may be started for another device."""
    name = settings.trainer.accelerator
    if name == "gpu":
        name = "mps" if torch.backends.mps.is_available() else "cuda"
    device = cards.choose_device(name, config, setting="trainer.accelerator=")
    devices, nodes = count_devices(settings, device, in_process)
    ranks = devices * nodes
    shards = ranks if settings.trainer.strategy == "fsdp" else 1
    precision = choose_precision(settings.trainer.precision, device, shards)

    params = count_parameters(config)
    # fp32 weights, gradients, and one or two moments
    held = params * (12 if settings.optimizer.kind == "muon" else 16) // shards
    what, cure = f"training {params:,} parameters", "Choose a smaller model"
    cards.require_memory(4 * params * devices, torch.device("cpu"), what, cure)
    if device.type == "cuda":
        cards.require_memory(held, device, what, f"{cure}, or trainer.strategy=fsdp on more GPUs")
    else:
        cards.require_memory(held * devices, device, what, cure)

    batch_size, rows = settings.train.batch_size, settings.train.micro_batch_size
    if rows == "auto" and device.type == "cuda":  # the largest power of two that fits
        free = 0.8 * (cards.memory_bytes(device) or 0) - 1.5 * held
        rows = int(free / activation_bytes(settings, config, precision))
        rows = 2 ** (max(1, rows).bit_length() - 1)
    elif rows == "auto":
        rows = max(1, CPU_TOKENS // settings.model.context)
    accumulation = ceil(batch_size / (ranks * int(rows or batch_size)))
    if accumulation * ranks > batch_size:
        raise UserError(
            f"train.batch_size={batch_size} leaves one of {ranks} devices an empty micro-batch. "
            f"Use a multiple of {ranks}, such as train.batch_size={accumulation * ranks}"
        )
    return Hardware(device.type, devices, nodes, precision, accumulation)


def choose_precision(asked: str, device: torch.device, shards: int) -> str:
    if asked == "auto" and device.type == "cuda":
        return "bf16-mixed" if cards.has_bf16(device) else "32-true" if shards > 1 else "16-mixed"
    named = (name for name, short in PRECISIONS.items() if asked in (name, *short.split()))
    precision = next(named, "32-true")
    if precision == "16-mixed" and (device.type == "cpu" or shards > 1):
        raise UserError(
            "16-mixed needs a GPU and no FSDP. Use trainer.precision=bf16-mixed or 32-true"
        )
    cards.require_causal(device, precision != "32-true", "use trainer.precision=32-true")
    return precision


def count_devices(settings: Settings, device: torch.device, in_process: bool) -> tuple[int, int]:
    """(devices on each node, nodes)"""
    asked, nodes = settings.trainer, 1
    present = cards.cuda_cards() if device.type == "cuda" else 1
    cure = f"Use trainer.devices={present} or fewer"
    if cluster := find_cluster():
        launcher, _, devices, nodes = cluster
        if asked.devices not in ("auto", str(devices)) or asked.num_nodes not in (
            "auto",
            str(nodes),
        ):
            raise UserError(
                f"{launcher} started {devices} process(es) on each of {nodes} node(s). "
                "Leave out trainer.devices and trainer.num_nodes"
            )
        cure = "Start one process per GPU, and give srun --gpus-per-node, not --gpus-per-task"
    elif asked.num_nodes not in ("auto", "1"):
        raise UserError(f"trainer.num_nodes={asked.num_nodes} needs torchrun or srun on each node")
    elif asked.devices == "auto":
        devices = 1 if in_process else busy_devices(settings, present)
    elif (devices := int(asked.devices)) > 1 and in_process:
        raise UserError("several devices need a process each: start your program with torchrun")
    if device.type != "cpu" and devices > present:
        raise UserError(f"{devices} devices are needed, and this process sees {present}. {cure}")
    return devices, nodes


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
