"""Which devices a job runs on, at what precision, and how much of a batch each takes at once."""

import os
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import torch

from headlab import devices as cards
from headlab.errors import UserError
from headlab.model import ModelConfig, count_parameters

from .settings import Settings

CPU_TOKENS = 4096  # in a micro-batch of `auto` off CUDA, where more is no faster
PRECISIONS = {"auto": "32-true", "32": "32-true", "fp32": "32-true", "bf16": "bf16-mixed"}
PRECISIONS |= {"16": "16-mixed", "fp16": "16-mixed"}  # Lightning's name for each short one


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

    @property
    def pieces(self) -> int:
        """The micro-batches of a step, over all devices."""
        return self.ranks * self.accumulation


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
    on_host = 4 * params if device.type == "cuda" else held  # each rank first builds it there
    cards.require_memory(on_host * devices, torch.device("cpu"), what, cure)
    cards.require_memory(held, device, what, f"{cure}, or trainer.strategy=fsdp on more GPUs")

    batch_size, rows = settings.train.batch_size, settings.train.micro_batch_size
    if rows == "auto" and device.type == "cuda":
        from .gpus import rows_that_fit

        rows = rows_that_fit(settings, config, precision, held)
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
    precision = PRECISIONS.get(asked, asked)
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
    elif asked.devices == "auto" and (in_process or present == 1):
        devices = 1
    elif asked.devices == "auto":
        from .gpus import busy_devices

        devices = busy_devices(settings, present)
    elif (devices := int(asked.devices)) > 1 and in_process:
        raise UserError("several devices need a process each: start your program with torchrun")
    if device.type != "cpu" and devices > present:
        raise UserError(f"{devices} devices are needed, and this process sees {present}. {cure}")
    return devices, nodes
