"""How long a study can take on this machine, and the settings that fit it to a time."""

import math
import time
from statistics import fmean
from typing import Any

import torch
from hydra import compose

from headlab import devices
from headlab.launch.command import hydra_session
from headlab.launch.workers import cores
from headlab.model import GPT, Layout, ModelConfig, keep_freed_memory
from headlab.model.matching import match_mha_parameters
from headlab.native.training import training_kernels
from headlab.tools.target import RECALL_CONTEXT, Size
from headlab.training.optimizer import MuonAdamW

MINUTES = 30  # unless another time is asked for, a longer study is cut to this
START_SECONDS = 60  # of a study: starting its workers, and measuring the models at the end
RUN_STEPS = 30  # a run's start, saving and last validation take as long as this many steps
OVERHEAD = 1.1  # of a step in a run, which is also logged and validated, beside other runs
LONGER_RUNS = 6
STEPS = range(50, 2001, 25)  # more would read the default text over and over
# Seeds settle a study, so only runs of under SHORT steps get fewer than usual.
SHORT, LEAST_SEEDS, MOST_SEEDS = 200, 5, 12


@training_kernels()
def step_seconds(config: ModelConfig, study: Any) -> float:
    """The best of a few training steps, on one core or one GPU."""
    device, threads = devices.choose_device(config=config), torch.get_num_threads()
    model = GPT(match_mha_parameters(config), 0).to(device)
    optimizer = MuonAdamW(model, study.optimizer)
    ids = torch.randint(config.vocab_size, (study.train.batch_size, config.context), device=device)
    times = []
    keep_freed_memory()  # as a run does
    torch.set_num_threads(1)
    for _ in range(3):
        start = time.perf_counter()
        loss = model(ids, targets=ids)[0]
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    torch.set_num_threads(threads)
    return min(times)


def fit_time(small: Size, layouts: list[Layout], asked: int | None) -> tuple[list[str], int, int]:
    """The overrides and minutes of the largest study that fits, or else of the least.

    Last come the minutes of the study as conf/study/budget.yaml has it.
    """
    with hydra_session([]):
        study, recall = (compose("config", [word]) for word in ("study=budget", "data=recall"))
    shape = study.tokenizer.vocab_size, small.context, small.layers
    seconds = [step_seconds(ModelConfig(*shape, **vars(layout)), study) for layout in layouts]
    workers, usual = devices.cuda_cards() or cores(), study.train.steps

    def seeds(steps: int) -> int:
        return MOST_SEEDS if steps > usual else study.max_seeds if steps >= SHORT else LEAST_SEEDS

    def stage(runs: int, steps: int, each: float) -> float:
        return math.ceil(runs / workers) * (steps + RUN_STEPS) * each * OVERHEAD

    def minutes(steps: int) -> int:
        """If no gap is settled early, and the slowest layout is trained for longer."""
        longer, each = study.longer * steps, fmean(seconds)
        recall_steps = min(recall.train.steps, longer)
        recall_share = recall.train.batch_size / study.train.batch_size
        recall_share *= min(1, RECALL_CONTEXT / small.context)
        total = START_SECONDS + stage(len(layouts) * seeds(steps), steps, each)
        total += stage(len(layouts) * study.recall_seeds, recall_steps, each * recall_share)
        return math.ceil((total + stage(LONGER_RUNS, longer, max(seconds))) / 60)

    fitting = [n for n in STEPS if minutes(n) <= (asked or MINUTES) and (asked or n <= usual)]
    steps = max(fitting, default=STEPS[0])
    sized = [f"max_seeds={seeds(steps)}", f"train.steps={steps}"] if steps != usual else []
    return sized, minutes(steps), minutes(usual)
