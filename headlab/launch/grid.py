"""The jobs of a sweep: one for each combination of its lists, each in a folder of its own."""

import math
import re
from functools import cache
from itertools import islice, product
from pathlib import Path

from hydra import compose
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from headlab import migrate
from headlab.errors import UserError
from headlab.files import user_path
from headlab.model import ModelConfig
from headlab.run_folder import MOST_RUNS, RunFolder
from headlab.training.hardware import Hardware, find_cluster, find_hardware
from headlab.training.job import Job
from headlab.training.settings import Flat, is_layout_key

from .command import Command
from .overrides import SWEEP_DEFAULTS, by_key
from .plan import new_folder, output_folder, parse, plan_model, plan_recipe, to_flat

# Keys of the layout whose value a run's folder spells out, as it does for all other lists
SPELLED = ("head_dim", "attn.kind", "attn.latent_dim", "attn.rope_dim")
COUNTS = {  # the least and the most of each
    "max_seeds": (1, MOST_RUNS),
    "first_seed": (0, 2**62),
    "recall_seeds": (0, MOST_RUNS),
    "longer": (1, MOST_RUNS),
}


def plan_sweep(command: Command, config: DictConfig) -> list[Job]:
    if find_cluster():
        raise UserError("a sweep starts its own ranks: run it without torchrun or srun")
    if config.resume:
        raise UserError("resume= takes one run. To resume a sweep, repeat it with its out=")
    out = output_folder(config, "sweep")
    name = f"study-{config.study}" if config.study else "sweep"
    folder = user_path(out).absolute() if out else new_folder(name)
    RunFolder(folder).refuse_overwrite()

    axes = find_axes(migrate.sweep_defaults(folder), command.overrides, config)
    swept = [axis.key_or_group for axis in axes if axis.is_sweep_override()]
    tasks = expand(axes)
    flats = compose_runs(command.config_name, tasks)
    if config.study == "ladder":
        from headlab.tools.studies.study import scale_ladder

        flats = scale_ladder(flats)
    # A cluster's nodes may have devices and files that this machine lacks.
    local = "submitit" not in config.hydra.launcher._target_
    jobs: dict[RunFolder, Job] = {}
    for flat, task in zip(flats, tasks, strict=True):
        job = plan_job(command, folder, flat, task, {k: by_key(task)[k] for k in swept}, local)
        if jobs.setdefault(job.folder, job).settings != job.settings:  # two names, one layout
            raise UserError(
                f"two runs would share {job.folder.path}. Give their inputs other names"
            )
    return list(jobs.values())


def compose_runs(name: str, tasks: list[list[str]]) -> list[Flat]:
    """Composing is slow, so runs that differ only in their seed share it."""
    composed, flats = cache(lambda words: compose(name, list(words))), []
    for task in tasks:
        seeds = [word for word in task if re.fullmatch("seed=[0-9]+", word)]
        config = composed(tuple(word for word in task if word not in seeds))
        config.merge_with_dotlist(seeds)
        flats.append(to_flat(config))
    return flats


def plan_job(
    command: Command, sweep: Path, flat: Flat, task: list[str], swept: dict[str, str], local: bool
) -> Job:
    flat, model, chosen = plan_model(flat, task, local)
    flat["out"] = str(run_folder(sweep, flat, model, swept))
    flat["wandb.group"] = flat["wandb.group"] or sweep.name
    settings = plan_recipe(flat, chosen, command, may_repeat=True)
    hardware = find_hardware(settings, model) if local else Hardware()
    return Job(settings, model, command.typed, task, hardware, local, sweep, swept)


def find_axes(defaults: list[str], overrides: list[str], config: DictConfig) -> list[Override]:
    """Each key's value or list. What is typed replaces a study's own lists and its max_seeds."""
    parsed, preset = parse(overrides), dict(config.hydra.sweeper.get("params") or {})
    keys = {override.key_or_group for override in parsed}
    for override in parsed:
        if override.key_or_group in SWEEP_DEFAULTS and override.is_sweep_override():
            raise UserError(f"{override.key_or_group} is for a whole sweep: give it one value")
    if "seed" in keys or ("seed" in preset and "max_seeds" not in keys):
        config.max_seeds = None
    for key, (least, most) in COUNTS.items():
        count = config[key]
        if count is None and SWEEP_DEFAULTS[key] is None:  # it may be left unset
            continue
        if not (type(count) is int and least <= count <= most):
            raise UserError(f"{key}={count} must be a count from {least} to {most:,}")
    if config.max_seeds:
        preset["seed"] = f"range({config.first_seed},{config.first_seed + config.max_seeds})"
    if "layout" in keys:
        preset = {key: value for key, value in preset.items() if not is_layout_key(key)}
    if keys & {"attn", "attn.kind"}:
        preset.pop("layout", None)
    parsed = parse(defaults + [f"{key}={value}" for key, value in preset.items()]) + parsed
    last = {override.key_or_group: override for override in parsed}
    # A study goes seed by seed, so that one that is cut short has whole pairs.
    return sorted(last.values(), key=lambda o: bool(config.study) and o.key_or_group != "seed")


def expand(axes: list[Override]) -> list[list[str]]:
    """Each run's own overrides."""
    lists = []
    for axis in axes:
        if not axis.is_sweep_override():
            values = [axis.get_value_element_as_str()]
        elif axis.is_discrete_sweep():
            values = list(islice(axis.sweep_string_iterator(), MOST_RUNS + 1))
        else:
            raise UserError(f"{axis.input_line} is not a list of values. Write one: a,b,c")
        lists.append([f"{axis.get_key_element()}={value}" for value in values])
    if not 0 < math.prod(map(len, lists)) <= MOST_RUNS:
        raise UserError(f"a sweep takes from 1 to {MOST_RUNS:,} runs. Split a larger one")
    return [list(task) for task in product(*lists)]


def run_folder(sweep: Path, flat: Flat, model: ModelConfig, values: dict[str, str]) -> Path:
    """Such as gqa-h8-kv2-lr-0.01-seed0."""
    suffix = ""
    for key, value in values.items():
        if key in SPELLED or not (is_layout_key(key) or key == "seed"):
            name = Path(value.strip("'")).name
            suffix += f"-{key.rpartition('.')[2]}-{name}"
    suffix = re.sub(r"[^\w.-]+", "_", f"{suffix}-seed{flat['seed']}")
    folder = sweep / (re.sub(r"[^\w.+-]+", "_", model.name) + suffix)
    return folder if folder.exists() else migrate.renamed_run(sweep, suffix, flat) or folder
