"""What training did not record: copying and speeds, measured from the checkpoints."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from tqdm import tqdm

from headlab import checkpoint
from headlab.data import DataConfig, Tokenizer, TokenizerConfig, prepare
from headlab.devices import choose_device
from headlab.errors import UserError
from headlab.native.training import training_kernels
from headlab.tools.evaluation import Tokens

from .comparison import Comparison
from .copying import copying
from .groups import Group
from .runs import Run
from .statistics import ALPHA, difference, estimate
from .throughput import CONTEXTS, ROUNDS, Models, Tick, measure_speeds

SHORTEST_CONTEXT = 8  # for copying


def measure(result: Comparison) -> None:
    """Fill in the groups. What cannot be measured becomes a warning."""
    runs = [(group, run) for group in result.groups for run in group.runs.values()]
    timings = len(result.groups) * ROUNDS * (len(CONTEXTS) + 1)
    style = "{percentage:3.0f}% {bar:20} Measuring, {remaining} left"
    with tqdm(total=len(runs) + timings, bar_format=style, leave=False, disable=None) as bar:
        with training_kernels():
            models = measure_copying(result, runs, bar.update)
        if models:
            measure_speeds(result, models, bar.update)


def measure_copying(result: Comparison, runs: list[tuple[Group, Run]], tick: Tick) -> Models:
    """Returns one model of each group."""
    context = min(group.context for group in result.groups)  # the same distances for all
    models: Models = {}
    texts: dict[str, Tokens | None] = {}  # by data_hash
    unloaded = []
    for group, run in runs:
        tick()
        try:
            model, tokenizer = checkpoint.load(run.folder / "last.ckpt")
        except (ValueError, OSError) as error:
            unloaded.append(error)
            continue
        models.setdefault(group, model.to(choose_device()))
        if result.task:
            continue
        if (digest := group.settings["data_hash"]) not in texts:
            try:
                texts[digest] = validation_tokens(run, tokenizer, context)
            except (ValueError, OSError, TypeError) as error:
                texts[digest] = None
                result.warnings.append(f"Copying is missing: {error}")
        if (tokens := texts[digest]) is not None:
            group.copies[run.seed] = copying(model, tokens, context)
            group.copying = estimate(mean_copying(group).values())
    if unloaded:
        result.warnings.append(
            f"{len(unloaded)} of {len(runs)} runs have no usable last.ckpt, so copying and "
            f"decoding speed leave them out. The first: {unloaded[0]}"
        )
    if any(group.copying for group in result.groups):
        result.notes.append("Copying: nats saved on each token of a repeated span of the text.")
    result.warnings += copying_against_loss(result)
    return models


def validation_tokens(run: Run, tokenizer: Tokenizer, context: int) -> Tokens:
    if context < SHORTEST_CONTEXT:
        raise UserError(f"it needs a context of {SHORTEST_CONTEXT} or more.")
    # By the run's own recipe, so that the tokens come from the cache.
    data = replace(DataConfig(**run.section("data.")), revision=run.summary.get("data_revision"))
    recipe = TokenizerConfig(**run.section("tokenizer."))
    corpus = prepare(data, tokenizer if run.config.get("init") else recipe)
    if corpus.tokenizer.to_dict() != tokenizer.to_dict():
        corpus = prepare(data, tokenizer)
    if corpus.val_hash != run.summary["val_hash"]:
        raise UserError("the validation text has changed since training.")
    return corpus.val


def mean_copying(group: Group) -> dict[int, float]:
    return {seed: fmean(scores.values()) for seed, scores in group.copies.items()}


def far_copying(group: Group) -> dict[int, float]:
    return {seed: scores[max(scores)] for seed, scores in group.copies.items()}


def copying_against_loss(result: Comparison) -> Iterator[str]:
    """Few tokens depend on looking far back, so the loss can favour a layout that cannot."""
    for group in result.groups:
        base, lost = group.baseline, group.verdict == "worse"
        if not (group.gap and group.copies and base.copies):
            continue
        for where, score in ("on average", mean_copying), ("at the longest distance", far_copying):
            gain = difference(score(group), score(base), ALPHA / (len(result.groups) - 1), margin=0)
            if gain.excludes_zero and (gain.mean > 0) == lost:
                yield (
                    f"Copying disagrees with the loss: {group.name} is {group.verdict} by loss, "
                    f"yet copies {'more' if lost else 'less'} than {base.name} {where} "
                    f"({gain:+.3f})."
                )
                break
