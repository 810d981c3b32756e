"""Run folders with chosen results, laid out as training leaves them."""

import json
import math
from pathlib import Path

import yaml

from headlab.tools.studies import throughput
from headlab.tools.studies.comparison import Comparison
from headlab.tools.studies.runs import Run, find_runs, problem_of

KV_HEADS = {"gqa": 2, "mqa": 1, "mla": None}


def fake_run(attn, seed, loss, *, settings=None, folder="run", **summary):
    config = {"attn.kind": attn, "heads": 8, "seed": seed, "model.width": 128} | (settings or {})
    config = {
        "kv_heads": KV_HEADS.get(attn, config["heads"]),
        "head_dim": config["model.width"] // config["heads"],
        "model.name": "tiny",
        "model.layers": 4,
        "model.context": 32,
        "tokenizer.kind": "bytes",
        "train.lr": 0.01,
        "train.steps": 100,
        "wandb.mode": "offline",
        "wandb.group": "the-study",
        "out": str(folder),
    } | config
    per_token = 16 * (config["kv_heads"] or 2) * config["head_dim"]
    summary = {
        "status": "finished",
        "val_loss": loss,
        "val_bpb": loss and loss / math.log(2),
        "params": 1_000_000,
        "tokens": 51_200,
        "initial_loss": 10.0,
        "kv_bytes_per_token": per_token,
        "kv_cache_bytes": per_token * config["model.context"],
        "flops_per_token": 2_000_000,
        "tokens_per_second": 9000.0,
        "data_hash": "data",
        "val_hash": "text",
        "command": ["-m", "attn=mha,gqa", "seed=0,1,2"],
    } | summary
    return Run(Path(folder), config, summary, problem_of(config, summary))


def recall_runs(attn, capacities, settings=None, **changes):
    """Runs of data=recall, each right up to its capacity and at chance beyond."""
    return [
        fake_run(
            attn,
            seed,
            5.0,
            settings={"data.task": "recall"} | (settings or {}),
            capacity=capacity,
            accuracy={str(n): 0.99 if n <= capacity else 0.04 for n in (4, 8, 16, 32)},
            val_hash="pairs",
            **changes,
        )
        for seed, capacity in enumerate(capacities)
    ]


def write_run(parent, attn, seed, loss, *, name=None, **changes):
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / (name or f"{len(list(parent.iterdir())):02}-{attn}-seed{seed}")
    run = fake_run(attn, seed, loss, folder=folder, **changes)
    nested = {}
    for key, value in run.config.items():
        section, _, last = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[last] = value
    folder.mkdir()
    (folder / "config.yaml").write_text(yaml.safe_dump(nested))
    (folder / "summary.json").write_text(json.dumps(run.summary))
    rows = [f"{n},{n * 512},,{(loss or 0) + 1 - n / 100},1" for n in (50, 100)]
    (folder / "metrics.csv").write_text(
        "\n".join(["step,tokens,train/loss,val/loss,val/bpb", "10,5120,4.0,,", *rows])
    )
    return folder


def write_group(parent, attn, losses, **changes):
    by_seed = losses if isinstance(losses, dict) else dict(enumerate(losses))
    return [write_run(parent, attn, seed, loss, **changes) for seed, loss in by_seed.items()]


def compared(*folders, baseline=None, margin=None):
    return Comparison(find_runs(folders), baseline, margin)


def timed(models, device):
    """A comparison whose groups, in order, decoded as these models."""
    runs = [fake_run("mha", 0, 3.0, settings={"model.layers": n + 1}) for n in range(len(models))]
    result = Comparison(runs)
    throughput.time_decoding(result, dict(zip(result.groups, models, strict=True)), device, int)
    return result
