"""Train, load and generate from a notebook or another program. docs/extending.md has examples."""

import signal
from collections.abc import Sequence
from typing import Any

from headlab.checkpoint import load
from headlab.completion import Completions
from headlab.data import Tokenizer
from headlab.errors import UserError
from headlab.model import GPT, Sampling

__all__ = ["generate", "load", "train"]


def train(
    overrides: list[str], *, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()
) -> dict[str, Any]:
    """One run in this process, with train.py's arguments and your Lightning callbacks and loggers.

    Returns what summary.json holds, and the run's folder as `out`. A mistake raises a ValueError.
    """
    import torch

    from headlab import train as script
    from headlab.devices import cuda_cards
    from headlab.launch.command import hydra_session
    from headlab.launch.plan import is_sweep, plan_run, shared_config
    from headlab.launch.run import run_job

    if isinstance(overrides, str):
        raise UserError(f"give the settings as a list, such as {overrides.split()}")
    with hydra_session(list(overrides)) as command:
        config = shared_config(command)
        if is_sweep(command, config):
            raise UserError("this call trains one run. Loop over it, or use train.py for a study")
        job = plan_run(command, config, in_process=True)
    try:
        with torch.random.fork_rng(range(cuda_cards())), torch.enable_grad():
            summary = run_job(lambda job: script.train(job, callbacks, loggers), job)
        return {**summary, "out": job.settings.out}
    except SystemExit as stopped:  # a notebook's stop button must not end its kernel
        if stopped.code == 128 + signal.SIGINT or isinstance(
            stopped.__context__, KeyboardInterrupt
        ):
            raise KeyboardInterrupt from None
        raise


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    max_new_tokens: int = 256,
    temperature: float = 0.8,
    top_k: int = 40,
    top_p: float = 1.0,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    chat: bool = False,
) -> str:
    """The text that follows `prompt`, as sample.py gives it, on the device that the model is on."""
    sampling = Sampling(temperature, top_k, top_p, seed)
    stops, was_training = [stop] if isinstance(stop, str) else stop, model.training
    try:
        made = Completions(
            model.eval(), tokenizer, [prompt], max_new_tokens, sampling, stops=stops, chat=chat
        )
        return "".join(piece for _, piece in made)
    finally:
        model.train(was_training)
