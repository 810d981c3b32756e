"""Orders in which to remove heads."""

import math
import random

from torch import Tensor
from tqdm import tqdm

from headlab.errors import UserError
from headlab.model import GPT

from .probes import Head, head_names, sensitivity, within_layers
from .surgery import remove_heads
from .windows import window_loss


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


def random_order(model: GPT, seed: int, draw: int) -> list[Head]:
    heads = head_names(model)
    return random.Random(f"{seed}/{draw}").sample(heads, len(heads))
