"""The result of `convert`: measured on held-out text, as a table, and as a picture."""

import math
from pathlib import Path

from headlab.data import DataError, Tokenizer
from headlab.errors import UserError
from headlab.heads.display import Result, chart, columns
from headlab.model import GPT, Generation, Sampling, cache_elements_per_token
from headlab.tools import retrieval
from headlab.tools.evaluation import Reference
from headlab.tools.tables import format_table
from headlab.wording import note, printable, size

from .formats import model_bytes

LARGE_LOSS = 0.2  # nats per token
PROMPT_TOKENS, SAMPLE_TOKENS = 24, 40
STYLES = {  # each method's label, and matplotlib's colour and marker
    "heads": ("fewer KV heads", "C7s-"),
    "latent": ("a latent", "C1^-"),
    "bits": ("fewer bits", "C2v-"),
    "latent+bits": ("a latent and fewer bits", "C0o-"),
}
COLUMNS = {
    "method": "{method}",
    "format": "{format}",
    "bytes per token": "{kv_bytes_per_token:,}",
    "ratio": "{ratio:.2f}",
    "KL": "{kl:z.4f}",  # rounding can put a KL of 0 just below it
    "loss": "{loss:.4f}",
    "tokens/s": "{decode_tokens_per_second:,.0f}",
    "decoder": "{decoder}",
}


def compare(
    old: GPT, new: GPT, tokenizer: Tokenizer, held_out: list[int], context: int, by_ratio: bool
) -> Result:
    result: Result = {"eval_tokens": len(held_out[1:]), "context": context}
    prompt, greedy = held_out[:PROMPT_TOKENS], Sampling(temperature=0)
    vocab_size, answers = tokenizer.vocab_size, []
    reference = Reference(old, held_out, context) if held_out else None
    try:
        quizzes = retrieval.make_quizzes(tokenizer, held_out, context) if held_out else []
    except (UserError, DataError) as error:
        note(f"Retrieval is not measured: {error}")
        quizzes = []
    for when, model in ("before", old), ("after", new):
        scores = reference.score(model) if reference else {}
        result |= {key: scores.get(key) for key in ("kl", "same_top_token")}  # the new model's stay
        answers.append(retrieval.ask(model, quizzes))
        found = scores | (retrieval.summary(answers[-1]) if quizzes else {})
        for key in "loss", "retrieval", "retrieval_by_depth", "retrieval_loss":
            result[f"{key}_{when}"] = found.get(key)
        result[f"kv_bytes_per_token_{when}"] = model_bytes(model.config, context)
        if by_ratio:
            steps = Generation(model, [prompt], SAMPLE_TOKENS, greedy, vocab_size=vocab_size)
            result[f"sample_{when}"] = tokenizer.decode(step[0] for step in steps)
        else:
            result[f"kv_heads_{when}"] = len(model.config.group_sizes(0))
            result[f"kv_elements_per_token_{when}"] = cache_elements_per_token(model.config)
    if by_ratio:
        result["prompt"] = tokenizer.decode(prompt)
    changes = [after.right - before.right for before, after in zip(*answers, strict=True)]
    added = result["loss_after"] - result["loss_before"] if held_out else 0
    result |= {
        "facts": len(changes),
        "warning": warning(added, changes.count(-1), changes.count(1)),
    }
    if result["warning"]:
        note(f"warning: {result['warning']}")
    return result


def warning(added: float, lost: int = 0, gained: int = 0) -> str | None:
    """`lost` facts were found before and not after. By chance, as many would be `gained`."""
    harm = []
    if added > LARGE_LOSS:
        times = f"{math.exp(added):.2f} times the perplexity"
        harm.append(f"the loss is large: {added:+.2f} nats, or {times}")
    if lost - gained > 2 * math.sqrt(lost + gained):  # a sign test, at two standard errors
        harm.append(f"retrieval has suffered: {lost} facts were lost, and {gained} gained")
    cure = ". Shrink the cache less, or train the result further"
    return "; ".join(harm) + cure if harm else None


def format_change(result: Result) -> str:
    before, after = result["kv_bytes_per_token_before"], result["kv_bytes_per_token_after"]
    lines = [f"Cache per token: {size(before)} to {size(after)}, {before / after:.2f}× smaller."]
    if result["eval_tokens"]:
        lines += [
            "On {eval_tokens:,} held-out tokens, in windows of {context:,}:",
            "KL from the original: {kl:z.4f} nats per token. Same top token: {same_top_token:.1%}.",
            "Loss: {loss_before:.4f} to {loss_after:.4f}.",
        ]
    else:
        lines.append("The loss was not measured: give --eval-text for that.")
    if result["facts"]:
        lines.append(
            "Retrieval of {facts} planted facts: {retrieval_before:.1%} to {retrieval_after:.1%}, "
            "at {retrieval_loss_before:.2f} and {retrieval_loss_after:.2f} nats per answer."
        )
    return "\n".join(lines).format_map(result)


def format_trials(result: Result) -> str:
    table = columns([result["original"], *result["candidates"]], COLUMNS)
    table["method"][table["method"].index(result["method"])] += " (saved)"
    lines = [
        format_table(table, words=["format", "decoder"]),
        f"KL and loss: nats per token on the {result['choice_tokens']:,} tokens that the choice "
        "was made on. Speed: decoding one row near the end of a window.\n",
        "Prompt: " + printable(result["prompt"]),
        "Before: " + printable(result["sample_before"]),
        "After:  " + printable(result["sample_after"]),
    ]
    return "\n".join(lines)


def plot(result: Result, path: Path) -> None:
    trials = sorted(result["candidates"] + result["curve"], key=lambda trial: trial["ratio"])
    xlabel = f"times smaller than {size(result['kv_bytes_per_token_before'])} per token"
    with chart(path, result["model"], xlabel, "KL from the original (nats per token)") as axes:
        axes.set_xscale("log", base=2)
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.4)  # linear up to 0.01 nats
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.yaxis.set_major_formatter("{x:g}")
        for method, (label, style) in STYLES.items():
            if points := [(t["ratio"], t["kl"]) for t in trials if t["method"] == method]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        saved = next(t for t in result["candidates"] if t["method"] == result["method"])
        axes.plot(saved["ratio"], saved["kl"], "ko", ms=14, mfc="none", label="saved")
        axes.set_xlim(left=1)
