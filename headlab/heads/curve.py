"""The result of `prune`, as a table and as a picture."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from headlab.files import atomic_write
from headlab.tools.tables import format_table
from headlab.wording import size


def format_curve(result: dict[str, Any]) -> str:
    curve = result["curve"]
    table = {
        "removed": [f"{point['removed']} ({point['share']:.0%})" for point in curve],
        "loss": [f"{point['loss']:.4f}" for point in curve],
        "at random": [mean_and_range(point["random_losses"]) for point in curve],
        "parameters": [f"{point['params']:,}" for point in curve],
        "cache per token": [size(2 * point["kv_elements_per_token"]) for point in curve],
    }
    lines = [
        format_table(table),
        f"Loss: nats per token on {result['eval_tokens']:,} held-out tokens. Cache: at 16 bits.",
        "",
        f"Heads: {result['heads_before']} to {result['heads_after']}. {cache_saving(result)}",
    ]
    if result["weights_trained"]:
        lines.append(
            "The weights were trained with the gates and not for the random draws, so part of "
            "the gap is training. --lr 0 leaves the weights alone."
        )
    return "\n".join(lines)


def mean_and_range(losses: list[float]) -> str:
    return f"{fmean(losses):.4f} ({min(losses):.3f} to {max(losses):.3f})" if losses else "-"


def cache_saving(result: dict[str, Any]) -> str:
    before, after = result["curve"][0]["kv_heads"], result["curve"][-1]["kv_heads"]
    latent = result["attn"] == "mla"
    if before == after:
        shared = "a layer's latent" if latent else "a KV head"
        return f"No cache is saved: {shared} goes only with the last head that reads it."
    unit = "Layers with a latent" if latent else "KV heads"
    return f"{unit}: {before} to {after}, which saves {1 - after / before:.0%} of the cache."


def plot(result: dict[str, Any], path: Path) -> None:
    curve = result["curve"]
    shares = [point["share"] for point in curve]
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    if count := len(curve[-1]["random_losses"]):
        draws = [point["random_losses"] or [point["loss"]] * count for point in curve]
        axes.plot(shares, draws, color="#b9bec7", linewidth=0.8)
        label = f"at random: {count} draw{'s and their mean' * (count > 1)}"
        axes.plot(shares, [fmean(losses) for losses in draws], "o--", color="#5f6773", label=label)
    label = {"random": "the saved random draw"}.get(result["method"], f"by {result['method']}")
    label += ", weights trained" * result["weights_trained"]
    axes.plot(shares, [point["loss"] for point in curve], "o-", color="#1d5fc2", label=label)
    axes.set(xlabel="share of heads removed", ylabel="held-out loss (nats per token)")
    axes.set_title(Path(result["model"]).name, loc="left", parse_math=False)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)
