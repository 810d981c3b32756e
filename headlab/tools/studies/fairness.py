"""What makes a comparison unfair, or its gaps something other than they seem."""

from collections.abc import Iterable, Iterator

from .groups import Group, differing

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


def unequal_terms(groups: list[Group], metric: str) -> Iterator[str]:
    def extremes(key: str, tolerance: float) -> str | None:
        figures = [(group.summary[key], group.name) for group in groups]
        (low, least), (high, most) = min(figures), max(figures)
        return f"from {low:,} ({least}) to {high:,} ({most})" if high > low * tolerance else None

    varied = differing(groups)
    if found := extremes("tokens", 1):
        yield f"Unequal training budgets: {found} tokens. A gap may be due to that."
    if found := extremes("params", 1.01):
        other_causes = any(key.startswith(("model.", "tokenizer.", "init")) for key in varied)
        cure = "" if other_causes else " match=params makes them equal."
        yield f"Unequal parameter counts: {found}. A gap may be due to that.{cure}"
    if metric == "val_bpb":
        yield (
            "The tokenizers differ, so losses are in bits per byte. Figures per token, recall "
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
