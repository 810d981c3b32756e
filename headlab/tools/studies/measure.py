"""What training did not record: recall and speeds, measured from the checkpoints."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from tqdm import tqdm

from headlab import checkpoint
from headlab.data import DataConfig, Tokenizer, TokenizerConfig, prepare
from headlab.devices import choose_device
from headlab.errors import UserError
from headlab.model import GPT
from headlab.tools.evaluation import Tokens

from .comparison import Comparison
from .groups import Group
from .recall import recall
from .runs import Run
from .statistics import ALPHA, difference, estimate
from .throughput import in_turns, time_decoding, train_rate

SHORTEST_CONTEXT = 8  # for recall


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
            group.recalls[run.seed] = recall(model, tokens, context)
            group.recall = estimate(mean_recall(group).values())
    if unloaded:
        result.warnings.append(
            f"{len(unloaded)} of {len(runs)} runs have no usable last.ckpt, so recall and "
            f"decoding speed leave them out. The first: {unloaded[0]}"
        )
    if any(group.recall for group in result.groups):
        result.notes.append("Recall: nats saved on each token of a repeated span. 0 is no copying.")
    result.warnings += recall_against_loss(result)
    if not models:
        return
    time_decoding(result, models, device)
    if not all(group.train_speed for group in result.groups):
        rates = in_turns(models, train_rate)
        for group in result.groups:
            group.train_speed = rates.get(group)
        result.notes.append("Training: fp32 passes, timed now, since runs trained side by side.")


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
    return {seed: fmean(scores.values()) for seed, scores in group.recalls.items()}


def far_recall(group: Group) -> dict[int, float]:
    return {seed: scores[max(scores)] for seed, scores in group.recalls.items()}


def recall_against_loss(result: Comparison) -> Iterator[str]:
    """Few tokens depend on looking far back, so the loss can favour a layout that cannot."""
    for group in result.groups:
        base, lost = group.baseline, group.verdict == "worse"
        if not (group.gap and group.recalls and base.recalls):
            continue
        for where, score in ("on average", mean_recall), ("at the longest distance", far_recall):
            gain = difference(score(group), score(base), ALPHA / (len(result.groups) - 1), margin=0)
            if gain.excludes_zero and (gain.mean > 0) == lost:
                yield (
                    f"Recall disagrees with the loss: {group.name} is {group.verdict} by loss, "
                    f"yet recalls {'more' if lost else 'less'} than {base.name} {where} "
                    f"({gain:+.3f})."
                )
                break
