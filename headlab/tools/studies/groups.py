"""Runs that differ only in seed and learning rate form a group."""

import math
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

from headlab.model import Layout, ModelError
from headlab.run_folder import INCIDENTAL
from headlab.tools.target import RECALL_CONTEXT, costs

from .plan import LONGER
from .recall import Recall, shortened
from .runs import Run
from .statistics import Difference, Estimate, estimate

LAYOUT_KEYS = ("attn.", "layout", "heads", "kv_heads", "head_dim")  # keys that begin so
NOT_SETTINGS = (*INCIDENTAL, *LAYOUT_KEYS, "data.", "seed", "train.lr", "train.eval_tokens")


class Group:
    """Its runs at its best learning rate, and what was found out about them."""

    # names.py fills these in.
    name: str
    layout_name: str
    label: str  # its layout at the target, or else its name
    baseline: "Group"  # itself, for a baseline
    fits = True  # the target's budget
    gap: Difference | None = None  # from its baseline, by comparison.py
    recall: Recall | None = None  # from runs of a task
    copying: Estimate | None = None  # by measure.py, as are the next and the two dicts below
    decode_speed: float | None = None

    def __init__(self, layout: Layout | None, settings: dict[str, Any], tried: list[Run]) -> None:
        self.layout, self.tried = layout, tried
        self.by_lr: dict[float, dict[int, Run]] = {}  # then by seed
        self.left_out: dict[Run, str] = {}  # with the reasons
        self.copies: dict[int, dict[int, float]] = {}  # by seed, then by distance
        self.decode_by_context: dict[int, float] = {}

        finished = {(run.lr, run.seed) for run in tried if not run.problem}
        # Unlike a pause or a kill, a failure may be the fault of the run's settings.
        failed = [run for run in tried if run.problem.startswith(("failed", "diverged"))]
        failed = [run for run in failed if (run.lr, run.seed) not in finished]
        self.failed_rates = {run.lr for run in failed}
        # A rate must not be the best by losing its bad runs, so one failure drops it.
        sound_rates = {lr for lr, _ in finished} - self.failed_rates
        for run in sorted(tried, key=lambda run: (run.lr, run.seed)):
            if run.problem:
                continue
            if sound_rates and run.lr not in sound_rates:
                self.left_out[run] = "another seed failed at its learning rate"
            elif (first := self.by_lr.setdefault(run.lr, {}).setdefault(run.seed, run)) is not run:
                self.left_out[run] = f"the same settings and seed as {first}"

        # Over the seeds that all rates share, so that a lucky seed favours none of them.
        self.loss_by_lr = {}
        for lr, runs in self.by_lr.items():
            shared = set(runs).intersection(*self.by_lr.values()) or runs
            self.loss_by_lr[lr] = fmean(runs[seed].summary["val_loss"] for seed in shared)
        self.lr = min(self.by_lr, key=self.loss_by_lr.__getitem__, default=tried[0].lr)
        self.runs = self.by_lr.get(self.lr, {})  # by seed; empty if none has a result
        self.first = next(iter(self.runs.values()), tried[0])
        self.summary = self.first.summary
        self.lost_runs = [run for run in failed if run.lr == self.lr]
        self.overfit = next((run for run in self.runs.values() if run.overfits), None)
        self.settings: dict[str, Any] = settings | {"train.lr": self.lr}
        # Bytes as it was trained, until names.py finds those at the target
        self.cache: int = self.summary.get("kv_cache_bytes", 0)
        self.size = settings["model.width"], settings["model.layers"]
        self.context: int = settings["model.context"]
        # Runs that shared the machine say little of their speed.
        alone = [run.summary for run in self.runs.values() if run.summary.get("workers", 1) == 1]
        speeds = [speed for summary in alone if (speed := summary.get("tokens_per_second"))]
        self.train_speed = median(speeds) if speeds else None

    def add_results(self, metric: str, recall_runs: list[Run], longer: dict[Path, Run]) -> None:
        """Its losses, the runs of recall that have its shape, and its own runs with more steps."""
        self.losses = self.values(metric)
        self.loss = estimate(self.losses.values())
        shape, contexts = self.first.shape, {run.config["model.context"] for run in recall_runs}
        if self.layout and contexts == {RECALL_CONTEXT} and self.context > RECALL_CONTEXT:
            shape = shortened(shape, self.layout)
        recalled = {r.seed: r for r in recall_runs if r.shape == shape and not r.problem}
        if self.first.task:
            recalled, self.loss.half_width = self.runs, math.inf
        if recalled:
            self.recall = Recall(recalled.values())
        twins = {n: run.folder.parent / LONGER / run.folder.name for n, run in self.runs.items()}
        self.longer = {seed: longer[twin] for seed, twin in twins.items() if twin in longer}

    def values(self, key: str) -> dict[int, float]:
        """A figure of summary.json, by seed."""
        return {seed: run.summary[key] for seed, run in self.runs.items()}

    def forgets(self, others: list["Group"]) -> str:
        """Why it is not to be taken, whatever its loss. Few tokens need a look far back."""
        seeing = [other for other in others if other.sees_all]
        for other in seeing or others:
            if self.recall and other.recall and self.recall.is_below(other.recall):
                pairs = f"{self.recall.capacity} pairs, where {other.label} recalls"
                return f"it recalls clearly less: {pairs} {other.recall.capacity}"
        # What a window or a state holds of a short context says little of a long one.
        if seeing and not self.sees_all:
            return "none of its layers keeps the whole context, which puts recall at risk"
        return ""

    @property
    def bits_per_nat(self) -> float:
        """Bits per byte, for each nat per token."""
        return float(self.summary["val_bpb"] / (self.summary["val_loss"] or 1))

    @property
    def verdict(self) -> str:
        if self.gap or self.baseline is self:
            return self.gap.verdict if self.gap else "baseline"
        own, base = self.recall, self.baseline.recall  # runs of a task have no gap
        assert own and base
        return "worse" if own.is_below(base) else "better" if base.is_below(own) else "inconclusive"

    @cached_property
    def sees_all(self) -> bool:
        """Whether any layer keeps every token of the context."""
        with suppress(ModelError):  # as for a converted model, whose layers need its own config
            if self.layout:
                layers = costs(self.layout, self.size[1])
                return any(c.per_token and c.kept(self.context) == self.context for c in layers)
        return True

    @property
    def paired_loss(self) -> float:
        """Its baseline's loss plus its gap. A mean over other seeds would carry their luck."""
        return self.baseline.loss.mean + (self.gap.mean if self.gap else 0)


Pair = tuple[Group, Group]


def group_runs(runs: list[Run]) -> list[Group]:
    found: dict[object, tuple[Layout | None, dict[str, Any], list[Run]]] = {}
    data_by_hash: dict[str, dict[str, Any]] = {}
    for run in runs:
        if not run.config:
            continue
        # Without its seed and folder, a config is read once for all its runs.
        layout, settings = standard_form(tuple((run.config | {"seed": 0, "out": ""}).items()))
        # The tokens decide whether data differs: a moved corpus is the same, an edited one is not.
        digest = run.summary.get("data_hash", "")
        identity = frozenset(settings.items()), digest
        if identity not in found:
            data = {key: value for key, value in run.config.items() if key.startswith("data.")}
            data = data_by_hash.setdefault(digest, data | {"data_hash": digest})
            found[identity] = layout, settings | data, []
        found[identity][-1].append(run)
    return [Group(*parts) for parts in found.values()]


def split_by_rate(groups: list[Group]) -> list[Group]:
    """With nothing else to compare, the learning rates are the groups."""
    only, *others = groups
    if others:
        return groups
    only.name = "This sweep"
    by_rate = ([run for run in only.tried if run.lr == lr] for lr in only.by_lr)
    return [Group(only.layout, only.settings, tried) for tried in by_rate]


@cache
def standard_form(stored: tuple[tuple[str, Any], ...]) -> tuple[Layout | None, dict[str, Any]]:
    """A config's layout, and the settings that count. Two spellings of a layout give the same."""
    settings = {key: value for key, value in stored if not key.startswith(NOT_SETTINGS)}
    try:
        layout = Layout.from_settings(dict(stored))
        settings |= layout.settings
    except (ModelError, KeyError, TypeError):  # a plugin that is not loaded goes by what is stored
        layout = None
        settings |= {key: value for key, value in stored if key.startswith(LAYOUT_KEYS)}
    # A key that is not set is the same as one that a run lacks.
    return layout, {key: value for key, value in settings.items() if value is not None}


def differing(groups: list[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def tokenizers_differ(groups: list[Group]) -> bool:
    """By the tokens, since one setting can give two: BPE learnt from other text, or `init`."""
    ratios = [group.bits_per_nat for group in groups]
    alike = math.isclose(min(ratios), max(ratios), rel_tol=1e-6)
    return "data_hash" in differing(groups) and not alike
