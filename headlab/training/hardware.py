"""Which devices a job runs on, at what precision, and how much of a batch each takes at once."""

import os
from dataclasses import dataclass

import torch

from headlab import devices as cards
from headlab.errors import UserError
from headlab.model import ModelConfig, count_parameters

from .settings import Settings, one_of

PRECISIONS = {
    **dict.fromkeys(["32-true", "32", "fp32"], "32-true"),
    **dict.fromkeys(["bf16-mixed", "bf16"], "bf16-mixed"),
    **dict.fromkeys(["16-mixed", "16", "fp16"], "16-mixed"),
}
BUSY_TOKENS = 8192  # per GPU and step; with fewer, sharing the gradients outweighs the work
CPU_TOKENS = 4096  # in a micro-batch of `auto` off CUDA, where more is no faster


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int  # on each node
    nodes: int
    precision: str
    accumulation: int  # micro-batches per step, on each device
    idle: int = 0  # GPUs that trainer.devices=auto left alone

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass(frozen=True)
class Cluster:
    """The processes that torchrun, SLURM or `ranks.spawn` has started."""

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
    if in_step and int(env.get("SLURM_NTASKS", 1)) > 1:
        if "SLURM_NTASKS_PER_NODE" not in env:
            raise UserError("give srun --nodes and --ntasks-per-node, in place of --ntasks")
        nodes = int(env.get("SLURM_NNODES", 1))
        return Cluster("SLURM", int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"]) // nodes, nodes)
    return None


def is_first_rank() -> bool:
    cluster = find_cluster()
    return cluster is None or cluster.rank == 0


def find_hardware(settings: Settings, config: ModelConfig, in_process: bool = False) -> Hardware:
    asked = settings.trainer
    mac_gpu = asked.accelerator == "gpu" and torch.backends.mps.is_available()
    name = "mps" if mac_gpu else {"gpu": "cuda"}.get(asked.accelerator, asked.accelerator)
    device = cards.choose_device(name, config, setting="trainer.accelerator=")
    devices, nodes, idle = count_devices(settings, device, in_process)
    ranks = devices * nodes

    one_of("trainer.precision", asked.precision, ["auto", *PRECISIONS])
    precision = PRECISIONS.get(asked.precision, "32-true")
    shards = ranks if asked.strategy == "fsdp" else 1
    if asked.precision == "auto" and device.type == "cuda":
        older = "32-true" if shards > 1 else "16-mixed"
        precision = "bf16-mixed" if cards.has_bf16(device) else older
    if precision == "16-mixed" and (device.type == "cpu" or shards > 1):
        raise UserError(
            "16-mixed needs a GPU and no FSDP. Use trainer.precision=bf16-mixed or 32-true"
        )

    params = count_parameters(config)
    # fp32 weights, gradients, and one or two moments
    held = params * (12 if settings.optimizer.kind == "muon" else 16) // shards
    what, cure = f"training {params:,} parameters", "Choose a smaller model"
    cards.require_memory(4 * params * devices, torch.device("cpu"), what, cure)
    if device.type == "cuda":
        cards.require_memory(held, device, what, f"{cure}, or trainer.strategy=fsdp on more GPUs")
    else:
        cards.require_memory(held * devices, device, what, cure)
    rows = settings.train.micro_batch_size
    if isinstance(rows, str):
        rows = rows_that_fit(settings, config, device, held, precision)
    count = accumulation(settings.train.batch_size, rows, ranks)
    return Hardware(device.type, devices, nodes, precision, count, idle)


def count_devices(
    settings: Settings, device: torch.device, in_process: bool
) -> tuple[int, int, int]:
    """(devices on each node, nodes, GPUs left idle)"""
    asked, cluster = settings.trainer, find_cluster()
    present = cards.cuda_cards() if device.type == "cuda" else 1
    devices, nodes = (cluster.devices, cluster.nodes) if cluster else (1, 1)
    if cluster and not (
        asked.devices in ("auto", str(devices)) and asked.num_nodes in ("auto", str(nodes))
    ):
        raise UserError(
            f"{cluster.launcher} started {devices} process(es) on each of {nodes} node(s). "
            f"Use trainer.devices={devices} trainer.num_nodes={nodes}, or auto for both"
        )
    if not cluster and asked.num_nodes not in ("auto", "1"):
        raise UserError(f"trainer.num_nodes={asked.num_nodes} needs torchrun or srun on each node")
    if not cluster and in_process and asked.devices not in ("auto", "1"):
        raise UserError("several devices need a process each: start your program with torchrun")
    if not (cluster or in_process) and asked.devices == "auto":
        devices = busy_devices(settings, present)
        return devices, 1, present - devices
    devices = devices if asked.devices == "auto" else int(asked.devices)
    if device.type != "cpu" and devices > present:
        if cluster:
            raise UserError(
                f"{cluster.launcher} started {devices} processes per node, and this one sees "
                f"{present} device(s). Each must see all of its node's: start one "
                "process per GPU, and give srun --gpus-per-node in place of --gpus-per-task"
            )
        raise UserError(
            f"trainer.devices={devices}, but this machine has {present} {device.type} "
            f"device(s). Use trainer.devices={present} or fewer"
        )
    return devices, nodes, 0


def busy_devices(settings: Settings, present: int) -> int:
    """The fewest GPUs that are as quick as all that the batch can keep busy."""
    batch_size = settings.train.batch_size
    most = min(present, batch_size)
    if settings.trainer.strategy == "fsdp":  # it was asked for to save memory
        return most
    most = max(1, min(most, batch_size * settings.model.context // BUSY_TOKENS))
    return -(-batch_size // -(-batch_size // most))


def rows_that_fit(
    settings: Settings, config: ModelConfig, device: torch.device, held: int, precision: str
) -> int:
    """For train.micro_batch_size=auto: a power of two."""
    context = settings.model.context
    if device.type != "cuda":
        return max(1, CPU_TOKENS // context)
    free = 0.8 * (cards.memory_bytes(device) or 0) - 1.5 * held
    per_row = activation_bytes(settings, config, precision) * context
    return 1 << (max(1, int(free / per_row)).bit_length() - 1)


def activation_bytes(settings: Settings, config: ModelConfig, precision: str) -> int:
    """A generous count, per token."""
    block = 14 * config.width + 4 * config.mlp_width  # elements that a token leaves in a layer
    layers = config.layers * block
    if settings.train.activation_checkpointing:
        layers = block + 2 * config.layers * config.width
    return (layers + 3 * config.vocab_size) * (4 if precision == "32-true" else 2)


def accumulation(batch_size: int, rows: int | None, ranks: int) -> int:
    count = -(-batch_size // (ranks * (rows or batch_size)))
    if count * ranks > batch_size:
        raise UserError(
            f"train.batch_size={batch_size} leaves one of {ranks} devices an empty micro-batch. "
            f"Use a multiple of {ranks}, such as train.batch_size={count * ranks}"
        )
    return count
