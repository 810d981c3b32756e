"""Training tokens per CPU-second at the studies' sizes, beside this machine's matrix rate.

python -m benchmarks.training
python -m benchmarks.training --models tiny --layouts gqa mla -- model.context=512

The steps are train.py's own, on one thread as in a study, without start-up or validation.
"""

import argparse
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from statistics import median
from typing import Any

import torch
from lightning.pytorch import Callback

from headlab import api
from headlab.tools.tables import format_table

LAYOUTS = ["gqa", "mha", "mqa", "mla", "gqa-window32", "gqa-conv4", "gqa-sink", "delta+gqa"]
LAYOUTS += ["1xdelta"]
WARM_UP = 3  # steps
COMMON = ["match=params", "trainer.accelerator=cpu", "wandb.mode=disabled"]
COMMON += ["train.eval_every=9999", "train.save_every=9999"]
COMMON += ["data.val_fraction=0.001", "data.allow_overlap=true"]  # no loss is read


class Clock(Callback):
    """CPU time as each batch begins, so that a difference holds all of the loop's work."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.process_time())


def rates(steps: int, *overrides: str) -> tuple[float, float]:
    """Tokens and model FLOPs per CPU-second."""
    clock, length = Clock(), f"train.steps={WARM_UP + steps + 1}"
    with tempfile.TemporaryDirectory() as out, redirect_stdout(StringIO()):
        summary = api.train([*COMMON, *overrides, length, f"out={out}"], callbacks=[clock])
    starts = clock.times[:: len(clock.times) // summary["steps"]]  # the first micro-batch of each
    seconds = (starts[-1] - starts[WARM_UP]) / steps
    tokens = summary["tokens"] / summary["steps"] / seconds
    return tokens, 3 * tokens * summary["flops_per_token"]


def matrix_rate(side: int = 1024) -> float:
    """FLOPs per CPU-second of `torch.mm`, at its best."""
    matrix, seconds = torch.randn(side, side), []
    for _ in range(8):
        began = time.process_time()
        torch.mm(matrix, matrix)
        seconds.append(time.process_time() - began)
    return 2 * side**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["micro", "tiny"])
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, help="the first is the baseline")
    parser.add_argument("--steps", type=int, default=10, help="timed, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="for train.py")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for model in args.models:
        settings = f"model={model}", *args.overrides
        # The layouts take turns, so that a machine's drift falls on all of them.
        turns = [
            [rates(args.steps, *settings, f"layout={name}") for name in args.layouts]
            for _ in range(args.rounds)
        ]
        tokens = [median(rate for rate, _ in runs) for runs in zip(*turns, strict=True)]
        flops = [median(rate for _, rate in runs) for runs in zip(*turns, strict=True)]
        limit = matrix_rate()
        table = {
            "Layout": args.layouts,
            "Tokens per CPU-second": [f"{rate:,.0f}" for rate in tokens],
            f"Step time over {args.layouts[0]}'s": [f"{tokens[0] / rate:.2f}" for rate in tokens],
            "GFLOP/s": [f"{rate / 1e9:.1f}" for rate in flops],
            "Of the matrix rate": [f"{rate / limit:.0%}" for rate in flops],
        }
        print(f"model={model}. A large matrix product runs at {limit / 1e9:.0f} GFLOP/s.\n")
        print(format_table(table), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
