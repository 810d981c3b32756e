"""What training did not record: recall and decoding speed, measured from the checkpoints."""

from collections.abc import Iterator
from statistics import fmean

import torch
from tqdm import tqdm

from headlab import checkpoint
from headlab.data import DataConfig, Tokenizer, TokenizerConfig, prepare
from headlab.devices import DTYPES, choose_device
from headlab.errors import UserError, is_user_error
from headlab.model import GPT
from headlab.tools.evaluation import Tokens

from . import recall, throughput
from .rows import Comparison, Row
from .runs import Run
from .statistics import difference, estimate, verdict

SHORTEST_CONTEXT = 8


def measure(result: Comparison) -> None:
    """Fill in the rows. What cannot be measured becomes a warning."""
    device = choose_device()
    runs = [(row, run) for row in result.rows for run in row.group.runs.values()]
    # One set of distances for all groups.
    context = min(int(run.config.get("model.context", 0)) for _, run in runs)
    models: dict[Row, GPT] = {}
    texts: dict[str, Tokens | str] = {}  # by data hash: the validation tokens, or why not
    unloaded = []
    for row, run in tqdm(runs, "recall and decoding", unit="run", leave=False, disable=None):
        try:
            model, tokenizer = checkpoint.load(run.folder / "last.ckpt")
        except (ValueError, OSError) as error:
            unloaded.append(str(error) if (run.folder / "last.ckpt").exists() else f"{run}")
            continue
        models.setdefault(row, model.to(device))
        digest = str(run.summary.get("data_hash"))
        if digest not in texts:
            texts[digest] = validation_tokens(run, tokenizer, context)
        if not isinstance(tokens := texts[digest], str):
            for distance, score in recall.recall(model, tokens, context).items():
                row.recall_by_distance.setdefault(distance, {})[run.seed] = score

    if unloaded:
        result.warnings.append(
            f"{len(unloaded)} of {len(runs)} runs have no usable last.ckpt, so recall and "
            f"decoding speed leave them out. The first: {unloaded[0]}"
        )
    reasons = {text for text in texts.values() if isinstance(text, str)}
    result.warnings += [f"Recall is missing: {reason}" for reason in sorted(reasons)]
    for row in result.rows:
        if by_seed := [scores.values() for scores in row.recall_by_distance.values()]:
            row.recall = estimate([fmean(scores) for scores in zip(*by_seed, strict=True)])
    if any(row.recall for row in result.rows):
        near, *_, far = recall.distances(context)
        result.notes.append(
            f"Recall: nats saved on each token of a span that was seen {near} to {far} "
            "tokens earlier. 0 is no copying."
        )
    result.warnings += recall_against_loss(result)
    if models:
        measure_decoding(result, models, device)
    if models and not all(row.train_speed for row in result.rows):
        measure_training(result, models)


def recall_against_loss(result: Comparison) -> Iterator[str]:
    """Few tokens depend on looking far back, so the loss can favour a layout that cannot."""

    def scores(row: Row) -> dict[str, dict[int, float]]:
        by_distance, far = row.recall_by_distance, max(row.recall_by_distance)
        means = {seed: fmean(at[seed] for at in by_distance.values()) for seed in by_distance[far]}
        return {"on average": means, f"at {far:,} tokens back": by_distance[far]}

    rows = [(row, row.against) for row in result.rows if row.against]
    for row, base in (pair for pair in rows if all(r.recall_by_distance for r in pair)):
        for (where, own), theirs in zip(scores(row).items(), scores(base).values(), strict=True):
            found = verdict(difference(theirs, own, len(rows)), 0.0)  # less recall is worse
            if found == ("better" if row.verdict == "worse" else "worse"):
                yield (
                    f"Recall disagrees with the loss: {row.name} is {row.verdict} by loss, yet "
                    f"recalls {'less' if found == 'worse' else 'more'} than {base.name} {where} "
                    f"({fmean(own.values()):.3f} against {fmean(theirs.values()):.3f})."
                )
                break


def measure_training(result: Comparison, models: dict[Row, GPT]) -> None:
    """For runs that trained side by side, whose own speeds say how they competed."""
    speeds = throughput.train_speeds(list(models.values()))
    for row in result.rows:
        row.train_speed = dict(zip(models, speeds, strict=True)).get(row)
    result.notes.append(
        "Training: forward and backward passes in fp32, timed now, since the runs competed."
    )


def measure_decoding(result: Comparison, models: dict[Row, GPT], device: torch.device) -> None:
    found = throughput.decode_speeds({row.name: model for row, model in models.items()}, device)
    for row in models:
        row.decode_speed = found.speeds.get(row.name, {})
    result.warnings += [
        f"Decoding speed is missing for {name}, which failed with {error}"
        for name, error in found.failures.items()
    ]
    if not found.speeds:
        return
    dtype = next(name for name, dtype in DTYPES.items() if dtype == found.dtype)
    cpu = f"the CPU (threads: {torch.get_num_threads()})"
    result.notes.append(
        f"Decoding: {found.batch} rows at a context of {result.decode_context:,}, in {dtype} on "
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else cpu}, "
        f"by {found.decoder}. Only the steps are timed, with the context stretched for that."
    )


def validation_tokens(run: Run, tokenizer: Tokenizer, context: int) -> Tokens | str:
    """The tokens that the run was validated on, or the reason why they cannot be had."""
    if context < SHORTEST_CONTEXT:
        return f"it needs a context of {SHORTEST_CONTEXT} or more."
    try:
        # The run's own recipe, so that the tokens come from the cache.
        recipe = (
            tokenizer if run.config.get("init") else TokenizerConfig(**run.section("tokenizer"))
        )
        data = DataConfig(**run.section("data"))
        corpus = prepare(data, recipe)
        if corpus.tokenizer.to_dict() != tokenizer.to_dict():
            corpus = prepare(data, tokenizer)
        if corpus.val_hash != run.summary.get("val_hash"):
            raise UserError("the validation text has changed since training.")
    except TypeError:
        return f"{run} has data settings that this version of headlab does not know."
    except Exception as error:
        if not is_user_error(error):
            raise
        return str(error)
    return corpus.val
