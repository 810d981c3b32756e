"""What a model loses as heads go: measured, as a table and as a picture."""

from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from headlab.model import GPT, cache_elements_per_token, count_parameters
from headlab.tools.evaluation import mean_loss
from headlab.tools.tables import format_table
from headlab.wording import size

from .display import Result, chart, columns
from .probes import Head, head_names
from .surgery import remove_heads

COLUMNS = {
    "removed": "{removed} ({share:.0%})",
    "parameters": "{params:,}",
    "KV heads": "{kv_heads}",
}


def measure(
    model: GPT,
    fitted: GPT,
    order: list[Head],
    draws: list[list[Head]],
    counts: list[int],
    held_out: list[int],
    context: int,
) -> list[Result]:
    """The whole model, and then `fitted` without the first `count` of `order`, for each count.

    The random `draws` are cut from `model`, since gates trained `fitted` for their own choice.
    """
    points = []
    for count in tqdm([0, *counts], "measuring", leave=False, disable=None):
        pruned = remove_heads(fitted, order[:count]) if count else model
        at_random = (remove_heads(model, draw[:count]) for draw in draws if count)
        points.append(
            {
                "removed": count,
                "share": count / len(head_names(model)),
                "loss": mean_loss(pruned, held_out, context),
                "params": count_parameters(pruned.config),
                # An MLA layer's latent counts as one.
                "kv_heads": sum(len(attention.groups) for attention in pruned.attentions),
                "kv_elements_per_token": cache_elements_per_token(pruned.config),
                "random_losses": [mean_loss(each, held_out, context) for each in at_random],
            }
        )
    return points


def describe(result: Result) -> str:
    curve = result["curve"]
    table = columns(curve, COLUMNS) | {
        "cache per token": [size(2 * point["kv_elements_per_token"]) for point in curve],
        "loss": [f"{point['loss']:.4f}" for point in curve],
        "at random": [mean_and_range(point["random_losses"]) for point in curve],
    }
    saved = 1 - curve[-1]["kv_elements_per_token"] / curve[0]["kv_elements_per_token"]
    lines = [
        format_table(table),
        f"Loss: nats per token on {result['eval_tokens']:,} held-out tokens. Cache: at 16 bits.\n",
        "Heads: {heads_before} to {heads_after}.".format_map(result),
        f"That saves {saved:.0%} of the cache."
        if saved
        else "No cache is saved: a KV head or a latent goes only with its last reader.",
    ]
    if result["weights_trained"]:
        lines.append(
            "The weights were trained with the gates and not for the random draws, so part of "
            "the gap is training. --lr 0 leaves the weights alone."
        )
    return "\n".join(lines)


def mean_and_range(losses: list[float]) -> str:
    return f"{fmean(losses):.4f} ({min(losses):.3f} to {max(losses):.3f})" if losses else "-"


def plot(result: Result, path: Path) -> None:
    curve = result["curve"]
    shares = [100 * point["share"] for point in curve]
    label = f"by {result['method']}" + (", weights trained" if result["weights_trained"] else "")
    with chart(path, result["model"], "% of heads removed", "held-out loss (nats)") as axes:
        if count := len(curve[-1]["random_losses"]):
            draws = [point["random_losses"] or [point["loss"]] * count for point in curve]
            axes.plot(shares, draws, color="#b9bec7", linewidth=0.8)
            means = [fmean(losses) for losses in draws]
            axes.plot(shares, means, "o--", color="#5f6773", label="random draws and their mean")
        axes.plot(shares, [point["loss"] for point in curve], "o-", color="#1d5fc2", label=label)
