"""Which layout to take, or why that cannot be said yet."""

import math
from dataclasses import dataclass, replace
from statistics import fmean, linear_regression

from headlab.tools.tables import count
from headlab.wording import size

from .comparison import Comparison, Pair
from .fairness import failure, joined
from .groups import Group


@dataclass
class Decision:
    text: str
    choice: Group | None = None
    settled: bool = False  # with no choice: nothing fits the budget


def decide(result: Comparison) -> Decision:
    """With one group and no budget there is nothing to decide, and the text is empty."""
    damaged = [*result.without_result, *(group for group in result.groups if group.lost_runs)]
    failures = "; ".join(map(failure, damaged))
    if result.spoiled:
        return Decision(
            f"No decision yet: {failures}. If those runs diverged, train again with a lower "
            "train.lr and a new out=. Otherwise repeat the training command, which resumes them."
        )
    decision = decide_by_loss(result)
    if failures:
        decision.text = f"{failures}, which changes nothing below. {decision.text}"
    return decision


def decide_by_loss(result: Comparison) -> Decision:
    target, unbeaten = result.target, result.unbeaten
    if not target and len(result.peers) < 2:
        return Decision("")
    if overfit := [group.name for group in result.peers if group.overfit]:
        return Decision(
            f"No decision: the runs of {joined(overfit)} overfit their text, so these gaps measure "
            "memorising. Give more text, or fewer train.steps."
        )
    budget = ""
    if target:
        budget = f"the {size(target.cache_budget)} budget for {target.size}, batch {target.batch:,}"
        if target.cache_bits:
            budget += f", at {target.cache_bits} bits (the models here were not quantised)"
    if not unbeaten:
        least = min(result.peers, key=lambda group: group.cache)
        text = f"No layout here fits {budget}: the smallest, {label(least)}, needs "
        text += f"{size(least.cache)}. `plan --cache-budget` lists those that do."
        return Decision(text, settled=True)

    # The smallest cache among those that tie with the lowest loss.
    lowest = min(group.paired_loss for group in unbeaten)
    ties = [group for group in unbeaten if group.paired_loss - lowest <= result.margin]
    choice = min(ties, key=lambda group: (group.cache, group.paired_loss))
    behind = [(a, b) for a, b in result.open_pairs if a is choice or {a, b} <= set(unbeaten)]
    if behind:
        needed = [result.gaps[pair].seeds_needed or math.inf for pair in behind]
        cure = f"About {max(needed)} seeds in all should settle it: run the commands below."
        if math.inf in needed:
            cure = "That would take over 1,000 seeds: try a wider --margin."
        pairs = named(behind) if len(behind) <= 3 else f"{len(behind)} comparisons"
        return Decision(f"No decision yet. Still open: {pairs}. {cure}")

    cache = f"of {budget}"
    if not target:
        cache = f"for {choice.settings['model.context']:,} tokens"
    text = (
        f"Take {label(choice)}: its cache is {size(choice.cache)} {cache}, and "
        f"{loss_cost(result, choice)}. That is from models of {count(choice.summary['params'])} "
        f"parameters trained on {count(choice.summary['tokens'])} tokens."
    )
    for trend in result.trends:
        if trend.direction != "no trend":
            text += f" The gap of {trend.largest.layout_name} {trend.direction} with size."
    return Decision(text, choice, settled=True)


def named(pairs: list[Pair]) -> str:
    return joined(f"{group.name} against {other.name}" for group, other in pairs)


def label(group: Group) -> str:
    same = group.label == group.name
    return group.name if same else f"{group.label} (trained here as {group.name})"


def loss_cost(result: Comparison, choice: Group) -> str:
    """Of the choice against the baseline. For the baseline itself, that of a smaller cache."""
    group, base, subject = choice, result.baseline, "it"
    if choice is base:
        smaller = [other for other in result.candidates if other.cache < base.cache]
        group = min(smaller, key=lambda other: other.paired_loss, default=base)
        subject = f"the best smaller one, {label(group)},"
    if not group.gap:
        return "no other layout that fits has a clearly lower loss"
    gap = replace(group.gap, mean=abs(group.gap.mean))
    verb, lagging = ("loses", group) if group.gap.mean > 0 else ("gains", base)
    text = f"{subject} {verb} {gap:.3f} {result.unit} against {base.label}"
    if extra := extra_training(result, lagging, gap.mean):
        share = "over 100%" if extra > 1 else f"about {max(extra, 0.01):.0%}"
        text += f", which {share} more training of {lagging.label} would cancel"
    return text


def extra_training(result: Comparison, group: Group, gap: float) -> float | None:
    """As a share of the group's tokens, from its loss against log tokens late in training."""
    slopes = []
    for run in group.runs.values():
        curve = run.validation_curve(result.metric)
        late = {math.log(x): y for x, y in curve.items() if x and 2 * x >= max(curve)}
        if len(late) > 1:
            slopes.append(linear_regression(list(late), list(late.values())).slope)
    return math.expm1(min(gap / -fmean(slopes), 10)) if sum(slopes) < 0 else None
