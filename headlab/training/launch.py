"""Around Hydra: check every job before the first starts, name the folder, and close a sweep."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose, initialize_config_module
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from headlab.errors import UserError, is_user_error, terminal
from headlab.wording import IN_CHECKOUT, command_line, offline_hint, short_path

from .overrides import KEYS, explain, literal, quote, register_schema, unknown_key
from .settings import flatten

if TYPE_CHECKING:  # these load torch, which --help must not
    from .job import Job

LAUNCH = "HEADLAB_LAUNCH"  # what a job needs to know of its command; a cluster passes it on
NAMED_ANYWAY = ("attn", "heads", "kv_heads", "seed")  # in the name of each run's folder


def launch(main: Callable[[], None], after_study: Callable[[list[str]], None]) -> None:
    """Call a `hydra.main` function with the command line made ready."""
    with terminal():
        register_schema()
        typed = sys.argv[1:]
        arguments = get_args_parser().parse_intermixed_args(typed)
        flags = [word for word in typed if word not in arguments.overrides]
        study = any(word.startswith("study=") and word != "study=null" for word in typed)
        sweeping = arguments.multirun or study
        overrides = [literal(override, sweeping) for override in arguments.overrides]
        jobs: list[Job] = []
        if not (arguments.help or arguments.hydra_help or arguments.cfg or arguments.info):
            jobs = check(typed, overrides, sweeping)
        sweep = jobs[0].sweep if jobs else None
        if sweep:
            overrides = [word for word in overrides if not word.startswith("out=")]
            overrides.append(f"out={quote(str(sweep))}")
        sys.argv[1:] = [*flags, *overrides]
        os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, to be worded here
        if IN_CHECKOUT:  # so that ranks and a cluster's jobs can import headlab
            paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        failed = False
        try:
            main()
        except UserError:  # a run of a sweep, whose error has been shown
            failed = True
        if sweep:
            close_sweep(jobs, failed, after_study)


def check(typed: list[str], overrides: list[str], sweeping: bool) -> list["Job"]:
    """Every job that the command stands for."""
    parser = OverridesParser.create()
    with hydra_errors(), initialize_config_module("headlab.conf", version_base="1.3"):
        parsed = parser.parse_overrides(overrides)
        for override in parsed:
            key = override.key_or_group
            if key not in KEYS and not key.startswith("hydra"):
                raise UserError(unknown_key(key))
        single = [o.input_line or "" for o in parsed if not (sweeping and o.is_sweep_override())]
        common = compose("config", single, return_hydra_config=True)
        sweeping = sweeping or common.hydra.mode == RunMode.MULTIRUN
        preset = [f"{k}={v}" for k, v in (common.hydra.sweeper.get("params") or {}).items()]
        parsed = parser.parse_overrides(preset if sweeping else []) + parsed
        (tasks,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        configs = [compose("config", task) for task in tasks]
        defaults = plain(compose("config"))

    from .hardware import find_cluster
    from .job import new_folder

    last = {override.key_or_group: override for override in parsed}.values()
    swept = [o.key_or_group for o in last if o.is_sweep_override()] if sweeping else None
    os.environ[LAUNCH] = json.dumps({"command": typed, "swept": swept, "defaults": defaults})
    if sweeping:
        if find_cluster():
            raise UserError("a sweep starts its own ranks: run it without torchrun or srun")
        out = common.out or str(new_folder(f"study-{common.study}" if common.study else "sweep"))
        for config in configs:
            config.out = out.replace("${", "\\${")
    # A cluster's nodes may have devices that this machine lacks.
    here = "submitit" not in common.hydra.launcher._target_
    jobs = [make_job(config, task, here) for config, task in zip(configs, tasks, strict=True)]
    refuse_collisions(jobs)
    return jobs


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(explain(error)) from error


def plain(config: DictConfig) -> dict[str, Any]:
    with hydra_errors():
        nested: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return flatten(nested)


def make_job(config: DictConfig, task: Sequence[str], here: bool = True) -> "Job":
    from .job import plan_job

    launched, flat = json.loads(os.environ[LAUNCH]), plain(config)
    given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in task)}
    chosen = {key for key, value in flat.items() if value != launched["defaults"][key]}
    # Naming a default is a choice too: `optimizer=muon`, or `model=tiny` with all its sizes.
    chosen |= {key for key in flat if key in given or key.removesuffix(".kind") in given}
    chosen |= {key for key in flat if key.partition(".")[0] in {"model", "data"} & given.keys()}
    swept = launched["swept"]
    if swept is not None:
        swept = {key: given[key].strip("'") for key in swept if key not in NAMED_ANYWAY}
    return plan_job(flat, chosen, launched["command"], swept, here)


@contextmanager
def current_job(config: DictConfig) -> Iterator["Job"]:
    """The job that Hydra is running. In a sweep its failure is shown at once; the rest go on."""
    try:
        yield make_job(config, HydraConfig.get().overrides.task)
    except Exception as error:
        if json.loads(os.environ[LAUNCH])["swept"] is None:
            with terminal():  # here, before Hydra adds words of its own
                raise
        text = f"error: {error}" if is_user_error(error) else traceback.format_exc()
        print(f"{text}\n", file=sys.stderr)
        # Hydra keeps the error until the sweep ends, and its frames would keep the run's tensors.
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__cause__ or cause.__context__
        raise UserError(str(error)) from error


def refuse_collisions(jobs: list["Job"]) -> None:
    from .folder import RunFolder
    from .hardware import is_first_rank

    first = jobs[0]
    if first.sweep:
        RunFolder(first.sweep).refuse_overwrite()
    elif is_first_rank() and not first.settings.resume:
        first.folder.refuse_overwrite()
    owners = {job.folder: job for job in jobs}
    for job in jobs:
        if owners[job.folder] != job:
            raise UserError(
                f"two runs would share {job.folder.path}. Give their inputs other names"
            )


def close_sweep(jobs: list["Job"], failed: bool, after_study: Callable[[list[str]], None]) -> None:
    summaries = [job.folder.read_summary() for job in jobs]
    first, finished = jobs[0], sum(summary.get("status") == "finished" for summary in summaries)
    assert first.sweep
    folder = short_path(first.sweep)
    if first.settings.study and finished:
        after_study([folder, *(["--wandb"] if first.settings.wandb.mode != "disabled" else [])])
    else:
        for job, summary in zip(jobs, summaries, strict=True):
            done = summary.get("status") == "finished"
            result = f"{summary['val_loss']:.4f}" if done else summary.get("status", "not started")
            print(f"{result:>12}  {job.folder.path.name}")
    if any(first.sweep.glob("*/wandb/offline-run-*")):
        print(offline_hint(first.sweep, "*/wandb"))
    if finished and not first.settings.study:
        print(f"Next: {command_line('compare', folder)}")
    if failed:
        raise UserError(f"{len(jobs) - finished} of {len(jobs)} runs did not finish; see above")
