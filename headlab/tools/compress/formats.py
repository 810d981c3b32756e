"""The forms that one layer's cache can take, with sizes and prices, and the best set for a size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from headlab.model import UNQUANTISED, Bits, Cost, ModelConfig, layer_costs
from headlab.model.config import STORED_BITS

from .latent import Spectrum
from .rounding import noise

# Prices take each token's error to be independent. Rounding's nearly is. But like tokens lose like
# features to a latent, and those errors add up in a head that reads many of them.
TRUNCATION = 4.0
# Every head reads all of a latent. Packed, one of a greater share of the full rank decodes more
# slowly than the layer that it replaces. With RoPE it does so at any useful rank.
WIDEST = 0.8
COARSE = 4.0  # a softmax makes more of large errors than their squares would say


class Format(NamedTuple):
    nbytes: int  # per token
    price: float  # the KL that it is expected to add; only prices of one model are compared
    bits: Bits = UNQUANTISED
    rank: int = 0  # 0: the layer keeps its own kind of attention
    rotary: int = 0


def token_bytes(cost: Cost, bits: Bits, context: int = 1) -> int:
    """With the scales, and a share of the exact tokens. What is not quantised counts at 16 bits."""
    cost = replace(cost, bits=None if bits == UNQUANTISED else bits)
    return cost.packed(cost.per_token, 2) + math.ceil(cost.exact_bytes / context)


def model_bytes(config: ModelConfig, context: int) -> int:
    """For each token of a context."""
    costs = layer_costs(config)
    exact = math.ceil(sum(cost.exact_bytes for cost in costs) / context)
    return exact + sum(cost.packed(cost.per_token, 2) for cost in costs)


def latent_bytes(rank: int, bits: int) -> int:
    return token_bytes(Cost(per_token=rank, vector=rank), bits)


def rank_step(cost: Cost) -> int:
    """Ranks are multiples of this: round for the kernels, and a few hundred choices at most."""
    return 8 * math.ceil(cost.per_token / 2048) if cost.per_token >= 256 else 2


def quantised(cost: Cost, prices: list[float], context: int) -> Iterator[Format]:
    """The layer as it is, and with fewer bits. `prices` has one for each part, as K and V."""
    yield Format(token_bytes(cost, UNQUANTISED), 0.0)
    for bits in product(STORED_BITS, repeat=len(prices)) if prices and cost.per_token else ():
        harms = [noise(each) * (1 + COARSE * noise(each)) for each in bits]
        price = sum(harm * part for harm, part in zip(harms, prices, strict=True))
        chosen = bits[0] if len(set(bits)) == 1 else (bits[0], bits[1])
        yield Format(token_bytes(cost, chosen, context), price, chosen)


def latents(spectrum: Spectrum, step: int, choices: Iterable[int]) -> Iterator[Format]:
    worth, most = spectrum.worth.double(), len(spectrum.worth)
    lost = [*worth.flip(0).cumsum(0).flip(0).tolist(), 0.0]
    roots = worth.sqrt().cumsum(0).tolist()
    ranks = [rank for rank in (*range(step, most, step), most) if rank >= spectrum.rotary]
    for rank, bits in product(ranks, choices):
        price = TRUNCATION * (spectrum.unturned + lost[rank])
        if bits != UNQUANTISED:
            if rank > WIDEST * most and not spectrum.rotary:
                continue
            price += noise(bits) * roots[rank - 1] ** 2 / rank
        yield Format(latent_bytes(rank, bits), price, bits, rank, spectrum.rotary)


def worthwhile(formats: Iterable[Format]) -> list[Format]:
    """By size, and without any that a smaller one matches in price."""
    kept: list[Format] = []
    for each in sorted(formats, key=lambda each: (each.nbytes, each.price)):
        if not kept or each.price < kept[-1].price:
            kept.append(each)
    return kept


def allocate(menus: Iterable[Iterable[Format]], budget: int) -> list[Format]:
    """One format from each layer's menu, at the least total price. This is a knapsack problem."""
    best = torch.zeros(budget + 1, dtype=torch.float64)  # for the layers so far, within each size
    layers = []
    for menu in map(worthwhile, menus):
        before, best = best, torch.full_like(best, math.inf)
        picks = torch.zeros(budget + 1, dtype=torch.long)
        for index, each in enumerate(each for each in menu if each.nbytes <= budget):
            total = before[: budget + 1 - each.nbytes] + each.price
            picks[each.nbytes :].masked_fill_(total < best[each.nbytes :], index)
            best[each.nbytes :].clamp_(max=total)
        layers.append((menu, picks))
    assert best[-1].isfinite(), "the smallest formats must fit the budget"
    chosen = []
    for menu, picks in reversed(layers):
        chosen.append(menu[int(picks[budget])])
        budget -= chosen[-1].nbytes
    return chosen[::-1]
