"""From run folders to verdicts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import median
from typing import TYPE_CHECKING

from headlab.errors import UserError, is_user_error
from headlab.tools.study_plan import StudyPlan, read_plan

from . import fairness
from .groups import Group, choose_baseline, differing, group_runs, name_and_sort, split_by_lr
from .rows import AtTarget, Comparison, Row
from .runs import Run
from .statistics import difference, estimate, seeds_needed, verdict
from .trends import find_trends

if TYPE_CHECKING:  # it loads torch
    from headlab.tools.target import Target


def compare(
    runs: Sequence[Run], baseline: str | None, margin: float | None, plan: StudyPlan | None = None
) -> Comparison:
    """`margin` is in nats per token. It and `plan` default to those of the runs' study."""
    finished = [run for run in runs if not run.problem]
    if not finished:
        listed = "".join(f"\n  {run}: {run.problem}" for run in runs)
        raise UserError(f"no run has finished, so there is nothing to compare:{listed}")
    require_one_validation_text(finished)
    plan = plan or plan_of(finished)
    margin = plan.margin if margin is None else margin
    swept, left_out = group_runs(runs)
    groups = name_and_sort(split_by_lr(swept[0]) if len(swept) == 1 else swept)
    bases = baselines(groups, baseline)

    metric = "val_loss"
    if tokenizers_differ(groups):
        metric = "val_bpb"
        margin *= bits_a_byte_per_nat(bases[groups[-1]].first)
    rows = {group: Row(group, estimate(group.values(metric).values())) for group in groups}
    result = Comparison([*rows.values()], rows[bases[groups[-1]]], metric, margin, left_out, plan)
    target = plan.read_target()
    for group, row in rows.items():
        row.against = None if bases[group] is group else rows[bases[group]]
        row.train_speed = speed_alone(group)
        row.at_target = at_target(group, target) if target else None
    judge(result)
    result.trends = find_trends(result)
    result.warnings += fairness.warnings(result, swept)
    return result


def judge(result: Comparison) -> None:
    """Each row against its baseline. Under a budget, those that fit against each other too."""
    pairs = [(row, row.against) for row in result.rows if row.against]
    if result.plan.target:
        pairs += combinations([row for row in result.candidates if row.against], 2)
    for row, other in pairs:
        own, theirs = row.group.values(result.metric), other.group.values(result.metric)
        # Any pair of learning rates might have been picked as best, so each pair counts.
        comparisons = len(pairs) * len(row.group.by_lr) * len(other.group.by_lr)
        share = result.plan.share(min(len(own), len(theirs)))
        result.gaps[row, other] = gap = difference(own, theirs, comparisons / share)
        if other is row.against:
            row.gap, row.verdict = gap, verdict(gap, result.margin)
            if row.verdict == "inconclusive":
                row.seeds_needed = seeds_needed(gap, result.margin)


def plan_of(runs: Sequence[Run]) -> StudyPlan:
    """Of several studies: the most looks, and the margin and target only where they agree."""
    plans = [plan for folder in {run.folder.parent for run in runs} if (plan := read_plan(folder))]
    if not plans:
        return StudyPlan()
    seeds = max(plan.max_seeds or 0 for plan in plans) or None
    agree = all(
        replace(plan, max_seeds=seeds) == replace(plans[0], max_seeds=seeds) for plan in plans
    )
    return replace(plans[0], max_seeds=seeds) if agree else StudyPlan(seeds)


def baselines(groups: Sequence[Group], wanted: str | None) -> dict[Group, Group]:
    """Each group's. In a ladder it is of the group's own size."""
    if not all(group.in_ladder for group in groups):
        return dict.fromkeys(groups, choose_baseline(groups, wanted))
    # A name such as "mqa width=32" stands for that layout at every size.
    named = wanted.partition(" ")[0] if wanted in [group.name for group in groups] else wanted
    return {g: choose_baseline([o for o in groups if o.size == g.size], named) for g in groups}


def speed_alone(group: Group) -> float | None:
    """The median over the runs that had the machine to themselves."""
    shared = group.values("workers")
    speeds = [
        v for seed, v in group.values("tokens_per_second").items() if shared.get(seed, 1) == 1
    ]
    return median(speeds) if speeds else None


def at_target(group: Group, target: "Target") -> AtTarget:
    from headlab.tools.target import Size

    keys = "model.layers", "model.width", "heads", "head_dim", "model.context"
    layout = {k: v for k, v in group.settings.items() if k == "kv_heads" or k.startswith("attn.")}
    layout = Size(*(group.settings[key] for key in keys)).carry(layout, target.size)
    try:
        needed = target.cache_bytes(layout)
    except ValueError as error:
        if not is_user_error(error):
            raise
        raise UserError(f"{group.name} cannot be built at the study's target: {error}") from None
    return AtTarget(target.size.name(layout), needed, needed <= target.cache_budget)


def require_one_validation_text(runs: Sequence[Run]) -> None:
    key = "val_hash" if all(run.summary.get("val_hash") for run in runs) else "data_hash"
    texts: dict[str | None, list[Run]] = {}
    for run in runs:
        texts.setdefault(run.summary.get(key), []).append(run)
    if len(texts) > 1:
        listed = "".join(
            f"\n  text {digest}: {first}" + (f" and {len(others)} more" if others else "")
            for digest, (first, *others) in texts.items()
        )
        raise UserError(
            "these runs were validated on different text, so their losses cannot be ranked. "
            f"Compare each set alone, or train with one data.val_path:{listed}"
        )


def bits_a_byte_per_nat(run: Run) -> float:
    loss, bits = run.summary["val_loss"], run.summary["val_bpb"]
    return float(bits / loss) if loss else 1.0


def tokenizers_differ(groups: Sequence[Group]) -> bool:
    if any(key.startswith("tokenizer.") for key in differing(groups)):
        return True
    # One setting can still give two tokenizers: BPE learnt from other text, or `init`.
    ratios = [bits_a_byte_per_nat(group.first) for group in groups]
    hashes = {group.first.summary.get("data_hash") for group in groups}
    return len(hashes) > 1 and not math.isclose(min(ratios), max(ratios), rel_tol=1e-6)
