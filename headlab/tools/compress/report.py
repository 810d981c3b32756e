"""The result of `convert`: measured on held-out text, as a table, and as a picture."""

import math
from pathlib import Path

from headlab.data import Tokenizer
from headlab.heads.display import Result, chart, columns
from headlab.model import GPT, Generation, Sampling, cache_bytes_per_token, cache_elements_per_token
from headlab.tools.evaluation import mean_loss
from headlab.tools.tables import format_table
from headlab.wording import note, printable, size

LARGE_LOSS = 0.2  # nats per token
PROMPT_TOKENS, SAMPLE_TOKENS = 24, 40
STYLES = {  # each method's label, and matplotlib's colour and marker
    "heads": ("fewer KV heads", "C7s-"),
    "heads+bits": ("fewer KV heads and bits", "C4D-"),
    "latent": ("a latent", "C1^-"),
    "bits": ("fewer bits", "C2v-"),
    "latent+bits": ("a latent and fewer bits", "C0o-"),
}
COLUMNS = {
    "method": "{method}",
    "format": "{format}",
    "bytes per token": "{kv_bytes_per_token:,}",
    "ratio": "{ratio:.2f}",
    "loss": "{loss:.4f}",
    "added": "{added:+.4f}",
    "tokens/s": "{decode_tokens_per_second:,.0f}",
    "decoder": "{decoder}",
}


def compare(
    old: GPT, new: GPT, tokenizer: Tokenizer, held_out: list[int], context: int, by_ratio: bool
) -> Result:
    result: Result = {"eval_tokens": len(held_out[1:]), "context": context}
    prompt, greedy = held_out[:PROMPT_TOKENS], Sampling(temperature=0)
    vocab_size = tokenizer.vocab_size
    for when, model in ("before", old), ("after", new):
        result[f"loss_{when}"] = mean_loss(model, held_out, context) if held_out else None
        result[f"kv_bytes_per_token_{when}"] = cache_bytes_per_token(model.config)
        if by_ratio:
            steps = Generation(model, [prompt], SAMPLE_TOKENS, greedy, vocab_size=vocab_size)
            result[f"sample_{when}"] = tokenizer.decode(step[0] for step in steps)
        else:
            result[f"kv_heads_{when}"] = len(model.config.group_sizes(0))
            result[f"kv_elements_per_token_{when}"] = cache_elements_per_token(model.config)
    if by_ratio:
        result["prompt"] = tokenizer.decode(prompt)
        result["warning"] = warning(result["loss_after"] - result["loss_before"])
        if result["warning"]:
            note(f"warning: {result['warning']}")
    return result


def warning(added: float) -> str | None:
    if added <= LARGE_LOSS:
        return None
    return (
        f"the loss is large: {added:+.2f} nats, or {math.exp(added):.2f} times the perplexity. "
        "Ask for a lower --ratio, or train the result further"
    )


def format_change(result: Result) -> str:
    before, after = result["kv_bytes_per_token_before"], result["kv_bytes_per_token_after"]
    cache = f"Cache per token: {size(before)} to {size(after)}, {before / after:.2f}× smaller."
    if not result["eval_tokens"]:
        return f"{cache}\nThe loss was not measured: give --eval-text for that."
    old, new = result["loss_before"], result["loss_after"]
    return (
        f"{cache}\nLoss: {old:.4f} to {new:.4f}, {new - old:+.4f} nats per token on "
        f"{result['eval_tokens']:,} held-out tokens, in windows of {result['context']:,}."
    )


def format_trials(result: Result) -> str:
    rows = [result["original"], *result["candidates"]]
    table = columns([row | {"added": row["loss"] - rows[0]["loss"]} for row in rows], COLUMNS)
    table["method"][table["method"].index(result["method"])] += " (saved)"
    lines = [
        format_table(table, words=["format", "decoder"]),
        f"Loss: nats per token on the {result['choice_tokens']:,} tokens that the choice was made "
        "on. Speed: decoding one row near the end of a window.\n",
        "Prompt: " + printable(result["prompt"]),
        "Before: " + printable(result["sample_before"]),
        "After:  " + printable(result["sample_after"]),
    ]
    return "\n".join(lines)


def plot(result: Result, path: Path) -> None:
    trials = sorted(result["candidates"] + result["curve"], key=lambda trial: trial["ratio"])
    base = result["original"]["loss"]
    xlabel = f"times smaller than {size(result['kv_bytes_per_token_before'])} per token"
    with chart(path, result["model"], xlabel, "loss added (nats per token)") as axes:
        axes.set_xscale("log", base=2)
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)  # linear up to 0.01 nats
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.yaxis.set_major_formatter("{x:g}")
        for method, (label, style) in STYLES.items():
            if points := [(t["ratio"], t["loss"] - base) for t in trials if t["method"] == method]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        saved = next(t for t in result["candidates"] if t["method"] == result["method"])
        axes.plot(saved["ratio"], saved["loss"] - base, "ko", ms=14, mfc="none", label="saved")
        axes.set_xlim(left=1)
