"""From train.py's command line to a call of its `train` for each run."""

import sys

from headlab.errors import lasting_output, terminal
from headlab.training.signals import exit_on_signals

from .command import hydra_session, running_hydra
from .plan import is_sweep, needs_hydra, plan_run, shared_config
from .run import Train, run_job


def launch(train: Train) -> None:
    with terminal(), lasting_output(), exit_on_signals(), hydra_session(sys.argv[1:]) as command:
        config = shared_config(command)
        if is_sweep(command, config):
            from .multirun import run_sweep

            run_sweep(train, command, config)
            return
        job = plan_run(command, config)
        if needs_hydra(config):
            running_hydra().run(
                command.config_name, lambda _: run_job(train, job), command.overrides
            )
        else:
            run_job(train, job)
