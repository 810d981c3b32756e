"""What training did not record: recall and speeds, measured from the checkpoints."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import torch
from tqdm import tqdm

from headlab import checkpoint
from headlab.data import DataConfig, Tokenizer, TokenizerConfig, prepare
from headlab.devices import choose_device
from headlab.errors import UserError
from headlab.model import GPT
from headlab.tools.evaluation import Tokens

from . import recall, throughput
from .groups import Group
from .results import Comparison
from .runs import Run
from .statistics import ALPHA, difference, estimate

SHORTEST_CONTEXT = 8  # for recall
TABLE_CONTEXT = 2048  # the table shows decoding at this context, the chart at all of them


def measure(result: Comparison) -> None:
    """Fill in the groups. What cannot be measured becomes a warning."""
    device = choose_device()
    runs = [(group, run) for group in result.groups for run in group.runs.values()]
    context = min(run.config["model.context"] for _, run in runs)  # the same distances for all
    models: dict[Group, GPT] = {}
    texts: dict[str, Tokens | None] = {}  # by data_hash
    unloaded = []
    for group, run in tqdm(runs, "recall", unit="run", leave=False, disable=None):
        try:
            model, tokenizer = checkpoint.load(run.folder / "last.ckpt")
        except (ValueError, OSError) as error:
            unloaded.append(error)
            continue
        models.setdefault(group, model.to(device))
        if (digest := group.settings["data_hash"]) not in texts:
            try:
                texts[digest] = validation_tokens(run, tokenizer, context)
            except (ValueError, OSError, TypeError) as error:
                texts[digest] = None
                result.warnings.append(f"Recall is missing: {error}")
        if (tokens := texts[digest]) is not None:
            for distance, score in recall.recall(model, tokens, context).items():
                group.recall_by_distance.setdefault(distance, {})[run.seed] = score
    if unloaded:
        result.warnings.append(
            f"{len(unloaded)} of {len(runs)} runs have no usable last.ckpt, so recall and "
            f"decoding speed leave them out. The first: {unloaded[0]}"
        )
    for group in result.groups:
        if group.recall_by_distance:
            group.recall = estimate(mean_recall(group).values())
    if any(group.recall for group in result.groups):
        result.notes.append("Recall: nats saved on each token of a repeated span. 0 is no copying.")
    result.warnings += recall_against_loss(result)
    if models:
        measure_speeds(result, models, device)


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


def mean_recall(group: Group) -> dict[int, float]:
    """Over the distances, by seed."""
    scores = list(group.recall_by_distance.values())
    return {seed: fmean(by_seed[seed] for by_seed in scores) for seed in scores[0]}


def recall_against_loss(result: Comparison) -> Iterator[str]:
    """Few tokens depend on looking far back, so the loss can favour a layout that cannot."""
    for group in result.groups:
        base = group.baseline
        if not (group.gap and group.recall_by_distance and base.recall_by_distance):
            continue
        far, lost = max(group.recall_by_distance), group.verdict == "worse"
        for where, own, theirs in (
            ("on average", mean_recall(group), mean_recall(base)),
            (
                f"at {far:,} tokens back",
                group.recall_by_distance[far],
                base.recall_by_distance[far],
            ),
        ):
            gain = difference(own, theirs, ALPHA / (len(result.groups) - 1), margin=0)
            if gain.excludes_zero and (gain.mean > 0) == lost:
                yield (
                    f"Recall disagrees with the loss: {group.name} is {group.verdict} by loss, "
                    f"yet recalls {'more' if lost else 'less'} than {base.name} {where} "
                    f"({gain:+.3f})."
                )
                break


def measure_speeds(result: Comparison, models: dict[Group, GPT], device: torch.device) -> None:
    found = throughput.decode_speeds({group.name: model for group, model in models.items()}, device)
    for name, error in found.failures.items():
        result.warnings.append(f"Decoding speed is missing for {name}, which failed with {error}")
    for group in models:
        if speeds := found.speeds.get(group.name):
            result.decode_context = max(n for n in speeds if n <= TABLE_CONTEXT)
            group.decode_by_context, group.decode_speed = speeds, speeds[result.decode_context]
    if result.decode_context:
        result.notes.append(
            f"Decoding: {found.batch} rows at a context of {result.decode_context:,}, "
            f"timed now on {device} by {found.decoder}."
        )
    if not all(group.train_speed for group in result.groups):
        speeds_now = dict(zip(models, throughput.train_speeds([*models.values()]), strict=True))
        for group in result.groups:
            group.train_speed = speeds_now.get(group)
        result.notes.append(
            "Training: fp32 passes, timed now, since the runs trained side by side."
        )
