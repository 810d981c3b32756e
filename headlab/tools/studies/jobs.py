"""A study's runs beyond those that were typed: the controls, recall, and the longer runs."""

from dataclasses import replace

from hydra import compose

from headlab.errors import UserError
from headlab.launch.command import Command
from headlab.launch.grid import plan_job
from headlab.launch.plan import to_flat
from headlab.model import ModelConfig, count_parameters
from headlab.tools.controls import with_controls
from headlab.training.finetune import corpus_of
from headlab.training.job import VOCAB_SIZES, Job
from headlab.training.settings import Flat, with_layout

from .plan import LONGER
from .recall import shortened

KEPT_FOR_RECALL = ("model.", "match", "trainer.", "compile", "wandb.", "study")


def controlled(command: Command, jobs: list[Job]) -> list[Job]:
    """With the layouts that `with_controls` gives, unless the sweep has begun without them."""
    layouts = list(dict.fromkeys(job.config.layout for job in jobs))
    matched = dict(zip(layouts, with_controls(layouts), strict=True))
    changed = [job for job in jobs if matched[job.config.layout] != job.config.layout]
    if any(job.settings.init or job.folder.holds_run() for job in changed):
        return jobs

    def with_control(job: Job) -> Job:
        layout = matched[job.config.layout]
        flat, swept = with_layout(job.settings.flat, layout), job.swept | {"layout": layout.name}
        return plan_job(command, job.folder.path.parent, flat, job.overrides, swept, job.local)

    return [with_control(job) if job in changed else job for job in jobs]


def recall_jobs(command: Command, jobs: list[Job], seeds: int, most_steps: int) -> list[Job]:
    """Each model, with the recipe of data=recall."""
    if not seeds:
        return []
    # From headlab's own config, since the user's may hold a corpus and a recipe for it.
    where = [word for word in command.overrides if word.startswith("hydra.searchpath=")]
    recipe = to_flat(compose("usual", [*where, "data=recall"]))
    recipe["train.steps"] = min(recipe["train.steps"], most_steps)
    first_jobs: dict[ModelConfig, Job] = {}
    for job in jobs:
        if not (job.settings.init or job.settings.data.task):
            first_jobs.setdefault(job.config, job)
    found: dict[object, Job] = {}  # two windows can shrink to one
    for job in first_jobs.values():
        kept = {k: v for k, v in job.settings.flat.items() if k.startswith(KEPT_FOR_RECALL)}
        del kept["model.tie_embeddings"]  # part of the recipe, and no part of a layout
        flat = shortened(recipe | kept, job.config.layout)
        for seed in range(job.settings.seed, job.settings.seed + seeds):
            made = beside(command, job, "recall", flat | {"seed": seed})
            found.setdefault((made.config, seed), made)
    return list(found.values())


def longer_job(command: Command, job: Job, times: int) -> Job:
    flat = job.settings.flat
    for key in "steps", "warmup_steps", "eval_every", "save_every":
        flat[f"train.{key}"] *= times
    steps = f"train.steps={flat['train.steps']}"  # as if typed, or init= would choose its own
    return beside(command, replace(job, overrides=[*job.overrides, steps]), LONGER, flat)


def beside(command: Command, job: Job, name: str, flat: Flat) -> Job:
    """In a folder and a W&B group of their own, so that no curve mixes them with the others."""
    flat["wandb.group"] = f"{job.settings.wandb.group}-{name}"
    folder = job.folder.path.parent / name
    return plan_job(command, folder, flat, job.overrides, job.swept, job.local)


def scale_ladder(runs: list[Flat]) -> list[Flat]:
    """train.steps is for the smallest size. The others get tokens in proportion to their size."""

    def size(run: Flat) -> float:
        """MHA's parameters, which all layouts of a size go by, over the tokens of a step."""
        keys = ("context", "layers", "width", "block", "tie_embeddings")
        vocab_size = VOCAB_SIZES.get(run["tokenizer.kind"]) or run["tokenizer.vocab_size"]
        config = ModelConfig(vocab_size, heads=1, **{key: run[f"model.{key}"] for key in keys})
        return count_parameters(config) / max(1, int(run["train.batch_size"]) * config.context)

    sizes = [size(run) for run in runs]
    return [
        run | {"train.steps": round(run["train.steps"] * own / min(sizes))}
        for run, own in zip(runs, sizes, strict=True)
    ]


def require_text(jobs: list[Job]) -> None:
    """A ladder that read its text twice would overfit at the top, and bend."""
    runs = [job.settings for job in jobs]
    tokens = max(run.train.steps * run.train.batch_size * run.model.context for run in runs)
    if (passes := tokens / corpus_of(runs[-1]).summary["train_tokens"]) > 1:
        raise UserError(
            f"the ladder's largest model would read its text {passes:.3g} times. "
            "Give more text, or smaller sizes, or divide train.steps by that much"
        )
