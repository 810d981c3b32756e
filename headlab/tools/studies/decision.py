"""Which layout to take, or why that cannot be said yet."""

import math
from dataclasses import dataclass, replace
from statistics import fmean, linear_regression

from headlab.tools.tables import count
from headlab.wording import size

from .comparison import Comparison
from .fairness import failure, joined
from .groups import Group, Pair
from .longer import LongerRuns, longer_runs
from .scorecard import doubts
from .statistics import ALPHA, difference


@dataclass
class Decision:
    text: str
    choice: Group | None = None
    settled: bool = False  # with no choice: nothing fits the budget
    finalists: tuple[Group, ...] = ()  # the leader of the short runs, and its nearest rival
    longer: LongerRuns | None = None  # of those two


def decide(result: Comparison) -> Decision:
    """With one group and no budget there is nothing to decide, and the text is empty."""
    damaged = [*result.without_result, *(group for group in result.groups if group.lost_runs)]
    failures = "; ".join(map(failure, damaged))
    if result.spoiled:
        return Decision(
            f"No decision yet: {failures}. If those runs diverged, train again with a lower "
            "train.lr and a new out=. Otherwise repeat the training command, which resumes them."
        )
    decision = decide_with_all_runs(result)
    if failures:
        decision.text = f"{failures}, which changes nothing below. {decision.text}"
    return decision


def decide_with_all_runs(result: Comparison) -> Decision:
    if result.task:
        counts = joined(f"{group.label} in {group.recall}" for group in result.groups)
        return Decision(f"Seeds that solved {result.task}: {counts}.")
    if not result.target and len(result.peers) < 2:
        return Decision("")
    if overfit := [group.name for group in result.peers if group.overfit]:
        return Decision(
            f"No decision: the runs of {joined(overfit)} overfit their text, so these gaps measure "
            "memorising. Give more text, or fewer train.steps."
        )
    if result.findings:
        found = [finding["result"] for finding in result.findings]
        return Decision(
            f"These runs agree with {found.count('agrees')} of {len(found)} published findings, "
            f"and disagree with {found.count('disagrees')}. {measured_on(result.baseline)}."
        )
    if not result.candidates:
        least = min(result.peers, key=lambda group: group.cache)
        text = f"No layout here fits {budget(result)}: the smallest, {named_twice(least)}, needs "
        text += f"{size(least.cache)}. `plan --cache-budget` lists those that do."
        return Decision(text, settled=True)

    leader, behind = find_leader(result)
    if behind:
        needed = [result.gaps[pair].seeds_needed or math.inf for pair in behind]
        cure = f"About {max(needed)} seeds in all should settle it."
        if math.inf in needed:
            cure = "That would take over 1,000 seeds: try a wider --margin."
        return Decision(f"No decision yet. Still open: {named(behind)}. {cure}")

    # If nothing else could be taken, only the gap from the baseline is left to check.
    rivals = set(result.candidates) - {leader} or {result.baseline} - {leader}
    rival = min(rivals, key=lambda group: (group.paired_loss, group.name), default=None)
    finalists = (leader, rival) if rival else ()
    for run in *result.recall_runs, *(run for g in finalists for run in g.longer.values()):
        if run.summary.get("status") != "finished":
            text = f"No decision yet: {run} did not finish. Repeat its command, or remove it."
            return Decision(text, finalists=finalists)
    longer = longer_runs(finalists, result.metric, result.margin)
    choice = longer.choose(leader) if longer and rival in result.candidates else leader
    limits = "; ".join([measured_on(choice), *doubts(choice, [result.baseline, *finalists])])
    text = f"{what_to_take(result, choice, longer)}. {checks(result, choice, longer)}. {limits}."
    return Decision(text, choice, True, finalists, longer)


def find_leader(result: Comparison) -> tuple[Group, list[Pair]]:
    """The smallest cache that ties with the lowest loss, and the open comparisons behind that."""
    unbeaten = sorted(result.unbeaten, key=lambda g: (g.cache, g.paired_loss, g.name))
    lowest = min(group.paired_loss for group in unbeaten)
    leader = next(group for group in unbeaten if group.paired_loss - lowest <= result.margin)
    behind = [(a, b) for a, b in result.open_pairs if a is leader or {a, b} <= result.unbeaten]
    # Near ties can take any number of seeds to rank. It is enough that a choice loses little.
    for group in unbeaten:
        if behind and loses_little(result, group):
            return group, []
    return leader, behind


def loses_little(result: Comparison, group: Group) -> bool:
    """Whether a budget's study, now at its end, shows it within the margin of the best."""
    seeds, rivals = len(group.runs), result.unbeaten - {group}
    if not result.target or seeds < (result.plan.max_seeds or math.inf):
        return False
    # One-sided. A wrong choice needs one of the others to pass against the best.
    tries = max(1, len(result.candidates) - 1) * len(group.by_lr) ** 2
    alpha = 2 * ALPHA * result.plan.share(seeds) / tries
    gaps = (difference(group.losses, other.losses, alpha, result.margin) for other in rivals)
    return all(gap.mean + gap.half_width <= result.margin for gap in gaps)


def what_to_take(result: Comparison, choice: Group, longer: LongerRuns | None) -> str:
    room = f"of {budget(result)}" if result.target else f"for {choice.context:,} tokens"
    text = f"Take {named_twice(choice)}: its cache is {size(choice.cache)} {room}"
    if choice is not result.baseline:
        text += f", where {result.baseline.label} needs {size(result.baseline.cache)}"
    return f"{text}, and {loss_cost(result, choice, longer)}"


def checks(result: Comparison, choice: Group, longer: LongerRuns | None) -> str:
    """What besides the short runs' loss bears on the choice."""
    found = [str(longer or "No longer runs have checked these gaps, so none counts as a gain")]
    if recall := choice.recall:
        found.append(f"{choice.label} recalled {recall.hardest} pairs in {recall} seeds")
        if choice is not result.baseline and result.baseline.recall:
            found[-1] += f", and {result.baseline.label} in {result.baseline.recall}"
    for group, why in result.passed_over.items():
        if group.paired_loss < choice.paired_loss:
            found.append(f"{group.label} has a lower loss, but {why}")
        elif group.cache < choice.cache:
            found.append(f"{group.label} has a smaller cache, but {why}")
    if any({*pair} <= result.unbeaten for pair in result.open_pairs):
        tied = sorted(group.label for group in result.unbeaten)
        found.append(f"in short runs, these are too close to rank: {joined(tied)}")
    for trend in result.trends:
        if trend.direction != "no trend":
            found.append(f"the gap of {trend.largest.layout_name} {trend.direction} with size")
    return "; ".join(found)


def budget(result: Comparison) -> str:
    target = result.target
    assert target
    text = f"the {size(target.cache_budget)} budget for {target.size}, batch {target.batch:,}"
    if target.cache_bits:
        text += f", at {target.cache_bits} bits (the models here were not quantised)"
    return text


def measured_on(group: Group) -> str:
    width, layers = group.size
    return (
        f"That was measured on models of {count(group.summary['params'])} parameters ({layers} "
        f"layers of width {width:,}) at a context of {group.context:,}, trained on "
        f"{count(group.summary['tokens'])} tokens"
    )


def named(pairs: list[Pair]) -> str:
    each = joined(f"{group.label} against {other.label}" for group, other in pairs)
    return each if len(pairs) <= 3 else f"{len(pairs)} comparisons"


def named_twice(group: Group) -> str:
    said = group.label == group.name or group.label.endswith(f"({group.name})")
    return group.label if said else f"{group.label} (trained here as {group.name})"


def loss_cost(result: Comparison, choice: Group, longer: LongerRuns | None) -> str:
    """Of the choice against the baseline. For the baseline itself, that of a smaller cache."""
    group, base, subject = choice, result.baseline, "it"
    if choice is base:
        smaller = [other for other in result.candidates if other.cache < base.cache]
        group = min(smaller, key=lambda other: other.paired_loss, default=base)
        subject = f"the best smaller one, {group.label},"
    if not group.gap:
        return "no layout with a smaller cache qualifies"
    gap = f"{replace(group.gap, mean=abs(group.gap.mean)):.3f} {result.unit}"
    if group.gap.mean > 0:
        text = f"{subject} loses {gap} against {base.label} in short runs"
        if extra := extra_training(result, group, group.gap.mean):
            share = "over 100%" if extra > 1 else f"about {max(extra, 0.01):.0%}"
            text += f", which {share} more training would cancel"
        return text
    lasts = longer and (longer.ahead, longer.behind, longer.outcome) == (group, base, "holds")
    if lasts and group.verdict == "better":
        return f"{subject} gains {gap} against {base.label}"
    return f"in short runs {subject} is {gap} ahead of {base.label}"


def extra_training(result: Comparison, group: Group, gap: float) -> float | None:
    """As a share of the group's tokens, from its loss against log tokens late in training."""
    slopes = []
    for run in group.runs.values():
        curve = run.validation_curve(result.metric)
        late = {math.log(x): y for x, y in curve.items() if x and 2 * x >= max(curve)}
        if len(late) > 1:
            slopes.append(linear_regression(list(late), list(late.values())).slope)
    return math.expm1(min(gap / -fmean(slopes), 10)) if sum(slopes) < 0 else None
