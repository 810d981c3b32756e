"""train.py's command line: check every job before the first starts, and run them."""

import argparse
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

from headlab.errors import lasting_output, terminal

from .compose import Command, hydra_errors, hydra_session, needs_hydra, plan_jobs
from .overrides import register_schema

if TYPE_CHECKING:  # it loads torch, which --help must not
    from headlab.training.job import Job

    from .study import OpenRuns

Train = Callable[["Job"], object]


def launch(train: Train, open_runs: "OpenRuns", after_study: Callable[[list[str]], None]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    args, other_flags = parser.parse_known_intermixed_args()
    command = Command(
        sys.argv[1:], args.overrides, args.multirun, args.config_dir, args.config_name
    )
    with terminal():
        if other_flags:  # --help, --info and the like
            register_schema()
            return hydra.main("pkg://headlab.conf", "config", "1.3")(refuse_flags)()  # type: ignore[no-any-return]
        with lasting_output(), hydra_session(command) as command:
            if args.cfg and not args.multirun:
                with hydra_errors():
                    shown = args.cfg, args.package, args.resolve
                    return running_hydra().show_cfg(command.config_name, command.overrides, *shown)  # type: ignore[no-any-return]
            with quick_imports():
                from .ranks import run_job  # torch
            jobs, config = plan_jobs(command)
            if args.cfg:
                return print(*(" ".join(job.overrides) for job in jobs), sep="\n")
            if jobs[0].sweep:
                from .sweep import close_sweep, is_study, run_sweep

                ok = run_sweep(train, jobs, config, open_runs)
                close_sweep(jobs, ok, after_study if is_study(config) else None)
            elif needs_hydra(config):
                running_hydra().run(
                    command.config_name, lambda _: run_job(train, jobs[0]), command.overrides
                )
            else:
                run_job(train, jobs[0])


def refuse_flags(config: DictConfig) -> None:
    sys.exit("error: headlab does not run with that flag of Hydra's")


def running_hydra() -> Any:
    return GlobalHydra.instance().hydra


@contextmanager
def quick_imports() -> Iterator[None]:
    """Large imports make many objects and no garbage, so the collector sits them out."""
    enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + 100:
            gc.freeze()
        if enabled:
            gc.enable()
