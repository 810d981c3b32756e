"""Which devices a job runs on, and at what precision."""

import os
from dataclasses import dataclass

import torch

from headlab.devices import has_bf16
from headlab.errors import UserError

from .settings import Settings, one_of

PRECISIONS = {
    **dict.fromkeys(["32-true", "32", "fp32"], "32-true"),
    **dict.fromkeys(["bf16-mixed", "bf16"], "bf16-mixed"),
    **dict.fromkeys(["16-mixed", "16", "fp16"], "16-mixed"),
}


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int  # on each node
    nodes: int
    precision: str
    accumulation: int  # micro-batches a step, on each device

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


def find_hardware(settings: Settings) -> Hardware:
    asked = settings.trainer
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    present = [*(name for name, count in counts.items() if count), "cpu"]
    accelerator = present[0] if asked.accelerator in ("auto", "gpu") else asked.accelerator
    if accelerator not in present or (asked.accelerator == "gpu" and accelerator == "cpu"):
        raise UserError(
            f"trainer.accelerator={asked.accelerator}, but PyTorch {torch.__version__} sees no "
            f"such device here. Use trainer.accelerator={' or '.join(present)}"
        )

    cluster = find_cluster()
    devices, nodes = (
        (cluster.devices, cluster.nodes) if cluster else (counts.get(accelerator, 1), 1)
    )
    if cluster and not (
        asked.devices in ("auto", str(devices)) and asked.num_nodes in ("auto", str(nodes))
    ):
        raise UserError(
            f"{cluster.launcher} started {devices} process(es) on each of {nodes} node(s). "
            f"Use trainer.devices={devices} trainer.num_nodes={nodes}, or auto for both"
        )
    if not cluster and asked.num_nodes not in ("auto", "1"):
        raise UserError(f"trainer.num_nodes={asked.num_nodes} needs torchrun or srun on each node")
    devices = devices if asked.devices == "auto" else int(asked.devices)
    if devices > counts.get(accelerator, devices):
        if cluster:
            raise UserError(
                f"{cluster.launcher} started {devices} processes a node, and this one sees "
                f"{counts[accelerator]} device(s). Each must see all of its node's: start one "
                "process a GPU, and give srun --gpus-per-node in place of --gpus-per-task"
            )
        raise UserError(
            f"trainer.devices={devices}, but this machine has {counts[accelerator]} {accelerator} "
            f"device(s). Use trainer.devices={counts[accelerator]} or fewer"
        )

    one_of("trainer.precision", asked.precision, ["auto", *PRECISIONS])
    precision = PRECISIONS.get(asked.precision, "32-true")
    sharded = asked.strategy == "fsdp" and devices * nodes > 1
    if asked.precision == "auto" and accelerator == "cuda":
        precision = "bf16-mixed" if has_bf16("cuda") else "32-true" if sharded else "16-mixed"
    if precision == "16-mixed" and (accelerator == "cpu" or sharded):
        raise UserError(
            "16-mixed needs a GPU and no FSDP. Use trainer.precision=bf16-mixed or 32-true"
        )
    return Hardware(accelerator, devices, nodes, precision, accumulation(settings, devices * nodes))


def accumulation(settings: Settings, ranks: int) -> int:
    batch_size = settings.train.batch_size
    count = -(-batch_size // (ranks * (settings.train.micro_batch_size or batch_size)))
    if count * ranks > batch_size:
        raise UserError(
            f"train.batch_size={batch_size} leaves one of {ranks} devices an empty micro-batch. "
            f"Use a multiple of {ranks}, such as train.batch_size={count * ranks}"
        )
    return count
