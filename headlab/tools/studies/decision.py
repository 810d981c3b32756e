"""Which layout to take, in a sentence or two."""

import math
from dataclasses import dataclass
from statistics import fmean, linear_regression

from headlab.tools.tables import count
from headlab.wording import size

from .rows import Comparison, Row


@dataclass(frozen=True)
class Decision:
    row: Row | None
    text: str


def choose(result: Comparison) -> Row | None:
    """The smallest cache among the candidates that tie with the lowest loss."""
    if not (rows := result.unbeaten or result.candidates):
        return None
    lowest = min(row.paired_loss for row in rows)
    ties = [row for row in rows if row.paired_loss - lowest <= result.margin]
    return min(ties, key=lambda row: (row.cache, row.paired_loss))


def decide(result: Comparison) -> Decision:
    """With one group and no budget there is nothing to decide, and the text is empty."""
    target, row = result.plan.read_target(), choose(result)
    if not target and len(result.peers) < 2:
        return Decision(None, "")
    if overfit := [row.name for row in result.peers if row.overfit]:
        return Decision(
            None,
            f"No decision: the runs of {listed(overfit)} overfit their text, so these gaps measure "
            "memorising. Give more text, or fewer train.steps.",
        )
    where = budget = ""
    if target:
        where = f" for {target.size}" + f", batch {target.batch:,}" * (target.batch > 1)
        where += f", at {target.cache_bits} bits" * bool(target.cache_bits)
        budget = f"the {size(target.cache_budget)} budget"
    if not row:
        least = min(result.peers, key=lambda row: row.cache)
        return Decision(
            None,
            f"No layout here fits {budget}{where}: the smallest, {label(least)}, needs "
            f"{size(least.cache)}. `plan --cache-budget` lists those that do.",
        )
    cache = f"{size(row.cache)} of {budget}{where}" if target else relative_cache(result, row)
    summary = row.group.first.summary
    behind = f"That is from models of {count(summary['params'])} parameters trained on "
    behind += f"{count(summary['tokens'])} tokens"
    if target and target.cache_bits:
        behind += ", whose caches were not quantised"
    for trend in result.trends:
        if trend.direction != "no trend":
            behind += f"; the gap of {trend.name} {trend.direction} with size"
    first = f"Take {label(row)}: its cache is {cache}, and {loss_cost(result, row)}."
    return Decision(row, f"{first} {behind}; {still_open(result, row)}.")


def label(row: Row) -> str:
    there = row.at_target.layout if row.at_target else row.name
    return there if there == row.name else f"{there} (trained here as {row.name})"


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def relative_cache(result: Comparison, row: Row) -> str:
    ratio = f", {row.cache / result.baseline.cache:.3g}× that of {result.baseline.name}"
    return f"{size(row.cache)} per token" + ratio * (row is not result.baseline)


def loss_cost(result: Comparison, row: Row) -> str:
    """Of a row against the baseline. For the baseline itself, that of the next smaller cache."""
    if row.gap is None:
        smaller = [other for other in result.candidates if other.cache < row.cache]
        if not smaller:
            return "no other layout that fits has a clearly lower loss"
        row = min(smaller, key=lambda other: other.paired_loss)
        return f"the best smaller one, {label(row)}, {gap_words(result, row)}"
    return f"it {gap_words(result, row)}"


def gap_words(result: Comparison, row: Row) -> str:
    assert row.gap and row.against
    gap, base = row.gap.mean, row.against
    name = base.at_target.layout if base.at_target else base.name
    words = f"{'loses' if gap > 0 else 'gains'} {abs(gap):.3f}"
    words += f" ± {row.gap.half_width:.3f}" if row.gap.half_width is not None else ""
    words += f" {result.unit} against {name}"
    if (extra := extra_training(result, row if gap > 0 else base, abs(gap))) is None:
        return words
    share = "over 100%" if extra > 1 else f"about {extra:.0%}" if extra >= 0.005 else "under 1%"
    return f"{words}, which {share} more training {'' if gap > 0 else f'of {name} '}would cancel"


def extra_training(result: Comparison, row: Row, gap: float) -> float | None:
    """As a share of the row's tokens, from its loss against log tokens late in training."""
    slopes = []
    for run in row.group.runs.values():
        curve = run.curve(result.metric.replace("_", "/"))
        if len(curve) > 3 and not run.validates_whole:
            del curve[max(curve)]  # the last point is on other text than the rest
        late = {math.log(x): y for x, y in curve.items() if x and 2 * x >= max(curve)}
        if len(late) > 1:
            slopes.append(linear_regression(list(late), list(late.values())).slope)
    return math.expm1(min(gap / -fmean(slopes), 10)) if slopes and fmean(slopes) < 0 else None


def still_open(result: Comparison, row: Row) -> str:
    pairs = [pair for pair in result.open_pairs if pair[0] in result.peers]
    rivals = [b if a is row else a for a, b in pairs if row in (a, b)]
    if rivals:
        return f"how it compares with {listed([label(rival) for rival in rivals])} is still open"
    if pairs:
        return f"still open: {listed([f'{label(a)} against {label(b)}' for a, b in pairs])}"
    return "every comparison behind it is settled"
