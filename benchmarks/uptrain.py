"""The GQA paper's experiment: train MHA, convert it by each method, and uptrain for 5% more.

    python -m benchmarks.uptrain --out runs/uptrain

Prints a Markdown table. The same command goes on from the runs that --out already holds.
"""

import argparse
import json
import runpy
import statistics
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import yaml

from headlab import checkpoint
from headlab.commands.common import positive_int
from headlab.data import DataConfig, prepare, train_batch
from headlab.errors import terminal
from headlab.files import write_text
from headlab.heads.regroup import convert
from headlab.tools.evaluation import mean_loss

TRAIN = Path(__file__).parent.parent / "train.py"
METHODS = ("random", "first", "mean", "calibrated")
CALIBRATION_TOKENS = 16_384  # the default of `convert`
# Uptraining takes these overrides too. Its shape comes from init=, and so does its recipe.
SHARED = ("data", "train.batch_size", "trainer", "compile", "wandb")


def train(out: Path, seed: int, steps: int, *overrides: str) -> Path:
    """The run's folder. As a sweep, train.py skips a finished run and refuses a changed one."""
    argv = [str(TRAIN), "-m", f"out={out}", f"seed={seed}", f"train.steps={steps}"]
    with patch.object(sys, "argv", [*argv, "wandb.mode=disabled", *overrides]):
        runpy.run_path(str(TRAIN), run_name="__main__")  # here, so that torch is imported once
    (run,) = out.glob(f"*-seed{seed}")
    return run


def val_loss(run: Path) -> float:
    return float(json.loads((run / "summary.json").read_bytes())["val_loss"])


def convert_run(run: Path, out: Path, kv_heads: int, method: str, seed: int) -> float:
    """Save the converted model in `out`. Return its loss on the run's whole validation split."""
    record = out / "summary.json"
    if not record.exists():
        model, tokenizer = checkpoint.load(run)
        data = yaml.safe_load((run / "config.yaml").read_bytes())["data"]
        corpus, context = prepare(DataConfig(**data), tokenizer), model.config.context
        inputs, targets = train_batch(corpus.train, seed, 0, CALIBRATION_TOKENS // context, context)
        windows = np.hstack([inputs[:, :1], targets])
        converted = convert(model, kv_heads, method, windows=torch.from_numpy(windows), seed=seed)
        checkpoint.save(out / "last.ckpt", converted, tokenizer)
        write_text(record, json.dumps({"val_loss": mean_loss(converted, corpus.val, context)}))
    return val_loss(out)


def one_seed(args: argparse.Namespace, seed: int) -> dict[str, tuple[float | None, float]]:
    """Each row's loss before and after the extra steps."""
    out, kv_heads, extra = args.out, args.kv_heads, args.extra_steps
    shared = [word for word in args.overrides if word.startswith(SHARED)]

    def uptrain(model: Path, name: str) -> float:
        # Another seed, or the extra steps would repeat the run's first batches.
        return val_loss(train(out / name, 1000 + seed, extra, f"init={model}", *shared))

    mha = train(out / "mha", seed, args.steps, *args.overrides, "attn=mha")
    rows: dict[str, tuple[float | None, float]] = {}
    rows["MHA, trained on"] = val_loss(mha), uptrain(mha, "mha-uptrained")
    for method in METHODS:
        name = f"kv{kv_heads}-{method}"
        before = convert_run(mha, out / name / f"seed{seed}", kv_heads, method, seed)
        after = uptrain(out / name / f"seed{seed}", f"{name}-uptrained")
        rows[f"Converted, `{method}`"] = before, after
    shape = ["attn=mqa"] if kv_heads == 1 else ["attn=gqa", f"kv_heads={kv_heads}"]
    gqa = train(out / f"kv{kv_heads}-scratch", seed, args.steps + extra, *args.overrides, *shape)
    rows[f"From scratch, {args.steps + extra} steps"] = None, val_loss(gqa)
    return rows


def spread(values: Iterable[float | None]) -> str:
    found = [value for value in values if value is not None]
    if len(found) < 2:
        return "".join(f"{value:.3f}" for value in found)
    return f"{statistics.mean(found):.3f} ± {statistics.stdev(found):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--steps", type=positive_int, default=600, help="of the MHA run")
    parser.add_argument("--kv-heads", type=positive_int, default=2)
    parser.add_argument("--seeds", type=positive_int, default=3, help="how many")
    parser.add_argument("overrides", nargs="*", help="for train.py, such as data=shakespeare")
    args = parser.parse_args()
    args.extra_steps = max(1, round(0.05 * args.steps))
    with redirect_stdout(sys.stderr):
        seeds = [one_seed(args, seed) for seed in range(args.seeds)]

    print(f"Validation loss in nats a token: mean ± standard deviation over {args.seeds} seeds.\n")
    print(f"| Model | After {args.steps} steps | After {args.extra_steps} more | Against MHA |")
    print("|---|---|---|---|")
    for name in seeds[0]:
        before, after = zip(*(rows[name] for rows in seeds), strict=True)
        gaps = [rows[name][1] - rows["MHA, trained on"][1] for rows in seeds]
        print(f"| {name} | {spread(before)} | {spread(after)} | {spread(gaps)} |")


if __name__ == "__main__":
    with terminal():
        main()
