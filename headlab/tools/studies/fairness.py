"""What makes a comparison unfair, or its gaps something other than they seem."""

from collections.abc import Iterator, Sequence

from .groups import Group, differing
from .rows import Comparison

SPEED_KEYS = (
    *("compile", "trainer.devices", "trainer.num_nodes"),
    *("train.micro_batch_size", "train.activation_checkpointing"),
)


def warnings(result: Comparison, swept: Sequence[Group]) -> list[str]:
    checks = overfitting, lengthened, unequal_terms, uneven_seeds, unplanned_looks
    return [*(line for check in checks for line in check(result)), *sweep_edges(swept)]


def overfitting(result: Comparison) -> Iterator[str]:
    for row in result.rows:
        if run := row.overfit:
            last, best = run.summary["val_loss"], run.summary.get("best_val_loss")
            how = f"ended at {last:.3f}, far above its training loss"
            if best and best < last:
                how = f"was best at {best:.3f} and ended at {last:.3f}"
            yield (
                f"{row.name} overfits: after {run.summary['passes']:.3g} passes over its text, "
                f"seed {run.seed} {how}. A gap from it measures memorising. "
                "Give more text, or fewer train.steps."
            )


def lengthened(result: Comparison) -> Iterator[str]:
    for row in result.rows:
        if seeds := [str(seed) for seed, run in row.group.runs.items() if run.left_schedule]:
            yield (
                f"{row.name} was resumed with another train.steps (seed {', '.join(seeds)}), so "
                "its learning rate did not follow the schedule of a run trained straight. "
                "A gap may be due to that."
            )


def unplanned_looks(result: Comparison) -> Iterator[str]:
    looks = result.plan.looks
    for (row, other), gap in result.gaps.items():
        if looks and gap.seeds not in looks:
            yield (
                f"{row.name} and {other.name} share {gap.seeds} seeds, and the study planned to "
                f"look at {', '.join(map(str, looks))}. Each other look adds to the chance of a "
                "false verdict."
            )
            return


def unequal_terms(result: Comparison) -> Iterator[str]:
    groups = [row.group for row in result.rows]

    def extremes(key: str, tolerance: float) -> str | None:
        for base in (row for row in result.rows if not row.against):  # a ladder has one per size
            peers = [row.group for row in result.rows if base in (row, row.against)]
            low, *_, high = sorted(2 * peers, key=lambda group: group.first.summary[key])
            least, most = low.first.summary[key], high.first.summary[key]
            if most > least * (1 + tolerance):
                return f"from {least:,} ({low.name}) to {most:,} ({high.name})"
        return None

    if found := extremes("tokens", 0):
        yield f"Unequal training budgets: {found} tokens. A gap may be due to that."
    if found := extremes("params", 0.01):
        by_heads = not any(key.startswith(("model.", "tokenizer.")) for key in differing(groups))
        from_scratch = not any(group.settings.get("init") for group in groups)
        cure = " match=params makes them equal." if by_heads and from_scratch else ""
        yield f"Unequal parameter counts: {found}. A gap may be due to that.{cure}"
    if result.metric == "val_bpb":
        yield (
            "The tokenizers differ, so losses are in bits per byte. Figures per token, recall "
            "among them, do not compare, and equal token budgets cover unequal amounts of text."
        )
    if "model.context" in differing(groups):
        yield "The contexts differ, and each run was validated in windows of its own context."
    machines = {
        tuple(map(str, (run.summary.get("device"), *map(run.config.get, SPEED_KEYS))))
        for group in groups
        for run in group.runs.values()
    }
    if len(machines) > 1:
        yield "The runs differ in device or speed settings, so training speeds do not compare."


def uneven_seeds(result: Comparison) -> Iterator[str]:
    for row in result.rows:
        base = row.against or row
        planned = row.gap and len(row.gap.pairs) in result.plan.looks  # a settled group stops
        if row.gap and row.group.runs.keys() != base.group.runs.keys() and not planned:
            seeds = ", ".join(map(str, row.gap.pairs))
            how = f"uses only the seeds they share ({seeds})" if seeds else "is not paired"
            yield f"{row.name} and {base.name} have different seeds: their difference {how}."
        failed = {
            run.seed
            for run in row.group.unfinished
            if run.lr == row.group.lr and run.summary.get("status") == "failed"
        }
        if lost := sorted(failed - row.group.runs.keys()):
            yield (
                f"{row.name} failed with seed {', '.join(map(str, lost))}. "
                "If it diverged there, the seeds that are left flatter it."
            )


def sweep_edges(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        # A rate that diverged is a worse neighbour too.
        failed = {run.lr for run in group.unfinished if run.summary.get("status") == "failed"}
        tried = sorted({*group.by_lr, *failed})
        if len(tried) > 1 and group.lr in (tried[0], tried[-1]):
            side, beyond = ("lowest", "lower") if group.lr == tried[0] else ("highest", "higher")
            yield (
                f"{group.name or 'This sweep'} is best at the edge of its learning rates: "
                f"{group.lr:g} is the {side} tried. Try a {beyond} train.lr."
            )
    if len({len(group.by_lr) for group in groups}) > 1:
        yield "Some groups tried more learning rates than others, which favours them."
