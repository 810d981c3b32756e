"""The result of `prune`, as a table and as a picture."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from headlab.files import atomic_write
from headlab.wording import size


def describe(result: dict[str, Any]) -> str:
    curve = result["curve"]
    lines = [f"{'removed':>11}{'loss':>9}{'at random':>28}{'parameters':>14}{'cache a token':>15}"]
    for point in curve:
        draws = point["random_losses"]
        spread = f"{fmean(draws):.4f} ({min(draws):.3f} to {max(draws):.3f})" if draws else "-"
        lines.append(
            f"{point['removed']:>5} {point['share']:>5.0%}{point['loss']:>9.4f}{spread:>28}"
            f"{point['params']:>14,}{size(2 * point['kv_elements_per_token']):>15}"
        )
    lines += [
        f"Loss is nats a token on {result['eval_tokens']:,} held-out tokens. Cache is at 16 bits.",
        "",
        f"Heads: {result['heads_before']} to {result['heads_after']}. {cache_saving(result)}",
    ]
    if result["weights_trained"]:
        lines.append(
            "The weights were trained with the gates and not for the random draws, so part of "
            "the gap is training. --lr 0 leaves the weights alone."
        )
    return "\n".join(lines)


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
    axes.set(xlabel="share of heads removed", ylabel="held-out loss (nats a token)")
    axes.set_title(Path(result["model"]).name, loc="left", parse_math=False)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)
