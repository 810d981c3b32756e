"""The commands that add the seeds which would settle a comparison."""

from pathlib import Path

from headlab.run_folder import MOST_RUNS
from headlab.wording import command_line, short_path

from .comparison import Comparison
from .plan import LONGER
from .runs import Run

REPLACED = ("seed", "max_seeds", "out", "resume", "train.stop_after")
IN_EVERY_NAME = ("attn", "layout", "heads", "kv_heads")  # of a run's folder, swept or not


def commands(result: Comparison, folders: list[Path], flags: list[str]) -> list[str]:
    """What to train, then how to compare again. Empty when more seeds would not help."""
    counts = {pair: n for pair in result.open_pairs if (n := result.gaps[pair].seeds_needed)}
    groups = [group for group in result.groups if any(group in pair for pair in counts)]
    if result.spoiled or not groups or not all(repeatable(group.first) for group in groups):
        return []
    most = MOST_RUNS // sum(len(group.by_lr) for group in result.groups)
    needed, planned = min(most, max(counts.values())), result.plan.max_seeds
    if planned and all(len(group.runs) >= planned for group in groups):
        planned = needed
    known = [seed for group in groups for seed in group.runs]
    wanted = list(dict.fromkeys([*known, *range(min(known), min(known) + needed)]))[:needed]

    lines, given = [], [folder.absolute() for folder in folders]
    for group in groups:
        run = group.first
        out = run.folder.parent if in_sweep(run) else Path(f"{run.folder}-seeds")
        # A sweep skips the runs that its own folder holds, and knows nothing of the others.
        elsewhere = [seed for seed, other in group.runs.items() if other.folder.parent != out]
        seeds = sorted(set(wanted) - set(elsewhere))
        # A study finds its open groups itself, but not for a comparison with flags of its own.
        if planned and not flags:
            words = [*typed(run), f"max_seeds={planned}"]
        elif seeds:
            whole = 12 < len(seeds) == seeds[-1] + 1 - seeds[0]
            listed = f"range({seeds[0]},{seeds[-1] + 1})" if whole else ",".join(map(str, seeds))
            words = [*narrowed(run), f"seed={listed}"]
        else:
            continue
        lines.append(command_line("train", *words, f"out={short_path(out)}"))
        if not any(map(out.is_relative_to, given)):
            given.append(out)
    return [*dict.fromkeys(lines), command_line("compare", *map(short_path, given), *flags)]


def repeatable(run: Run) -> bool:
    """A study's longer runs store the study's command, which would train short ones."""
    return bool(run.summary.get("command")) and run.folder.parent.name != LONGER


def narrowed(run: Run) -> list[str]:
    """The run's command, with its own value in place of each list."""
    words = [word for word in typed(run) if not word.startswith("baseline=")]  # study.json has it
    for key, value in (run.summary.get("swept") or {}).items():
        # A ladder keeps all its sizes, since its steps go by the smallest.
        if key in IN_EVERY_NAME or not (run.study == "ladder" or key == "seed"):
            words = [word for word in words if word.split("=")[0] != key]
            # choice() makes a list of one value, which stays a part of the folders' names.
            words.append(f"{key}={value}" if key in IN_EVERY_NAME else f"{key}=choice({value})")
    return words


def in_sweep(run: Run) -> bool:
    return any(word.startswith(("-m", "--multirun", "study=")) for word in run.summary["command"])


def typed(run: Run) -> list[str]:
    """The run's command as a sweep, without its seeds and its folder."""
    kept = [arg for arg in run.summary["command"] if arg.lstrip("+").split("=")[0] not in REPLACED]
    return kept if in_sweep(run) else ["-m", *kept]
