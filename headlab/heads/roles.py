"""Scores of attention patterns (B, N, T, T), each beside what uniform attention would get.

Many heads rest on position 0 when they have nothing to do. Scores that ask where a head's largest
weight lies therefore leave that position out.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

SENTENCE = 32  # tokens among which the rarest is sought
CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass
class Tally:
    """Sums over the queries that a score looks at, so that batches add up."""

    total: Tensor  # (N,), or (N, offsets)
    by_chance: float
    cases: int

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.total + other.total, self.by_chance + other.by_chance, self.cases + other.cases
        )

    @property
    def score(self) -> Tensor:
        return self.total / self.cases

    @property
    def chance(self) -> float:
        return self.by_chance / self.cases


def offsets(length: int) -> Tensor:
    """(T, T): how far each key lies behind each query."""
    positions = torch.arange(length)
    return positions[:, None] - positions


def weight_on(patterns: Tensor, targets: Tensor) -> Tally:
    """Attention paid to targets (B, T, T) or (T, T), by the queries that have any."""
    targets = targets.expand_as(patterns[:, 0])
    row, query, key = targets.nonzero(as_tuple=True)
    total = patterns[row, :, query, key].sum(0)
    return Tally(total, (1 / (query + 1)).sum().item(), int(targets.any(-1).sum()))


def weight_at_offset(patterns: Tensor, offset: int, first_query: int) -> Tally:
    targets = offsets(patterns.size(-1)) == offset
    targets[:first_query] = False
    return weight_on(patterns, targets)


def copying(patterns: Tensor) -> dict[str, Tally]:
    """The scores that need a start token and then n tokens twice."""
    n = patterns.size(-1) // 2
    return {
        "previous_token": weight_at_offset(patterns, 1, first_query=2),
        "duplicate_token": weight_at_offset(patterns, n, first_query=n + 1),
        "induction": weight_at_offset(patterns, n - 1, first_query=n + 1),
    }


def first_token(patterns: Tensor) -> Tally:
    targets = torch.zeros_like(patterns[0, 0], dtype=torch.bool)
    targets[1:, 0] = True
    return weight_on(patterns, targets)


def entropy(patterns: Tensor) -> Tally:
    """Nats. Uniform attention has the most."""
    B, _, T, _ = patterns.shape
    total = torch.special.entr(patterns[:, :, 1:]).sum((0, 2, 3))
    return Tally(total, B * torch.arange(2, T + 1).log().sum().item(), B * (T - 1))


def positional(patterns: Tensor) -> Tally:
    """For each offset, how often the largest weight lies there."""
    B, _, T, _ = patterns.shape
    queries = torch.arange(2, T)  # query i chooses among keys 1 to i
    behind = queries - 1 - patterns[:, :, 2:, 1:].argmax(-1)
    return Tally(F.one_hot(behind, T).sum((0, 2)), B * (1 / queries).sum().item(), B * (T - 2))


def rare_token(patterns: Tensor, counts: Tensor) -> Tally:
    """How often the top earlier token is the rarest one. `counts` (B, T) are corpus counts."""
    patterns, counts = patterns[..., 1:SENTENCE, 1:SENTENCE], counts[:, None, 1:SENTENCE].double()
    earlier = offsets(patterns.size(-1)) > 0
    least = counts.where(earlier, torch.inf).amin(-1, keepdim=True)
    rarest = earlier & (counts == least)  # (B, T, T); ties are all right
    counted = rarest.sum(-1) < earlier.sum(-1)  # where a head could be wrong
    top = patterns.masked_fill(~earlier, -1).argmax(-1)  # (B, N, T)
    hits = rarest.gather(2, top.mT) & counted[..., None]  # (B, T, N)
    by_chance = (rarest.sum(-1) / earlier.sum(-1))[counted].sum().item()
    return Tally(hits.sum((0, 1)), by_chance, int(counted.sum()))


def brackets(patterns: Tensor, pieces: list[list[str]]) -> Tally:
    """Weight from a closing bracket on its opener. `pieces` (B, T) are the tokens' texts."""
    return weight_on(patterns, torch.stack([bracket_pairs(row) for row in pieces]))


def bracket_pairs(pieces: list[str]) -> Tensor:
    pairs = torch.zeros(len(pieces), len(pieces), dtype=torch.bool)
    unclosed = []  # the bracket that each awaits, and its position
    for position, piece in enumerate(pieces):
        for character in piece:
            if character in CLOSERS:
                unclosed.append((CLOSERS[character], position))
            elif unclosed and unclosed[-1][0] == character:
                _, opened = unclosed.pop()
                # An opener next door would reward previous-token heads.
                pairs[position, opened] = 0 < opened < position - 1
    return pairs
