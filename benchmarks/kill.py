"""Kill a run with SIGKILL at random moments, resume it each time, and compare with an unbroken run.

python -m benchmarks.kill
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SETTINGS = (
    "model.layers=2 model.width=64 model.context=32 model.dropout=0.1 data.max_tokens=30000 "
    "train.batch_size=8 train.micro_batch_size=4 train.save_every=3 train.eval_every=10 "
    "train.eval_tokens=1024 train.log_every=1 wandb.mode=offline"
)


def start(*overrides: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(ROOT / "train.py"), *overrides]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def finish(process: subprocess.Popen[bytes]) -> None:
    if process.wait():
        sys.exit("a run failed")


def losses(folder: Path) -> list[list[str]]:
    """Each row up to its timings."""
    return [line.split(",")[:7] for line in (folder / "metrics.csv").read_text().splitlines()]


def kill_at_random(process: subprocess.Popen[bytes], folder: Path, rng: random.Random) -> bool:
    """Returns whether the kill tore a checkpoint that was being written."""
    began, partial = time.time(), folder / ".last.ckpt.partial"

    def wait_for_write(file: Path) -> None:
        while process.poll() is None:
            with suppress(FileNotFoundError):
                if file.stat().st_mtime > began:
                    return
            time.sleep(0.0002)
        sys.exit("the run ended before it could be killed")

    wait_for_write(folder / "metrics.csv")
    time.sleep(rng.uniform(0, 1.2))
    if rng.random() < 0.5:  # aim at a save, which chance alone would seldom hit
        began = time.time()
        wait_for_write(partial)
    process.kill()
    process.wait()
    return partial.exists() and partial.stat().st_mtime > began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    settings, rng = [*SETTINGS.split(), f"train.steps={60 * args.kills}"], random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        finish(start(*settings, f"out={whole}"))
        process, torn = start(*settings, f"out={broken}"), 0
        for kill in range(1, args.kills + 1):
            torn += kill_at_random(process, broken, rng)
            print(f"kill {kill}: after {len(losses(broken)) - 1} steps", flush=True)
            process = start(f"resume={broken}")
        finish(process)
        a, b = (torch.load(run / "last.ckpt", weights_only=True) for run in (whole, broken))
        torch.testing.assert_close(a["weights"], b["weights"], atol=0, rtol=0)
        if losses(whole) != losses(broken):
            sys.exit("the metrics differ")
    print(f"{args.kills} kills, {torn} during a save: the weights and losses are bit for bit equal")


if __name__ == "__main__":
    main()
