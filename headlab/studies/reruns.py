"""The commands that add the seeds which would settle a comparison."""

from collections.abc import Sequence
from itertools import count, islice
from pathlib import Path

from headlab.wording import command_line, short_path

from .comparison import Comparison
from .runs import Run

MULTIRUN = ("-m", "--multirun")


def commands(result: Comparison, folders: Sequence[Path], flags: Sequence[str]) -> list[str]:
    """What to train, then how to compare again. Empty when no seeds are needed."""
    rows = [row for row in result.rows if row.seeds_needed]
    if not rows:
        return []
    groups = [row.group for row in (result.baseline, *rows)]
    # Seeds that some group has come first, the baseline's before all: those runs exist already.
    known = dict.fromkeys(seed for group in groups for seed in group.runs)
    fresh = (seed for seed in count() if seed not in known)
    needed = max(row.seeds_needed or 0 for row in rows)
    target = [*known, *islice(fresh, max(0, needed - len(known)))][:needed]

    jobs: dict[Path, tuple[Run, set[int]]] = {}  # by `out`
    for group in groups:
        runs = [run for run in group.runs.values() if run.summary.get("command")]
        missing = set(target) - group.runs.keys()
        if missing and not runs:
            return []
        if missing:
            run = next(filter(in_sweep, runs), runs[0])
            out = run.folder.parent if in_sweep(run) else Path(f"{run.folder}-seeds")
            done = {seed for seed, other in group.runs.items() if other.folder.parent == out}
            jobs.setdefault(out, (run, set()))[1].update(missing, done)

    lines = [train_command(run, seeds, out) for out, (run, seeds) in jobs.items()]
    given = [folder.absolute() for folder in folders]
    given += [out for out in jobs if not any(out.is_relative_to(folder) for folder in given)]
    return [*lines, command_line("compare", *map(short_path, given), *flags)]


def in_sweep(run: Run) -> bool:
    return any(word in MULTIRUN or word.startswith("study=") for word in run.summary["command"])


def train_command(run: Run, seeds: set[int], out: Path) -> str:
    replaced = ("seed", "out", "resume", "train.stop_after")
    typed = [arg for arg in run.summary["command"] if arg.lstrip("+").split("=")[0] not in replaced]
    listed = ",".join(map(str, sorted(seeds)))
    if len(seeds) > 12 and seeds == set(range(len(seeds))):
        listed = f"range({len(seeds)})"
    flag = [] if in_sweep(run) else ["-m"]
    return command_line("train", *flag, *typed, f"seed={listed}", f"out={short_path(out)}")
