"""How far a seed moves the gap between two layouts, for each way of training them.

python -m benchmarks.noise --out runs/noise
"""

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback
from torch.optim.swa_utils import AveragedModel

from headlab import api
from headlab.tools.evaluation import mean_loss
from headlab.tools.tables import Table, format_table

COMMON = "match=params wandb.mode=disabled train.eval_every=9999 train.save_every=9999"
MICRO = "model=micro train.steps=300"
RECIPES = {
    "micro": MICRO,
    "lower rate": f"{MICRO} train.lr=0.005",
    "longer warm-up": f"{MICRO} train.warmup_steps=100",
    "larger batch": f"{MICRO} train.batch_size=32 train.steps=150",
    "tiny": "train.steps=300",
}
FIRST_SEED = 100  # apart from those of any study
AVERAGED_SHARE = 0.1  # of the steps, at the end


class Average(Callback):
    """The validation loss of the mean of the last steps' weights."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.average = AveragedModel(module.model)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        if trainer.global_step > (1 - AVERAGED_SHARE) * trainer.max_steps:
            self.average.update_parameters(module.model)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        model: Any = self.average.module.eval()
        began = time.process_time()
        self.loss = mean_loss(model, module.task.val, model.config.context)
        self.seconds = time.process_time() - began


def one_run(out: Path, recipe: str, layout: str, seed: int) -> list[float]:
    """Its loss, its averaged weights' loss, and its seconds of CPU."""
    folder = out / f"{recipe}-{layout}-{seed}".replace(" ", "-")
    result = folder / "noise.json"
    if not result.exists():
        words = f"{COMMON} {RECIPES[recipe]} layout={layout} seed={seed} on_existing=resume".split()
        began, average = time.process_time(), Average()
        with redirect_stdout(StringIO()):
            summary = api.train([*words, f"out={folder}"], callbacks=[average])
        seconds = time.process_time() - began - average.seconds
        result.write_text(json.dumps([summary["val_loss"], average.loss, seconds]))
    return list(json.loads(result.read_text()))


def gap_spread(losses: Any) -> float:
    """The standard deviation of a paired gap, pooled over all pairs of losses (layouts, seeds)."""
    rest = losses - losses.mean(0) - losses.mean(1, keepdims=True) + losses.mean()
    return float(np.sqrt(2 * (rest**2).sum() / (len(rest) - 1) / (rest.shape[1] - 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="finished runs in it are kept")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--layouts", nargs="+", default=["mha", "gqa", "mla"])
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    runs = list(product(args.layouts, range(FIRST_SEED, FIRST_SEED + args.seeds)))
    titles = "Recipe", "Loss", "Seconds", "Spread", "With averaged weights", "Spread × √minutes"
    table: Table = {title: [] for title in titles}
    with ProcessPoolExecutor(args.workers, get_context("spawn")) as pool:
        for recipe in args.only:
            started = [pool.submit(one_run, args.out, recipe, *run) for run in runs]
            results = np.array([run.result() for run in started]).T
            loss, averaged, seconds = results.reshape(3, len(args.layouts), args.seeds)
            spread, each = gap_spread(loss), np.median(seconds)
            spreads = spread, gap_spread(averaged), spread * np.sqrt(each / 60)
            cells = recipe, f"{loss.mean():.3f}", f"{each:.0f}", *(f"{s:.4f}" for s in spreads)
            for title, cell in zip(titles, cells, strict=True):
                table[title].append(cell)
            print(*cells, flush=True)
    print(format_table(table))


if __name__ == "__main__":
    main()
