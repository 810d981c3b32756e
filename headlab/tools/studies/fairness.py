"""What makes a comparison unfair, or its gaps something other than they seem."""

from collections.abc import Iterable, Iterator

from headlab.tools.controls import lack_control, taps

from .groups import Group, differing, tokenizers_differ
from .runs import Run

SPEED_KEYS = (
    "compile",
    "trainer.devices",
    "trainer.num_nodes",
    "train.micro_batch_size",
    "train.activation_checkpointing",
)


def warnings(groups: list[Group], analyses: list[int]) -> Iterator[str]:
    for group in groups:
        if run := group.overfit:
            yield (
                f"{group.name} overfits: seed {run.seed} read its text {run.summary['passes']:.3g} "
                "times, so a gap from it measures memorising. Give more text, or fewer train.steps."
            )
        if any(run.left_schedule for run in group.runs.values()):
            yield (
                f"{group.name} was resumed with another train.steps, so its learning rate did not "
                "follow the schedule of a run trained straight. A gap may be due to that."
            )
        if group.lost_runs:
            yield f"{failure(group)}. The seeds that are left may flatter it, so it cannot win."
        gap, base = group.gap, group.baseline
        # In a study, a group that is settled stops before its baseline does.
        if gap and group.runs.keys() != base.runs.keys() and len(gap.pairs) not in analyses:
            how = f"uses only the seeds they share ({joined(gap.pairs)})"
            yield (
                f"{group.name} and {base.name} have different seeds: "
                f"their difference {how if gap.pairs else 'is not paired'}."
            )
    if analyses and any(g.gap and g.gap.seeds not in analyses for g in groups):
        yield (
            f"The study planned its analyses at {joined(analyses)} seeds. One at another count, "
            "as here, adds to the chance of a false verdict."
        )


def failure(group: Group) -> str:
    if not group.runs:
        return f"no run of {group.name} has a result ({group.first.problem})"
    seeds = joined(run.seed for run in group.lost_runs)
    return f"{group.name} failed with seed {seeds} ({group.lost_runs[0].problem})"


def joined(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def spread(groups: list[Group], key: str) -> str:
    """Of their tokens or params. Empty if those are matched, the parameters to within 1%."""
    figures = [(group.summary[key], group.name) for group in groups]
    (low, least), (high, most) = min(figures), max(figures)
    unequal = high > low * (1.01 if key == "params" else 1)
    return f"from {low:,} ({least}) to {high:,} ({most})" if unequal else ""


def matched(groups: list[Group]) -> Iterator[str]:
    if not spread(groups, "tokens"):
        yield "training tokens"
    if not spread(groups, "params"):
        yield "parameters"
    if all(group.layout and taps(group.layout) > 1 for group in groups):
        yield "a short convolution in every layout"


def unequal_terms(groups: list[Group]) -> Iterator[str]:
    varied = differing(groups)
    if found := spread(groups, "tokens"):
        yield f"Unequal training budgets: {found} tokens. A gap may be due to that."
    if found := spread(groups, "params"):
        other_causes = any(key.startswith(("model.", "tokenizer.", "init")) for key in varied)
        cure = "" if other_causes else " match=params makes them equal."
        yield f"Unequal parameter counts: {found}. A gap may be due to that.{cure}"
    if tokenizers_differ(groups):
        yield (
            "The tokenizers differ, so losses are in bits per byte. Figures per token, copying "
            "among them, do not compare, and equal token budgets cover unequal amounts of text."
        )
    if "model.context" in varied:
        yield "The contexts differ, and each run was validated in windows of its own context."
    machines = {
        (run.summary.get("device"), *map(run.config.get, SPEED_KEYS))
        for group in groups
        for run in group.runs.values()
    }
    if len(machines) > 1:
        yield "The runs differ in device or speed settings, so training speeds do not compare."
    lacking = lack_control([group.layout for group in groups if group.layout])
    if names := joined(group.name for group in groups if group.layout in lacking):
        yield (
            f"Others have a convolution that {names} lack, which alone wins much of a short run. "
            "A study gives it to every kind that has the option conv."
        )


def left_out(runs: list[Run], groups: list[Group], recall_runs: list[Run]) -> dict[Run, str]:
    """The runs that count for nothing, with the reasons."""
    unused = "it repeats a seed, or no group on text has its layout and size"
    reasons = dict.fromkeys(recall_runs, unused)
    for group in groups:
        reasons |= group.left_out
        for run in group.recall.runs if group.recall else ():
            reasons.pop(run, None)
    return reasons | {run: run.problem for run in runs if run.problem}


def learning_rates(groups: list[Group]) -> Iterator[str]:
    for group in groups:
        if not group.runs:
            continue
        if dropped := sorted(group.failed_rates - group.by_lr.keys()):
            yield f"{group.name} failed at train.lr={joined(dropped)}, so that rate is dropped."
        tried = sorted({*group.by_lr, *group.failed_rates})  # one that failed counts as worse
        if len(tried) > 1 and group.lr not in tried[1:-1]:
            beyond = "lower" if group.lr == tried[0] else "higher"
            yield (
                f"{group.name} is best at the edge of its learning rates, {group.lr:g}. "
                f"Try a {beyond} train.lr."
            )
