"""One process for each device of this machine, started as torchrun starts them.

Lightning's own launcher would run the whole command again, so that in a sweep a rank could pair
up with another run's. Here each process imports train.py, and is handed the one job.
"""

import logging
import os
import signal
import sys
import tempfile
import traceback
from multiprocessing import resource_tracker

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from headlab.errors import UserError, lasting_output, terminal
from headlab.plugins import load_plugins
from headlab.training.job import Job
from headlab.training.signals import exit_by, exit_on_signals, stop_signals
from headlab.wording import short_path

from .run import Train, run_here


def run_ranks(train: Train, job: Job) -> None:
    if os.name == "posix":  # SLURM signals every process, and this helper of Python's must last
        with exit_on_signals():
            for number in stop_signals():
                signal.signal(number, signal.SIG_IGN)
            resource_tracker.ensure_running()
    logging.disable(logging.ERROR)  # the ranks tell their own errors
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # seconds to save after a signal
    try:
        # elastic_launch passes signals on to the ranks, but leaves its handlers in place.
        with exit_on_signals(), tempfile.TemporaryDirectory(prefix="headlab-") as logs:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=job.hardware.devices,
                run_id="headlab",
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",  # any free port
                local_addr="127.0.0.1",
                max_restarts=0,
                logs_specs=DefaultLogsSpecs(logs),
                signals_to_handle=",".join(number.name for number in stop_signals()),
            )
            elastic_launch(config, run_rank)(train, job)
    except SignalException as error:
        exit_by(error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        if (signalled := code - 128 if code > 0 else -code) in stop_signals():
            exit_by(signalled)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed"
        raise UserError(f"rank {rank} of {short_path(job.folder.path)} {how}") from None
    finally:
        logging.disable(logging.NOTSET)


def run_rank(train: Train, job: Job) -> None:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // job.hardware.devices))
    try:
        with terminal(), lasting_output(), exit_on_signals():
            load_plugins()
            run_here(train, job)
    except Exception:
        sys.exit(traceback.format_exc())
