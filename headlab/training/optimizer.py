"""Muon and AdamW as one optimizer.

Lightning would count two optimizers' steps twice, and switch off clipping and accumulation.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim.adamw import adamw

from headlab.devices import has_bf16
from headlab.model import GPT

from . import settings

STACK_ELEMENTS = 1 << 24  # matrices of one shape are orthogonalised together: this much per rank


def orthogonalise(x: Tensor) -> Tensor:
    """Bring the singular values of each matrix in x (N, rows, columns) near 1, by Newton-Schulz."""
    if x.size(1) < x.size(2):  # a tall matrix has the smaller Gram matrix, and the faster products
        return orthogonalise(x.mT.contiguous()).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if has_bf16(x.device):
        x = x.bfloat16()  # precise enough for this
    for _ in range(5):
        gram = torch.bmm(x.mT, x)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, x, polynomial, beta=3.4445)
    return x


class MuonAdamW(torch.optim.Optimizer):
    def __init__(self, model: GPT, config: settings.Optimizer, ranks: int = 1) -> None:
        self.config = config
        self.orthogonalise: Callable[[Tensor], Tensor] = orthogonalise
        if ranks > 1:
            from .distributed import shared_out

            self.orthogonalise = partial(shared_out, orthogonalise)
        self.named = {k: p for k, p in model.named_parameters() if p.numel() and p.requires_grad}
        stacks = defaultdict(list)  # (rows of each logical matrix, columns) -> weights
        for weight, parts in model.matrices if config.kind == "muon" else ():
            if weight.numel() and weight.requires_grad:
                stacks[parts, weight.size(1)].append(weight)
        groups: list[dict[str, Any]] = []
        for (parts, _), weights in stacks.items():
            count = max(1, STACK_ELEMENTS // weights[0].numel()) * min(ranks, 8)
            for first in range(0, len(weights), count):
                groups.append({"params": weights[first : first + count], "parts": list(parts)})
        taken = {id(weight) for group in groups for weight in group["params"]}
        rest = [p for p in self.named.values() if id(p) not in taken]
        groups.append({"params": [p for p in rest if p.ndim > 1]})
        groups.append({"params": [p for p in rest if p.ndim == 1], "weight_decay": 0.0})
        super().__init__(groups, {"lr": 0.0, "weight_decay": config.weight_decay, "parts": None})
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["mean"] = torch.zeros_like(p)  # of the gradients: the momentum
                if not group["parts"]:
                    self.state[p]["square"] = torch.zeros_like(p)
                    self.state[p]["step"] = torch.zeros((), device=p.device)

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def named_state(self) -> dict[str, Tensor]:
        """Keyed by name, so that it fits any number of devices and either strategy."""
        return {
            f"{name}/{key}": tensor
            for name, p in self.named.items()
            for key, tensor in self.state[p].items()
        }

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                params = [p for p in group["params"] if p.grad is not None]
                if params:
                    (self.muon if group["parts"] else self.adamw)(params, group)
        return loss

    def muon(self, params: list[Any], group: dict[str, Any]) -> None:
        momentum, nesterov = self.config.momentum, []
        for p in params:
            mean = self.state[p]["mean"].lerp_(p.grad, 1 - momentum)
            nesterov.append(full_tensor(p.grad.lerp(mean, momentum)))
        updates = torch.stack(nesterov)
        # Q, K and V are separate matrices. Neighbours with equal rows go through in one call.
        first, columns = 0, updates.size(2)
        for rows, run in groupby(group["parts"]):
            count = len(list(run))
            part = updates.narrow(1, first, count * rows)
            first += count * rows
            matrices = self.orthogonalise(part.reshape(len(params) * count, rows, columns))
            # Scaled to the size of an AdamW update, so that one learning rate serves both.
            part.copy_(matrices.reshape_as(part)).mul_(0.2 * max(rows, columns) ** 0.5)
        for p, update in zip(params, updates, strict=True):
            p.mul_(1 - group["lr"] * group["weight_decay"])
            p.add_(shard_like(p, update), alpha=-group["lr"])

    def adamw(self, params: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (
            [local_tensor(self.state[p][key]) for p in params] for key in ("mean", "square", "step")
        )
        adamw(
            [local_tensor(p) for p in params],
            [local_tensor(p.grad) for p in params],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            eps=self.config.eps,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
        )


# Under FSDP a tensor is split over the ranks. These three leave any other tensor as it is.


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Every rank must call this at the same time."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(like: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds in full."""
    if not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
