"""What a run on several devices adds: DDP or FSDP, and Muon's work shared out."""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from headlab.model import GPT

from .hardware import find_cluster
from .job import Job


def strategy_options(job: Job, unused: dict[str, int]) -> dict[str, Any]:
    """For the Trainer."""
    strategy: Any
    cluster = find_cluster()
    on_slurm = cluster and cluster.launcher == "SLURM"
    environment = SLURMEnvironment(auto_requeue=False) if on_slurm else TorchElasticEnvironment()
    if job.settings.trainer.strategy == "fsdp":
        strategy = ModelParallelStrategy(job.hardware.ranks, tensor_parallel_size=1)
    else:
        idle = bool(unused or job.config.groups)  # pruning may leave a layer without heads
        strategy = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=idle)
    return {"strategy": strategy, "plugins": [environment]}


def shard(model: GPT, mesh: Any, precision: str) -> None:
    """FSDP: each rank keeps a part of every weight, and a block is gathered while it runs."""
    gathered = torch.bfloat16 if precision == "bf16-mixed" else None
    policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def shared_out(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Every rank holds all of x (N, rows, columns). Each does its share of N, and gets the rest."""
    ranks = torch.distributed.get_world_size()
    share = ceil(len(x) / ranks)
    mine = x[torch.distributed.get_rank() * share :][:share]
    mine = function(torch.cat([mine, x.new_zeros(share - len(mine), *x.shape[1:])]))
    results = mine.new_empty(ranks, *mine.shape)
    torch.distributed.all_gather(list(results), mine.contiguous())
    return results.flatten(0, 1)[: len(x)]
