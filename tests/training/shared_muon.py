"""Run by torchrun: Muon shared out over the ranks, against one process's on the same gradients."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from headlab.training import optimizer
from headlab.training.settings import Optimizer
from tests.helpers import random_model

mesh = init_device_mesh("cpu", (2,))
config, orthogonalise, counts = (
    Optimizer("muon", [0.9, 0.95], 1e-8, 0.1),
    optimizer.orthogonalise,
    [],
)


def counted(x):
    counts.append(len(x) * (x.size(1) >= x.size(2)))  # a wide one comes back transposed
    return orthogonalise(x)


optimizer.orthogonalise = counted


def three_steps(ranks, sharded):
    model = random_model(layers=3)  # which two ranks cannot halve
    if sharded:
        fully_shard(model, mesh=mesh)
    muon = optimizer.MuonAdamW(model, config, ranks)
    muon.set_lr(0.01)
    torch.manual_seed(0)
    counts.clear()
    for _ in range(3):
        for p in model.parameters():
            p.grad = optimizer.shard_like(p, torch.randn(p.shape))
        muon.step()
    return {k: optimizer.full_tensor(w) for k, w in model.state_dict().items()}, sum(counts)


expected, work = three_steps(1, False)
for sharded in (False, True):
    weights, share = three_steps(2, sharded)
    torch.testing.assert_close(weights, expected, atol=1e-6, rtol=0)
    # Each step, a rank takes 2 of 3 for Q, out and down, and 3 of 6 for K with V and gate with up.
    assert (share, work) == (3 * (3 * 2 + 2 * 3), 3 * 21)
print("equal")
torch.distributed.destroy_process_group()
