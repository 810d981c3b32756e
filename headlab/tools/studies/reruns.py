"""The commands that add the seeds which would settle a comparison."""

from collections.abc import Sequence
from itertools import count, islice
from math import prod
from pathlib import Path

from headlab.tools.study_plan import MOST_RUNS
from headlab.wording import command_line, short_path

from .rows import Comparison, Row
from .runs import Run
from .statistics import seeds_needed

MULTIRUN = ("-m", "--multirun")
REPLACED = ("seed", "max_seeds", "out", "resume", "train.stop_after")
IN_EVERY_NAME = ("attn", "layout", "heads", "kv_heads")  # of a run's folder, swept or not


def commands(result: Comparison, folders: Sequence[Path], flags: Sequence[str]) -> list[str]:
    """What to train, then how to compare again. Empty when no seeds are needed."""
    counts = {pair: seeds_needed(result.gaps[pair], result.margin) for pair in result.open_pairs}
    if not (pairs := [pair for pair, seeds in counts.items() if seeds]):
        return []
    most = MOST_RUNS // sum(len(row.group.by_lr) for row in result.rows)
    needed = min(most, max(counts[pair] or 0 for pair in pairs))
    rows = [*dict.fromkeys([*(base for _, base in pairs), *(row for row, _ in pairs)])]
    # With flags of its own, this is not the comparison that the study would go by.
    planned = result.plan.looks and not flags
    jobs = more_looks(result, rows, needed) if planned else more_seeds(rows, needed)
    if not jobs:
        return []
    given = [folder.absolute() for folder in folders]
    outs = dict.fromkeys(out for _, out in jobs)
    given += [out for out in outs if not any(out.is_relative_to(folder) for folder in given)]
    lines = [command_line("train", *words, f"out={short_path(out)}") for words, out in jobs]
    return [*dict.fromkeys(lines), command_line("compare", *map(short_path, given), *flags)]


def more_looks(
    result: Comparison, rows: Sequence[Row], needed: int
) -> list[tuple[list[str], Path]]:
    """The study's own command, which finds the open groups itself."""
    most = result.plan.looks[-1]
    if min(len(row.group.runs) for row in rows) >= most:  # otherwise it has yet to finish
        if needed <= most:
            return []
        most = needed
    runs = [row.group.first for row in rows if row.group.first.summary.get("command")]
    return [([*kept(run), f"max_seeds={most}"], run.folder.parent) for run in runs]


def more_seeds(rows: Sequence[Row], needed: int) -> list[tuple[list[str], Path]]:
    """For each command that trained these groups, that command narrowed to them."""
    # Seeds that some group has come first, the baseline's before all: those runs exist already.
    known = dict.fromkeys(seed for row in rows for seed in row.group.runs)
    fresh = (seed for seed in count() if seed not in known)
    target = [*known, *islice(fresh, max(0, needed - len(known)))][:needed]

    jobs: dict[tuple[Path, tuple[str, ...]], tuple[list[Run], set[int]]] = {}
    for group in (row.group for row in rows):
        runs = [run for run in group.runs.values() if run.summary.get("command")]
        missing = set(target) - group.runs.keys()
        if missing and not runs:
            return []
        if missing:
            run = next(filter(in_sweep, runs), runs[0])
            out = run.folder.parent if in_sweep(run) else Path(f"{run.folder}-seeds")
            members, seeds = jobs.setdefault((out, tuple(kept(run))), ([], set()))
            members.append(run)
            seeds |= missing | {s for s, other in group.runs.items() if other.folder.parent == out}
    return [
        ([*words, f"seed={listed(seeds)}"], out)
        for (out, _), (members, seeds) in jobs.items()
        for words in narrowed(members)
    ]


def narrowed(runs: Sequence[Run]) -> list[list[str]]:
    """One command if its lists can hold exactly these runs' groups, and else one for each."""
    own = [run.summary.get("swept") or {} for run in runs]
    if runs[0].config.get("study") == "ladder":  # its steps go by the smallest size in the command
        own = [{key: v for key, v in swept.items() if key in IN_EVERY_NAME} for swept in own]
    values = {
        key: list(dict.fromkeys(swept[key] for swept in own if key in swept))
        for key in own[0]
        if key != "seed"
    }
    if len(runs) > 1 and prod(map(len, values.values())) > len(runs):
        return [words for run in runs for words in narrowed([run])]
    # choice() keeps one value a list, and so a part of the folders' names.
    lists = [
        f"{key}={','.join(some)}"
        if some[1:] or key in IN_EVERY_NAME
        else f"{key}=choice({some[0]})"
        for key, some in values.items()
    ]
    return [[*(word for word in kept(runs[0]) if word.split("=")[0] not in values), *lists]]


def in_sweep(run: Run) -> bool:
    return any(word in MULTIRUN or word.startswith("study=") for word in run.summary["command"])


def kept(run: Run) -> list[str]:
    typed = [arg for arg in run.summary["command"] if arg.lstrip("+").split("=")[0] not in REPLACED]
    return typed if in_sweep(run) else ["-m", *typed]


def listed(seeds: set[int]) -> str:
    whole = len(seeds) > 12 and seeds == set(range(len(seeds)))
    return f"range({len(seeds)})" if whole else ",".join(map(str, sorted(seeds)))
