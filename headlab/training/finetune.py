"""A run that starts from a model, with init=: its shape, and a recipe that suits the text."""

from dataclasses import replace
from math import ceil

from headlab import checkpoint
from headlab.data import Task
from headlab.errors import UserError
from headlab.files import user_path
from headlab.model import GPT, ModelConfig

from .batches import load_task
from .hardware import find_cluster
from .job import Job
from .resume import chosen_keys, less_respellings, refuse_changes, with_stored_run
from .settings import Flat, Settings, with_layout

SHAPE = ("layers", "width", "mlp_width", "block", "tie_embeddings", "rope_base", "norm_eps")
PASSES = 3  # over the text, at most. With many more, a trained model learns it by heart
FEWEST_STEPS = 30  # a short text gets smaller batches, rather than fewer steps than this


def with_earlier_model(
    flat: Flat, typed: set[str], defaults: Flat
) -> tuple[Flat, ModelConfig | None, set[str]]:
    """For resume= or init=: the settings, any stored model's shape, and the chosen keys."""
    chosen, model = chosen_keys(flat, typed, defaults), None
    if flat["resume"]:
        flat, model = with_stored_run(flat, chosen)
        chosen = {"model.context"}  # a run that never saved starts again from its init=
    if flat["init"] and not model:
        flat, model = with_model(flat, chosen)
    return flat, model, chosen


def with_model(flat: Flat, chosen: set[str]) -> tuple[Flat, ModelConfig]:
    """The settings that the model fixes. A choice that contradicts one is refused."""
    if flat["data.task"]:
        raise UserError("a task trains a new model, on tokens of its own. Leave out init=")
    source = user_path(flat["init"])
    init = str(source.absolute()) if source.exists() else flat["init"]
    config, tokenizer = checkpoint.describe(init)
    shape = {f"model.{key}": getattr(config, key) for key in SHAPE}
    fixed = with_layout(shape | {"match": "none"}, config.layout)
    given = [key for key in less_respellings(chosen, flat, fixed) if flat[key] is not None]
    cure = "Leave that out; `headlab convert` changes a model's KV heads"
    refuse_changes(f"init={init}", fixed, flat, given, cure)
    own = {"tokenizer.kind": tokenizer.kind, "tokenizer.vocab_size": tokenizer.vocab_size}
    cure = "A model keeps its tokenizer: leave that out"
    refuse_changes(f"init={init}", own, flat, chosen & own.keys(), cure)

    context = flat["model.context"] if "model.context" in chosen else min(config.context, 1024)
    if context > config.context and not config.rotary_dim:
        raise UserError(
            f"init={init} has learned positions: model.context is at most {config.context}"
        )
    flat = with_layout(flat, config.layout) | fixed
    flat |= {"init": init, "model.name": "init", "model.context": context}
    return flat, replace(
        config, context=max(config.context, context), dropout=flat["model.dropout"]
    )


def with_recipe(flat: Flat, chosen: set[str]) -> Flat:
    """Gentler than for a new model, and no longer than the text bears, unless the user chose."""
    recipe: Flat = {"train.micro_batch_size": "auto", "optimizer.kind": "adamw"}
    recipe["train.lr"] = float(f"{0.0003 * 128 / flat['model.width']:.2g}")
    settings = Settings.from_flat(flat)
    steps, batch_size = settings.train.steps, settings.train.batch_size
    if "train.steps" not in chosen:
        rows = PASSES * corpus_of(settings).summary["train_tokens"] / settings.model.context
        several = find_cluster() or settings.trainer.devices not in ("auto", "1")
        if "train.batch_size" not in chosen and not several:  # each device needs its rows
            batch_size = max(1, min(batch_size, int(rows / FEWEST_STEPS)))
        steps = min(steps, ceil(rows / batch_size))
    recipe |= {"train.steps": steps, "train.batch_size": batch_size}
    recipe["train.warmup_steps"] = min(100, steps // 4)  # AdamW's moments start at 0
    return flat | {key: value for key, value in recipe.items() if key not in chosen}


def corpus_of(settings: Settings) -> Task:
    return load_task(settings, checkpoint.describe(settings.init)[1] if settings.init else None)


def first_weights(job: Job) -> tuple[GPT, Task]:
    model, tokenizer = checkpoint.load(str(job.settings.init))
    return GPT.from_weights(job.config, model.state_dict()), load_task(job.settings, tokenizer)
