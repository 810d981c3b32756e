"""Merging KV heads in closed form: which heads share a group, and what the group keeps.

A head writes k = W x, and an error e in k costs e·M·e. With C the covariance of x, the best d
features for a group are the top right singular vectors of its matrices M^½ W C^½, stacked.
Each old head is then a linear map of the new one, which folds into the weights that read it.

RoPE commutes only with a complex factor for each frequency. So a head is held as F blocks of r
features: one real block of d, or d/2 complex blocks of 1. A group has n heads.
"""

from itertools import combinations

import numpy as np
import torch
from scipy.optimize import quadratic_assignment
from scipy.spatial.distance import squareform
from torch import Tensor

DAMPING = 0.01
RESTARTS = 16


def damped_root(moment: Tensor, damping: float = DAMPING) -> Tensor:
    """R with R Rᴴ = moment, after a little of the identity is added to make it invertible."""
    size = moment.diagonal(dim1=-2, dim2=-1).real.mean()
    floor = damping * size if size > 0 else 1.0
    eye = torch.eye(moment.size(-1), device=moment.device)
    root: Tensor = torch.linalg.cholesky(moment + floor * eye)
    return root


def to_blocks(heads: Tensor, rotary: bool) -> Tensor:
    """(G, d, D) to (G, F, r, D)."""
    return torch.complex(*heads.chunk(2, 1))[:, :, None] if rotary else heads[:, None]


def from_blocks(blocks: Tensor) -> Tensor:
    """(G, F, r, D) to (G·d, D)."""
    heads = blocks.flatten(1, 2)
    return (torch.cat([heads.real, heads.imag], 1) if heads.is_complex() else heads).flatten(0, 1)


class Side:
    """A layer's keys, or its values."""

    def __init__(self, weight: Tensor, input_root: Tensor, metric: Tensor, rotary: bool) -> None:
        """`weight` (G, d, D) reads an input of covariance R Rᵀ. `metric` is M, (G, d, d)."""
        self.rotary = rotary
        if rotary:
            pairs = metric.diagonal(0, 1, 2).unflatten(1, (2, -1)).mean(1)
            metric = pairs.cfloat()[..., None, None]
        else:
            metric = metric[:, None]
        self.root = damped_root(metric).mH  # (G, F, r, r)
        self.weight = self.root @ to_blocks(weight, rotary)
        self.white = self.root @ to_blocks(weight @ input_root, rotary)

    def gram(self, group: list[int]) -> Tensor:
        stacked = torch.cat(self.white[group].unbind(), 1)
        return stacked @ stacked.mH  # (F, n·r, n·r)

    def cost(self, group: list[int]) -> float:
        """What merging these heads throws away."""
        return float(torch.linalg.eigvalsh(self.gram(group))[:, : -self.root.size(-1)].sum())

    def merge(self, groups: list[list[int]], readers: Tensor) -> tuple[Tensor, Tensor]:
        """The new weight, and what `readers` (H, d, ·) become, both with the heads stacked.

        The readers are the queries or the output weights. They come back in the groups' order.
        """
        r = self.root.size(-1)
        by_head = to_blocks(readers, self.rotary).unflatten(0, (len(self.root), -1))
        weights, folded = [], []
        for group in groups:
            kept = torch.linalg.eigh(self.gram(group)).eigenvectors[..., -r:]  # (F, n·r, r)
            weight = kept.mH @ torch.cat(self.weight[group].unbind(), 1)
            to_old = torch.linalg.solve(self.root[group], torch.stack(kept.split(r, 1)))
            # Any basis would do. This one keeps the old scale, for fp16 and for further training.
            basis, change = torch.linalg.qr(torch.cat(to_old.unbind(), 1))
            to_old = torch.stack(basis.split(r, 1)) * len(group) ** 0.5  # (n, F, r, r)
            weights.append(change @ weight / len(group) ** 0.5)
            folded.append((to_old.mH[:, None] @ by_head[group]).flatten(0, 1))
        return from_blocks(torch.stack(weights)), from_blocks(torch.cat(folded))


def choose_groups(sides: list[Side], count: int) -> list[list[int]]:
    """`count` equal groups with a low summed cost over their pairs of heads."""
    heads = len(sides[0].weight)
    if count == 1:
        return [list(range(heads))]
    costs = [sum(side.cost([a, b]) for side in sides) for a, b in combinations(range(heads), 2)]
    return partition(squareform(costs), count)


def partition(cost: np.ndarray, count: int) -> list[list[int]]:
    """Seat the heads in groups. From random starts, 2-opt swaps two heads until no swap helps."""
    group = np.arange(len(cost)) * count // len(cost)  # of each seat
    together, rng = group[:, None] == group, np.random.default_rng(0)
    tries = [quadratic_assignment(together, cost, "2opt", {"rng": rng}) for _ in range(RESTARTS)]
    seated = min(tries, key=lambda found: found.fun).col_ind
    return sorted(sorted(heads) for heads in seated.reshape(count, -1).tolist())
