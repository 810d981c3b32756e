"""Learning which heads to drop: hard-concrete gates with an L0 penalty (Voita et al. 2019)."""

import math

import torch
from torch import Tensor
from tqdm import trange

from headlab.errors import UserError
from headlab.model import GPT

from .probes import Head, gated, head_names, summed_loss

TEMPERATURE, LOW, HIGH = 0.33, -0.1, 1.1
START, GATE_LR = 2.0, 0.1  # the logit of a gate that is mostly open; Adam's rate for the logits
STIFFNESS = 20.0  # nats for the squared distance between the share of open gates and its target
BATCH_TOKENS = 512


def sample_gates(logits: Tensor, rows: int, generator: torch.Generator) -> Tensor:
    """(rows, N). Stretched past 0 and 1 and then clipped, a gate is often exactly shut or open."""
    uniform = torch.rand(rows, len(logits), generator=generator, device=generator.device)
    noise = uniform.logit(1e-6).to(logits.device)
    return (torch.sigmoid((logits + noise) / TEMPERATURE) * (HIGH - LOW) + LOW).clamp(0, 1)


def open_probability(logits: Tensor) -> Tensor:
    """The chance that each gate is not 0. Their sum is the expected L0 norm."""
    return torch.sigmoid(logits - TEMPERATURE * math.log(-LOW / HIGH))


def gate_order(
    model: GPT, windows: Tensor, count: int, steps: int, lr: float, seed: int
) -> list[Head]:
    """The `count` heads whose gates close furthest. Trains `model` in place, unless `lr` is 0.

    The penalty pulls the expected L0 norm to a target that falls to the count asked for. For the
    last quarter of the steps the choice is fixed, and the weights adapt to what will be saved.
    """
    names, device = head_names(model), model.head_weight.device
    generator = torch.Generator().manual_seed(seed % 2**63)
    logits = torch.full((len(names),), START, device=device, requires_grad=True)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    optimizer.add_param_group({"params": logits, "lr": GATE_LR})
    rows = max(1, BATCH_TOKENS // (windows.size(1) - 1))
    learning = steps - steps // 4 if lr else steps
    at_first, at_last = open_probability(logits).mean().item(), 1 - count / len(names)
    for step in trange(steps, desc="gates", leave=False, disable=None):
        order = torch.randperm(len(windows), generator=generator, device=generator.device)
        batch = windows[order[:rows]].to(device)
        if step < learning:
            gates = sample_gates(logits, len(batch), generator)
            target = at_first + (at_last - at_first) * min(1, 2 * (step + 1) / learning)
            penalty = STIFFNESS * (open_probability(logits).mean() - target) ** 2
        else:
            gates = torch.ones_like(logits).index_fill(0, logits.argsort(stable=True)[:count], 0)
            gates, penalty = gates[None], logits.new_zeros(())
        with gated(model, gates):
            loss = summed_loss(model, batch, frozen=not lr) / batch[:, 1:].numel()
            (loss + penalty).backward()
        if not loss.isfinite():
            raise UserError(f"the loss became {loss.item()} at step {step + 1}. Lower --lr")
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / 10, 4 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
    return [names[index] for index in logits.argsort(stable=True)[:count].tolist()]
