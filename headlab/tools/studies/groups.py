"""Runs that differ in seed alone form a group, named by what sets it apart."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from statistics import fmean
from typing import Any

from headlab.errors import UserError
from headlab.layouts import LETTERS, is_layout_key, layout_name

from .runs import Run

# Where the key on the right differs, it accounts for the keys that begin as on the left.
FOLLOWS = (
    ("model.", "model.name"),
    ("model.mlp_width", "model.width"),
    ("data.", "data.name"),
    ("tokenizer.", "tokenizer.kind"),
    ("optimizer.", "optimizer.kind"),
    ("train.warmup_steps", "train.steps"),
    ("train.lr", "optimizer.kind"),
    ("train.lr", "model.width"),
)


@dataclass(eq=False)
class Group:
    settings: dict[str, Any]
    by_lr: dict[float, dict[int, Run]] = field(default_factory=dict)  # then by seed
    unfinished: list[Run] = field(default_factory=list)
    lr: float = 0.0  # the best of `by_lr`
    name: str = ""

    @property
    def runs(self) -> dict[int, Run]:
        return dict(sorted(self.by_lr[self.lr].items()))

    @property
    def first(self) -> Run:
        return next(iter(self.runs.values()))

    @property
    def kind(self) -> str:
        return str(self.settings.get("attn.kind"))

    @property
    def size(self) -> tuple[int, int]:
        return self.settings.get("model.width") or 0, self.settings.get("model.layers") or 0

    @property
    def in_ladder(self) -> bool:
        return self.first.config.get("study") == "ladder"

    def values(self, key: str) -> dict[int, float]:
        """A figure of summary.json, for each seed that has it."""
        found = {seed: run.summary.get(key) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if isinstance(value, int | float)}

    def loss_by_lr(self) -> dict[float, float]:
        """Over the seeds that all rates share, so that a lucky seed favours none of them."""
        shared = set.intersection(*map(set, self.by_lr.values()))
        return {
            lr: fmean(runs[seed].summary["val_loss"] for seed in shared or runs)
            for lr, runs in sorted(self.by_lr.items())
        }


def group_runs(runs: Sequence[Run]) -> tuple[list[Group], list[Run]]:
    """The groups, each at its best learning rate, and the runs that count in none of them."""
    found: dict[frozenset[tuple[str, Any]], Group] = {}
    left_out = []
    readable = [run for run in runs if run.config]
    for run, settings in zip(readable, comparable_settings(readable), strict=True):
        # A key that an older run lacks is the same as one that is not set.
        key = frozenset(pair for pair in settings.items() if pair[1] is not None)
        group = found.setdefault(key, Group(settings))
        if run.problem:
            group.unfinished.append(run)
        elif (kept := group.by_lr.setdefault(run.lr, {}).setdefault(run.seed, run)) is not run:
            left_out.append(replace(run, problem=f"the same settings and seed as {kept}"))
    groups = [group for group in found.values() if group.by_lr]
    for group in groups:
        losses = group.loss_by_lr()
        group.lr = min(losses, key=losses.__getitem__)
        group.settings["train.lr"] = group.lr
    return groups, [run for run in runs if run.problem] + left_out


def comparable_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """The tokens decide whether data differs: a moved corpus is the same, an edited one is not."""
    described: dict[str, dict[str, Any]] = {}  # the data settings first seen with each hash
    digests: dict[str, set[str]] = {}  # the hashes seen with each description of the data
    found = []
    for run in runs:
        settings = run.settings
        data = {key: settings.pop(key) for key in list(settings) if key.startswith("data.")}
        source = repr((data, run.section("tokenizer"), settings.get("init")))
        if digest := run.summary.get("data_hash"):
            data = described.setdefault(digest, data)
            digests.setdefault(source, set()).add(digest)
        found.append(settings | data)
    if any(len(seen) > 1 for seen in digests.values()):
        for run, settings in zip(runs, found, strict=True):
            settings["data_hash"] = run.summary.get("data_hash")
    return found


def split_by_lr(group: Group) -> list[Group]:
    """With nothing else to compare, the learning rates themselves are the groups."""
    return [
        Group(
            group.settings | {"train.lr": lr},
            {lr: runs},
            [run for run in group.unfinished if run.lr == lr],
            lr,
        )
        for lr, runs in group.by_lr.items()
    ]


def differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def name_and_sort(groups: Sequence[Group]) -> list[Group]:
    keys = differing(groups)
    others = [key for key in keys if not is_layout_key(key) and not follows(key, keys, groups)]
    ladder = all(group.in_ladder for group in groups)
    others = [key for key in others if not (ladder and key == "train.steps")]  # it follows the size
    with_heads = not others or len({head_name(group, groups) for group in groups}) > 1
    for shorten in (True, False):  # two paths can end alike
        for group in groups:
            words = [head_name(group, groups)] if with_heads else []
            words += [word(key, group.settings.get(key), others, shorten) for key in others]
            group.name = " ".join(words)
        if len({group.name for group in groups}) == len(groups):
            break
    else:
        for group in groups:
            group.name = " ".join(word(key, group.settings.get(key), keys, False) for key in keys)
    kinds = {"mha": 0, "gqa": 1, "mqa": 2, "mla": 3}
    ordered = ["attn.kind", *LETTERS, *filter(is_layout_key, keys), *others]
    found = sorted(
        groups,
        key=lambda g: (kinds.get(g.kind, 4), [natural(g.settings.get(key)) for key in ordered]),
    )
    return sorted(found, key=lambda group: group.size) if ladder else found


def follows(key: str, keys: Sequence[str], groups: Sequence[Group]) -> bool:
    def count(*names: str) -> int:
        return len({tuple(group.settings.get(name) for name in names) for group in groups})

    leaders = [to for start, to in FOLLOWS if key.startswith(start) and key != to and to in keys]
    return any(count(leader, key) == count(leader) for leader in leaders)


def head_name(group: Group, groups: Sequence[Group]) -> str:
    """As in gqa-h8-kv2-d32, less what all groups share and what follows from the rest."""
    own, every = group.settings, [other.settings for other in groups]
    keys = differing(groups)
    derived = (s.get("head_dim", 0) * s.get("heads", 0) == s.get("model.width") for s in every)
    sizes = ("attn.kind", "heads", "kv_heads", "head_dim")
    alike = [g for g in groups if all(g.settings.get(key) == own.get(key) for key in sizes)]
    unusual = group.kind == "mla" and "-c" in str(group.first.summary.get("head_config"))
    told = {
        "kv_heads": group.kind not in ("mha", "mqa"),
        "head_dim": "head_dim" in keys and not all(derived),
        **{key: unusual or key in differing(alike) for key in ("attn.latent_dim", "attn.rope_dim")},
        "attn.kind": False,
    }
    spelled = [key for key in own if is_layout_key(key) and told.get(key, key in keys)]
    return layout_name(group.kind, {key: own[key] for key in spelled if own[key] is not None})


def word(key: str, value: Any, keys: Sequence[str], shorten: bool) -> str:
    section, _, last = key.rpartition(".")
    if last in ("name", "kind"):
        key = section
    elif Counter(other.rpartition(".")[2] for other in keys)[last] == 1:
        key = last
    if shorten and isinstance(value, str) and PurePath(value).is_absolute():
        value = PurePath(value).name
    return f"{key}={'none' if value is None else value}"


def natural(value: Any) -> list[tuple[float, str]]:
    """A sort key that puts 2 before 16, in numbers and in names."""
    if isinstance(value, int | float):
        return [(value, "")]
    pieces = re.findall(r"([0-9]+)|([^0-9]+)", "" if value is None else str(value))
    return [(int(digits or 0), text) for digits, text in pieces]


def choose_baseline(groups: Sequence[Group], wanted: str | None) -> Group:
    """`wanted` is a group's name, or words that fit one group alone, such as gqa or heads=8."""
    if wanted is None:
        return groups[0]  # MHA sorts first
    words = set(wanted.lower().split())
    found = [group for group in groups if group.name == wanted]
    found = found or [group for group in groups if words <= aliases(group)]
    if len(found) != 1:
        cause = "fits several groups" if found else "fits no group"
        names = ", ".join(repr(group.name) for group in found or groups)
        raise UserError(f"--baseline {wanted!r} {cause}. Choose one of {names}")
    return found[0]


def aliases(group: Group) -> set[str]:
    names = {group.kind, f"attn={group.kind}", str(group.first.summary.get("head_config"))}
    names |= {*group.name.split(), *(f"{key}={value}" for key, value in group.settings.items())}
    return {name.lower() for name in names}
