"""Runs that differ only in seed and learning rate form a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean
from typing import Any

from headlab.model import Layout, ModelError
from headlab.run_folder import INCIDENTAL

from .runs import Run
from .statistics import Difference, Estimate

LAYOUT_KEYS = ("attn.", "layout", "heads", "kv_heads", "head_dim")  # keys that begin so
NOT_SETTINGS = (*INCIDENTAL, *LAYOUT_KEYS, "data.", "seed", "train.lr", "train.eval_tokens")


@dataclass
class AtTarget:
    """A group's layout, carried over to the model that the study stands in for."""

    layout: str
    cache_bytes: int
    fits: bool


class Group:
    """Its runs at its best learning rate, and what was found out about them."""

    # names.py and comparison.py fill these in.
    name: str
    layout_name: str
    baseline: "Group"  # itself, for a baseline
    loss: Estimate
    gap: Difference | None = None  # from its baseline
    at_target: AtTarget | None = None
    on_frontier = False  # no other group has both a lower loss and a smaller cache
    train_speed: float | None = None
    # measure.py adds these, and the two dicts below.
    recall: Estimate | None = None
    decode_speed: float | None = None

    def __init__(self, settings: dict[str, Any], tried: list[Run]) -> None:
        self.tried, self.layout = tried, layout_of(tried[0])[0]
        self.by_lr: dict[float, dict[int, Run]] = {}  # then by seed
        self.left_out: dict[Run, str] = {}  # with the reasons
        self.recall_by_distance: dict[int, dict[int, float]] = {}  # then by seed
        self.decode_by_context: dict[int, float] = {}

        finished = {(run.lr, run.seed) for run in tried if not run.problem}
        self.failures = [run for run in tried if run.failed and (run.lr, run.seed) not in finished]
        # A rate must not be the best by losing its bad runs, so one failure drops it.
        sound_rates = {lr for lr, _ in finished} - {run.lr for run in self.failures}
        for run in sorted(tried, key=lambda run: (run.lr, run.seed)):
            if run.problem:
                continue
            if sound_rates and run.lr not in sound_rates:
                self.left_out[run] = "another seed failed at its learning rate"
            elif twin := self.by_lr.setdefault(run.lr, {}).get(run.seed):
                self.left_out[run] = f"the same settings and seed as {twin}"
            else:
                self.by_lr[run.lr][run.seed] = run

        # Over the seeds that all rates share, so that a lucky seed favours none of them.
        self.loss_by_lr = {}
        for lr, runs in self.by_lr.items():
            shared = set(runs).intersection(*self.by_lr.values()) or runs
            self.loss_by_lr[lr] = fmean(runs[seed].summary["val_loss"] for seed in shared)
        self.lr = min(self.by_lr, key=self.loss_by_lr.__getitem__, default=tried[0].lr)
        self.runs = self.by_lr.get(self.lr, {})  # by seed; empty if none has a result
        self.first = next(iter(self.runs.values()), tried[0])
        self.lost_runs = [run for run in self.failures if run.lr == self.lr]
        self.settings: dict[str, Any] = settings | {"train.lr": self.lr}
        self.size = settings["model.width"], settings["model.layers"]

    def values(self, key: str) -> dict[int, float]:
        """A figure of summary.json, by seed."""
        return {seed: run.summary[key] for seed, run in self.runs.items()}

    @property
    def cache(self) -> int:
        """The bytes that a decision goes by."""
        return (
            self.at_target.cache_bytes if self.at_target else self.first.summary["kv_cache_bytes"]
        )

    @property
    def verdict(self) -> str:
        return self.gap.verdict if self.gap else "baseline"

    @property
    def label(self) -> str:
        return self.at_target.layout if self.at_target else self.name

    @property
    def paired_loss(self) -> float:
        """Its baseline's loss plus its gap. A mean over other seeds would carry their luck."""
        return self.baseline.loss.mean + (self.gap.mean if self.gap else 0)

    @cached_property
    def overfit(self) -> Run | None:
        return next((run for run in self.runs.values() if run.overfits), None)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    found: dict[frozenset[Any], tuple[dict[str, Any], list[Run]]] = {}
    data_by_hash: dict[str, dict[str, Any]] = {}
    for run in runs:
        if not run.config:
            continue
        # The tokens decide whether data differs: a moved corpus is the same, an edited one is not.
        digest = run.summary.get("data_hash", "")
        data = {key: value for key, value in run.config.items() if key.startswith("data.")}
        settings = {k: v for k, v in run.config.items() if not k.startswith(NOT_SETTINGS)}
        settings |= layout_of(run)[1] | data_by_hash.setdefault(digest, data)
        settings["data_hash"] = digest
        # A key that is not set is the same as one that a run lacks.
        identity = frozenset(pair for pair in settings.items() if pair[1] is not None)
        found.setdefault(identity, (settings, []))[1].append(run)
    return [Group(settings, tried) for settings, tried in found.values()]


def layout_of(run: Run) -> tuple[Layout | None, dict[str, Any]]:
    keys = (*LAYOUT_KEYS, "model.width")
    return parse_layout(tuple(pair for pair in run.config.items() if pair[0].startswith(keys)))


@cache
def parse_layout(stored: tuple[tuple[str, Any], ...]) -> tuple[Layout | None, dict[str, Any]]:
    """With its settings in standard form, so that two spellings of a layout are one group."""
    try:
        layout = Layout.from_settings(dict(stored))
    except (ModelError, KeyError, TypeError):  # a plugin that is not loaded goes by what is stored
        return None, dict(stored)
    return layout, layout.settings


def differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def is_ladder(groups: Sequence[Group]) -> bool:
    return all(group.first.config.get("study") == "ladder" for group in groups)
