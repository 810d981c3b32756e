import copy
from types import SimpleNamespace

import pytest
import torch

from headlab.training.optimizer import MuonAdamW
from headlab.training.schedule import learning_rate
from headlab.training.settings import Optimizer
from tests.helpers import python, random_model
from tests.training.support import free_port


def step_both(model, ours, references):
    """Three steps on the same random gradients. `references` maps slices of weights to copies."""
    for group in ours.param_groups:
        group["lr"] = 0.01
    torch.manual_seed(0)
    for _ in range(3):
        for p in model.parameters():
            p.grad = torch.randn_like(p)
        references()
        ours.step()


def test_adamw_equals_torchs():
    model = random_model()
    twin = copy.deepcopy(model)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in twin.parameters()]
    theirs = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))

    def reference():
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            q.grad = p.grad.clone()
        theirs.step()

    step_both(model, MuonAdamW(model, Optimizer("adamw", [0.9, 0.95], 1e-8, 0.1)), reference)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_muon_equals_torchs_on_q_k_and_v_apart():
    model = random_model()
    stored, sizes = model.blocks[1].attn.qkv.weight, [64, 16, 16]
    before = stored.detach().clone()
    parts = [part.clone().requires_grad_() for part in before.split(sizes)]
    theirs = torch.optim.Muon(parts, 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")

    def reference():
        for part, grad in zip(parts, stored.grad.split(sizes), strict=True):
            part.grad = grad.clone()
        theirs.step()

    ours = MuonAdamW(model, Optimizer("muon", [0.9, 0.95], 1e-8, 0.1, momentum=0.9))
    step_both(model, ours, reference)
    expected = torch.cat(parts) - before
    assert (stored - before - expected).norm() < 0.03 * expected.norm()  # torch's works in bf16


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", {5: 0.5, 10: 1, 51: 1, 81: 0.5, 110: 1 / 60}),
        ("cosine", {5: 0.5, 11: 1, 61: 0.5, 110: 0.000247}),
        ("inverse_sqrt", {5: 0.5, 10: 1, 40: 0.5, 90: 1 / 3}),
    ],
)
def test_schedules(schedule, expected):
    train = SimpleNamespace(lr=1.0, warmup_steps=10, steps=110, schedule=schedule)
    assert {step: learning_rate(train, step) for step in expected} == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.slow
def test_muon_shared_out_equals_one_processs_under_ddp_and_fsdp():
    flags = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    result = python("-m", "torch.distributed.run", *flags, "-m", "tests.training.shared_muon")
    assert result.stdout.count("equal") == 2
