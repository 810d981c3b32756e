"""Run one job, in this process or in one for each device."""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stderr
from math import ceil
from typing import Any

import torch

from headlab.errors import UserError
from headlab.model import keep_freed_memory
from headlab.native.training import training_kernels
from headlab.training.hardware import find_cluster, is_first_rank
from headlab.training.job import Job

Train = Callable[[Job], Any]  # train.py's function
NOT_OUR_CASE = "does not have many workers|LeafSpec|but not used|and overriding|Setting `Trainer"
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # the CPU and MPS have no class for it


def run_job(train: Train, job: Job) -> Any:
    with job.folder.lock() if is_first_rank() else nullcontext():
        if is_first_rank() and not job.may_resume:
            job.folder.refuse_overwrite()  # under the lock: no other process can write there
        if job.hardware.ranks == 1 or find_cluster():
            return run_here(train, job)
        from .ranks import run_ranks

        return run_ranks(train, job)


def run_here(train: Train, job: Job) -> Any:
    """It puts back what it sets for the whole process, which may be a notebook's."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", f"(?s).*({NOT_OUR_CASE})")
        for log in map(logging.getLogger, ["lightning.pytorch", "lightning.fabric"]):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.WARNING)
        stack.enter_context(redirect_stderr(sys.stderr if is_first_rank() else io.StringIO()))
        if job.hardware.accelerator == "cuda":
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")  # TF32
        elif job.hardware.accelerator == "cpu" and not job.settings.compile:
            stack.enter_context(training_kernels())
        keep_freed_memory()
        try:
            return train(job)
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY):
                from .advice import out_of_memory

                rows = ceil(job.settings.train.batch_size / job.hardware.pieces)
                raise UserError(out_of_memory(rows)) from error
            raise
