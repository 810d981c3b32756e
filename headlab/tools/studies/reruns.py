"""The commands that add the seeds which would settle a comparison."""

from collections.abc import Sequence
from math import prod
from pathlib import Path

from headlab.wording import command_line, short_path

from .groups import Group
from .plan import MOST_RUNS
from .results import Comparison
from .runs import Run

REPLACED = ("seed", "max_seeds", "out", "resume", "train.stop_after")
IN_EVERY_NAME = ("attn", "layout", "heads", "kv_heads")  # of a run's folder, swept or not
Training = tuple[list[str], Path]  # train.py's arguments, and its out=


def commands(result: Comparison, folders: Sequence[Path], flags: Sequence[str]) -> list[str]:
    """What to train, then how to compare again. Empty when more seeds would not help."""
    counts = {pair: n for pair in result.open_pairs if (n := result.gaps[pair].seeds_needed)}
    groups = [group for group in result.groups if any(group in pair for pair in counts)]
    if result.spoiled or not groups or not all(g.first.summary.get("command") for g in groups):
        return []
    most = MOST_RUNS // sum(len(group.by_lr) for group in result.groups)
    needed, planned = min(most, max(counts.values())), result.plan.max_seeds
    # A study finds its open groups itself, but not for a comparison with flags of its own.
    if planned and not flags:
        unfinished = any(len(group.runs) < planned for group in groups)
        seeds = f"max_seeds={planned if unfinished else needed}"
        trainings = [([*typed(g.first), seeds], g.first.folder.parent) for g in groups]
    else:
        trainings = more_seeds(groups, needed)
    given = [folder.absolute() for folder in folders]
    lines = []
    for words, out in trainings:
        lines.append(command_line("train", *words, f"out={short_path(out)}"))
        if not any(map(out.is_relative_to, given)):
            given.append(out)
    return [*dict.fromkeys(lines), command_line("compare", *map(short_path, given), *flags)]


def more_seeds(groups: Sequence[Group], needed: int) -> list[Training]:
    """For each command that trained these groups, that command narrowed to them."""
    known = [seed for group in groups for seed in group.runs]
    wanted = list(dict.fromkeys([*known, *range(needed)]))[:needed]
    by_command: dict[tuple[Path, str, tuple[str, ...]], list[Run]] = {}
    for group in groups:
        run = group.first
        out = run.folder.parent if in_sweep(run) else Path(f"{run.folder}-seeds")
        # A sweep skips the runs that its own folder holds.
        elsewhere = [seed for seed, other in group.runs.items() if other.folder.parent != out]
        if seeds := sorted(set(wanted) - set(elsewhere)):
            whole = len(seeds) > 12 and seeds[-1] == len(seeds) - 1
            listed = f"range({len(seeds)})" if whole else ",".join(map(str, seeds))
            by_command.setdefault((out, listed, tuple(typed(run))), []).append(run)
    return [
        ([*words, f"seed={listed}"], out)
        for (out, listed, _), runs in by_command.items()
        for words in narrowed(runs)
    ]


def narrowed(runs: Sequence[Run]) -> list[list[str]]:
    """One command if its lists can hold exactly these runs' groups, and else one for each."""
    swept = [run.summary.get("swept") or {} for run in runs]
    ladder = runs[0].config.get("study") == "ladder"  # its steps go by its smallest size: keep all
    keys = [key for key in swept[0] if key in IN_EVERY_NAME or not (ladder or key == "seed")]
    values = {key: dict.fromkeys(own[key] for own in swept if key in own) for key in keys}
    if prod(map(len, values.values())) > len(runs):
        return [words for run in runs for words in narrowed([run])]
    words = [word for word in typed(runs[0]) if word.split("=")[0] not in keys]
    for key, some in values.items():
        listed = ",".join(some)
        # choice() keeps one value a list, and so a part of the folders' names.
        plain = len(some) > 1 or key in IN_EVERY_NAME
        words.append(f"{key}={listed}" if plain else f"{key}=choice({listed})")
    return [words]


def in_sweep(run: Run) -> bool:
    return any(word.startswith(("-m", "--multirun", "study=")) for word in run.summary["command"])


def typed(run: Run) -> list[str]:
    """The run's command as a sweep, without its seeds and its folder."""
    kept = [arg for arg in run.summary["command"] if arg.lstrip("+").split("=")[0] not in REPLACED]
    return kept if in_sweep(run) else ["-m", *kept]
