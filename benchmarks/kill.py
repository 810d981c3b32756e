"""Kill a run at random steps, repeat its command each time, and compare with an unbroken run.

A kill is SIGKILL to the run alone, or SIGKILL or SIGTERM to all its processes, W&B's among them.

python -m benchmarks.kill
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SETTINGS = (
    "model.layers=2 model.width=64 model.context=32 model.dropout=0.1 data.max_tokens=30000 "
    "train.batch_size=8 train.micro_batch_size=4 train.save_every=3 train.eval_every=10 "
    "train.eval_tokens=1024 train.log_every=1 wandb.mode=offline on_existing=resume"
)


KILLS = [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGTERM, True)]
STEPS_PER_KILL = 60


def start(*overrides: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(ROOT / "train.py"), *overrides]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        sys.exit("a run failed")


def losses(folder: Path) -> list[list[str]]:
    """Each row up to its timings."""
    return [line.split(",")[:7] for line in (folder / "metrics.csv").read_text().splitlines()]


def process_tree(pid: int) -> list[int]:
    """A process and all that it started, on Linux."""
    children: list[str] = []
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # a thread that has just ended
            children += file.read_text().split()
    return [pid, *(found for child in children for found in process_tree(int(child)))]


def kill_at(step: int, process: subprocess.Popen[bytes], folder: Path, rng: random.Random) -> str:
    """Returns how it went, in words."""
    began, partial = time.time(), folder / ".last.ckpt.partial"

    def wait_until(happened: Callable[[], bool], pause: float) -> None:
        while process.poll() is None:
            with suppress(FileNotFoundError):
                if happened():
                    return
            time.sleep(pause)
        sys.exit("the run ended before it could be killed")

    wait_until(lambda: (folder / "metrics.csv").stat().st_mtime > began, 0.01)
    first = len(losses(folder))
    wait_until(lambda: len(losses(folder)) > max(step, first), 0.01)
    number, whole_tree = rng.choice(KILLS)
    targets = process_tree(process.pid) if whole_tree else [process.pid]
    if rng.random() < 0.5:  # aim at a save, which chance alone would seldom hit
        began = time.time()
        wait_until(lambda: partial.stat().st_mtime > began, 0.0002)
    for pid in targets:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    if process.wait() != (143 if number == signal.SIGTERM else -signal.SIGKILL):
        sys.exit(f"{number.name} gave exit code {process.returncode}")
    torn = partial.exists() and partial.stat().st_mtime > began
    return f"{number.name} to {len(targets)} process(es)" + ", during a save" * torn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings = [*SETTINGS.split(), f"train.steps={STEPS_PER_KILL * (args.kills + 1)}"]
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        finish(start(*settings, f"out={whole}"))
        for kill in range(args.kills):  # one in each stretch of the run
            step = STEPS_PER_KILL * kill + rng.randrange(STEPS_PER_KILL)
            how = kill_at(step, start(*settings, f"out={broken}"), broken, rng)
            print(f"after {len(losses(broken)) - 1} steps: {how}", flush=True)
        finish(start(*settings, f"out={broken}"))
        a, b = (torch.load(run / "last.ckpt", weights_only=True) for run in (whole, broken))
        torch.testing.assert_close(a["weights"], b["weights"], atol=0, rtol=0)
        if losses(whole) != losses(broken):
            sys.exit("the metrics differ")
    print(f"{args.kills} kills: the weights and losses are bit for bit equal")


if __name__ == "__main__":
    main()
