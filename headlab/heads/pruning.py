"""Orders in which to remove heads: by importance, at random, or by gates that are learned."""

import math
import random

import torch
from torch import Tensor
from tqdm import tqdm, trange

from headlab.errors import UserError
from headlab.model import GPT
from headlab.tools.evaluation import mean_loss

from .probes import Head, gated, head_names, sensitivity, summed_loss, within_layers
from .surgery import remove_heads

# Of the gates
TEMPERATURE, LOW, HIGH = 0.33, -0.1, 1.1
START, GATE_LR = 2.0, 0.1  # the logit of a gate that is mostly open; Adam's rate for the logits
STIFFNESS = 20.0  # nats for the squared distance between the share of open gates and its target
BATCH_TOKENS = 512


def schedule(heads: int, fraction: float, rounds: int) -> list[int]:
    """How many heads are gone after each round."""
    count = math.floor(fraction * heads + 0.5)
    if heads < 2:
        raise UserError(f"pruning needs a model with two heads or more, and this has {heads}")
    if not 0 < count < heads:
        raise UserError(
            f"--fraction {fraction:g} of {heads} heads is {'all' if count else 'none'} of them. "
            f"Give one from {1 / heads:.3g} to {1 - 1 / heads:.3g}"
        )
    rounds = min(rounds, count)
    return [math.floor(count * done / rounds + 0.5) for done in range(1, rounds + 1)]


def importance_order(model: GPT, windows: Tensor, counts: list[int]) -> list[Head]:
    """The least important heads first. Each round scores what is left, on its share of the text."""
    order: list[Head] = []
    for turn, count in enumerate(tqdm(counts, "scoring", leave=False, disable=None)):
        left = [head for head in head_names(model) if head not in order]
        share = windows[turn :: len(counts)] if len(windows) >= len(counts) else windows
        pruned = remove_heads(model, order)
        raw = sensitivity(pruned, share)
        # Scaled within layers, scores take about as many heads from each. That ruins a model that
        # leans on one layer, as small ones do, so the unscaled ranking gets a try as well.
        choices = [
            order + [left[i] for i in scores.argsort(stable=True)[: count - len(order)].tolist()]
            for scores in (within_layers(pruned, raw), raw)
        ]
        order = min(choices, key=lambda heads: window_loss(remove_heads(model, heads), share[::2]))
    return order


def window_loss(model: GPT, windows: Tensor) -> float:
    return sum(mean_loss(model, window, len(window) - 1) for window in windows.tolist())


def random_order(model: GPT, seed: int, draw: int) -> list[Head]:
    heads = head_names(model)
    return random.Random(f"{seed}/{draw}").sample(heads, len(heads))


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

    The gates are hard-concrete (Voita et al. 2019). A penalty pulls their expected L0 norm to a
    target that falls to the count asked for. For the last quarter of the steps the choice is
    fixed, and the weights adapt to what will be saved.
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
