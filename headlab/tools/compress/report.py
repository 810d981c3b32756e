"""The result of `convert --ratio`: on held-out text, as a table, and as a picture."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from headlab import native
from headlab.data import Tokenizer
from headlab.files import atomic_write
from headlab.model import GPT, Generation, Sampling
from headlab.tools.evaluation import mean_loss
from headlab.tools.tables import format_table
from headlab.wording import printable, size

LARGE_LOSS = 0.2  # nats per token
PROMPT_TOKENS, SAMPLE_TOKENS = 24, 40
SAMPLE_LINES = {"Prompt:": "prompt", "Before:": "sample_before", "After:": "sample_after"}
SMALL_LOSS = 0.01  # the picture's axis is linear up to this, and logarithmic above
STYLES = {
    "heads": ("fewer KV heads", "#5f6773", "s"),
    "heads+bits": ("fewer KV heads and bits", "#9a6fb0", "D"),
    "latent": ("a latent", "#d9822b", "^"),
    "bits": ("fewer bits", "#2e8b57", "v"),
    "latent+bits": ("a latent and fewer bits", "#1d5fc2", "o"),
}


def before_and_after(
    old: GPT, new: GPT, tokenizer: Tokenizer, held_out: list[int], context: int
) -> dict[str, Any]:
    prompt = held_out[:PROMPT_TOKENS]
    result: dict[str, Any] = {"eval_tokens": len(held_out) - 1, "prompt": tokenizer.decode(prompt)}
    for when, model in ("before", old), ("after", new):
        result[f"loss_{when}"] = mean_loss(model, held_out, context)
        greedy, vocab_size = Sampling(temperature=0), tokenizer.vocab_size
        made = Generation(
            model,
            [prompt],
            SAMPLE_TOKENS,
            greedy,
            vocab_size=vocab_size,
            make_step=native.make_step,
        )
        result[f"sample_{when}"] = tokenizer.decode([tokens[0] for tokens in made])
    return result


def warning(result: dict[str, Any]) -> str | None:
    if (added := result["loss_after"] - result["loss_before"]) <= LARGE_LOSS:
        return None
    return (
        f"the loss is large: {added:+.2f} nats, or {math.exp(added):.2f} times the perplexity. "
        "Ask for a lower --ratio, or train the result further"
    )


def format_result(result: dict[str, Any]) -> str:
    rows, base = [result["original"], *result["candidates"]], result["original"]["loss"]
    table = {
        "method": [
            row["method"] + " (saved)" * (row["method"] == result["method"]) for row in rows
        ],
        "format": [row["format"] for row in rows],
        "bytes per token": [f"{row['kv_bytes_per_token']:,}" for row in rows],
        "ratio": [f"{row['ratio']:.2f}" for row in rows],
        "loss": [f"{row['loss']:.4f}" for row in rows],
        "added": [f"{row['loss'] - base:+.4f}" for row in rows],
        "tokens/s": [f"{row['decode_tokens_per_second']:,.0f}" for row in rows],
        "decoder": [row["decoder"] for row in rows],
    }
    before, after = (result[f"kv_bytes_per_token_{when}"] for when in ("before", "after"))
    old, new = result["loss_before"], result["loss_after"]
    lines = [
        format_table(table, words=["format", "decoder"]),
        f"Loss: nats per token on the {result['choice_tokens']:,} tokens that the choice was made "
        f"on. Speed: decoding one row at {result['context']:,} tokens.",
        "",
        *(f"{title:8}{printable(result[key])}" for title, key in SAMPLE_LINES.items()),
        "",
        f"Cache per token: {size(before)} to {size(after)}, {before / after:.2f}× below 16 bits.",
        f"Loss: {old:.4f} to {new:.4f}, {new - old:+.4f} nats on {result['eval_tokens']:,} "
        f"held-out tokens, in windows of {result['context']:,}.",
    ]
    return "\n".join(lines)


def plot(result: dict[str, Any], name: str, path: Path) -> None:
    trials = sorted([*result["candidates"], *result["curve"]], key=lambda trial: trial["ratio"])
    base, before = result["original"]["loss"], result["kv_bytes_per_token_before"]
    figure = Figure(figsize=(7.2, 4.6), layout="constrained")
    axes = figure.subplots()
    for method, (label, colour, marker) in STYLES.items():
        if points := [(t["ratio"], t["loss"] - base) for t in trials if t["method"] == method]:
            style = "-" if len(points) > 1 else ""
            axes.plot(*zip(*points, strict=True), style + marker, color=colour, label=label)
    saved = next(trial for trial in result["candidates"] if trial["method"] == result["method"])
    ring: dict[str, Any] = {"s": 200, "facecolors": "none", "edgecolors": "black", "label": "saved"}
    axes.scatter(saved["ratio"], saved["loss"] - base, **ring)
    axes.set_xscale("log", base=2)
    axes.set_yscale("symlog", linthresh=SMALL_LOSS, linscale=0.4)
    powers = range(math.ceil(math.log2(trials[-1]["ratio"])) + 1)
    axes.set_xticks([2**n for n in powers], [f"{2**n}×\n{size(before / 2**n)}" for n in powers])
    added = [trial["loss"] - base for trial in trials]
    highest = 1.5 * max(SMALL_LOSS, *added)
    axes.set_yticks([tick for tick in (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10) if tick < highest])
    axes.set_ylim(1.5 * min(-SMALL_LOSS / 4, *added), highest)
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="cache: times smaller than at 16 bits, and size per token")
    axes.set(ylabel="loss added (nats per token)")
    axes.set_title(Path(name).name, loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=130)
