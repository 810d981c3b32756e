"""From run folders to verdicts, with everything that a reader should know before trusting them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from headlab.errors import UserError

from .groups import Group, choose_baseline, differing, group_runs, name_and_sort, split_by_lr
from .runs import Run
from .statistics import Difference, Estimate, difference, estimate, seeds_needed, verdict

CACHE_BYTES = 2  # for an element, as models are served
TABLE_CONTEXT = 2048  # the table shows decoding at this context, the chart at all of them
SPEED_KEYS = (
    *("compile", "trainer.devices", "trainer.num_nodes"),
    *("train.micro_batch_size", "train.activation_checkpointing"),
)


@dataclass(eq=False)
class Row:
    group: Group
    loss: Estimate
    gap: Difference | None = None  # from the baseline
    verdict: str = "baseline"
    seeds_needed: int | None = None
    # measure.py fills these in from the checkpoints.
    recall_by_distance: dict[int, dict[int, float]] = field(default_factory=dict)  # then by seed
    recall: Estimate | None = None
    decode_speed: dict[int, float] = field(default_factory=dict)  # by context

    @property
    def name(self) -> str:
        return self.group.name

    @property
    def cache_bytes(self) -> float:
        """Per token of the run's context, since a window or a fixed state stops growing."""
        run = self.group.first
        if isinstance(total := run.summary.get("kv_cache_bytes"), int):
            per_token: float = total / run.config["model.context"]
            return int(per_token) if per_token.is_integer() else per_token
        return int(run.summary["kv_elements_per_token"]) * CACHE_BYTES

    def typical(self, key: str) -> float | None:
        """The median over the seeds, so that one disturbed run does not move a speed."""
        values = self.group.values(key).values()
        return median(values) if values else None


@dataclass
class Comparison:
    rows: list[Row]
    baseline: Row
    metric: str  # val_loss or val_bpb
    margin: float  # in the metric's unit
    left_out: list[Run]
    warnings: list[str]
    notes: list[str] = field(default_factory=list)  # how the checkpoints were measured

    @property
    def unit(self) -> str:
        return "nats per token" if self.metric == "val_loss" else "bits per byte"

    @property
    def decode_context(self) -> int | None:
        contexts = [context for row in self.rows for context in row.decode_speed]
        return max((context for context in contexts if context <= TABLE_CONTEXT), default=None)

    @property
    def frontier(self) -> list[Row]:
        """The rows that no other beats on both mean loss and cache size, smallest cache first."""
        found: list[Row] = []
        for row in sorted(self.rows, key=lambda row: (row.cache_bytes, row.loss.mean)):
            if not found or row.loss.mean < found[-1].loss.mean:
                found.append(row)
        return found


def compare(runs: Sequence[Run], baseline: str | None, margin: float) -> Comparison:
    """`margin` is in nats per token."""
    finished = [run for run in runs if not run.problem]
    if not finished:
        listed = "".join(f"\n  {run}: {run.problem}" for run in runs)
        raise UserError(f"no run has finished, so there is nothing to compare:{listed}")
    require_one_validation_text(finished)
    swept, left_out = group_runs(runs)
    groups = name_and_sort(split_by_lr(swept[0]) if len(swept) == 1 else swept)
    base = choose_baseline(groups, baseline)

    metric = "val_loss"
    if tokenizers_differ(groups):
        metric = "val_bpb"
        margin *= bits_a_byte_per_nat(base.first)
    rows = [Row(group, estimate(group.values(metric).values())) for group in groups]
    for row in rows:
        if row.group is not base:
            # Any pair of learning rates might have been picked as best, so each pair counts.
            comparisons = (len(groups) - 1) * len(row.group.by_lr) * len(base.by_lr)
            row.gap = difference(row.group.values(metric), base.values(metric), comparisons)
            row.verdict = verdict(row.gap, margin)
            if row.verdict == "inconclusive":
                row.seeds_needed = seeds_needed(row.gap, margin)
    result = Comparison(rows, rows[groups.index(base)], metric, margin, left_out, [])
    result.warnings += [*unequal_terms(result), *uneven_seeds(result), *sweep_edges(swept)]
    return result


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


def unequal_terms(result: Comparison) -> Iterator[str]:
    groups = [row.group for row in result.rows]

    def extremes(key: str, tolerance: float) -> str | None:
        low, *_, high = sorted(2 * groups, key=lambda group: group.first.summary[key])
        least, most = low.first.summary[key], high.first.summary[key]
        unequal = most > least * (1 + tolerance)
        return f"from {least:,} ({low.name}) to {most:,} ({high.name})" if unequal else None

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
    base = result.baseline
    for row in result.rows:
        if row.gap and row.group.runs.keys() != base.group.runs.keys():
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
