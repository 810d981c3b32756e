"""Orders in which to remove heads, and what a model loses along one."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor
from tqdm import tqdm

from headlab.errors import UserError
from headlab.model import GPT, cache_elements_per_token, count_parameters
from headlab.tools.evaluation import mean_loss

from .importance import sensitivity, within_layers
from .probes import Head, head_names
from .surgery import remove_heads


@dataclass(frozen=True)
class Point:
    """A model on the curve."""

    removed: int
    share: float
    loss: float
    params: int
    kv_heads: int  # over all layers; for MLA, the layers that still cache a latent
    kv_elements_per_token: int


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


def importance_order(model: GPT, windows: Tensor, counts: Sequence[int]) -> list[Head]:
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
        losses = [window_loss(remove_heads(model, choice), share[::2]) for choice in choices]
        order = choices[losses.index(min(losses))]
    return order


def window_loss(model: GPT, windows: Tensor) -> float:
    return fmean(mean_loss(model, window, len(window) - 1) for window in windows.tolist())


def random_order(model: GPT, seed: int, draw: int) -> list[Head]:
    heads = head_names(model)
    return random.Random(f"{seed}/{draw}").sample(heads, len(heads))


def measure(model: GPT, removed: Sequence[Head], held_out: Sequence[int], context: int) -> Point:
    pruned = remove_heads(model, removed) if removed else model
    return Point(
        removed=len(removed),
        share=len(removed) / len(head_names(model)),
        loss=mean_loss(pruned, held_out, context),
        params=count_parameters(pruned.config),
        kv_heads=sum(len(attention.groups) for attention in pruned.attentions),
        kv_elements_per_token=cache_elements_per_token(pruned.config),
    )
