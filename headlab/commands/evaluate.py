"""Score models on a text: their loss, their KL divergence from another, and what they retrieve."""

import argparse
import math
from typing import Any

from headlab.errors import UserError
from headlab.tools.tables import format_table

from .common import (
    add_cache_bits_argument,
    add_device_arguments,
    chosen_model,
    make_parser,
    positive_int,
    print_json,
    ready_model,
)

LONGEST_CONTEXT = 8192  # of the default; a window's memory grows with it, and its time faster
CHARACTERS_PER_FACT = 2048  # a generous bound on the text round each
COLUMNS = {
    "model": ("model", ""),
    "loss": ("loss, nats per token", ".4f"),
    "perplexity": ("perplexity", ",.2f"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "kl": ("KL", "z.4f"),
    "same_top_token": ("same top token", ".1%"),
    "retrieval": ("facts found", ".1%"),
    "retrieval_loss": ("nats per answer", ".2f"),
}


def parse() -> argparse.Namespace:
    parser = make_parser("evaluate", __doc__)
    add = parser.add_argument
    add(
        "--ckpt",
        nargs="*",
        action="extend",
        metavar="MODEL",
        help="one or more: a run's folder, a .ckpt file, or a Hugging Face folder or id "
        "(default: the newest run under runs/)",
    )
    add("--text", required=True, help="a file, folder or glob")
    add(
        "--context",
        type=positive_int,
        help=f"tokens per window (default: the shortest model's, {LONGEST_CONTEXT} at most)",
    )
    add("--max-tokens", type=positive_int, help="predict tokens 1 to this one (default: all)")
    add(
        "--against",
        metavar="MODEL",
        help="give the KL divergence from this model, which --cache-bits leaves as it is",
    )
    add(
        "--retrieval",
        nargs="?",
        type=positive_int,
        const=200,
        metavar="FACTS",
        help="plant facts in the text and ask for them (default: 200 or a few more)",
    )
    add_cache_bits_argument(parser)
    add_device_arguments(parser, dtype="fp32")
    return parser.parse_args()


def score(source: str, args: argparse.Namespace, context: int, other: Any) -> Any:
    """One model's row of the table."""
    from headlab.checkpoint import load
    from headlab.data import read_text
    from headlab.model.generate import overflow_error
    from headlab.tools import retrieval
    from headlab.tools.evaluation import text_scores

    model, tokenizer = load(source)
    model = ready_model(model, args)
    if args.retrieval:  # first, since it may be refused
        text = tokenizer.encode(read_text(args.text, args.retrieval * CHARACTERS_PER_FACT))
        quizzes = retrieval.make_quizzes(tokenizer, text, context, args.retrieval)
    scores = text_scores(model, tokenizer, args.text, context, args.max_tokens, other)
    if not scores["bytes"]:
        raise UserError(f"{args.text} is too short: it needs 2 tokens or more")
    loss = scores["loss"]
    if args.dtype == "fp16" and not math.isfinite(loss + scores.get("kl", 0)):
        raise overflow_error(model)
    if not loss < 700:  # NaN, or a perplexity beyond any float
        raise UserError(f"the loss of {source} is {loss}: it has diverged. Use another checkpoint")
    scores["perplexity"] = math.exp(loss)
    scores["bits_per_byte"] = loss * scores["tokens"] / math.log(2) / scores["bytes"]
    if args.retrieval:
        scores |= retrieval.summary(retrieval.ask(model, quizzes))
    return {"model": source, **scores, "context": context}


def format_rows(rows: list[Any]) -> str:
    first = rows[0]
    table = {
        title: [format(row[key], form) for row in rows]
        for key, (title, form) in COLUMNS.items()
        if key in first
    }
    for depth in first.get("retrieval_by_depth", ()):
        shares = (row["retrieval_by_depth"].get(depth, math.nan) for row in rows)
        table[f"at {depth}"] = [f"{share:.0%}" for share in shares]
    footer = "On {tokens:,} tokens ({bytes:,} bytes), in windows of {context:,}."
    if "facts" in first:
        footer += " {facts:,} facts were planted, at these depths of a window."
    return "\n".join([format_table(table), *dict.fromkeys(map(footer.format_map, rows))])


def main() -> None:
    args = parse()
    sources = args.ckpt or [chosen_model(None)]

    from headlab.checkpoint import describe, load  # these load torch, which --help does not need
    from headlab.inference import to_device

    names = [*sources, args.against] if args.against else sources
    configs, tokenizers = zip(*map(describe, names), strict=True)
    longest = min(config.context for config in configs)
    context = args.context or min(longest, LONGEST_CONTEXT)
    if context > longest:
        raise UserError(f"--context {context} is longer than the model's. Use {longest} or less")
    other = None
    if args.against:
        if any(each.tokens != tokenizers[-1].tokens for each in tokenizers):
            raise UserError(
                f"--against needs models with the tokens of {args.against}. "
                "Leave it out, and compare their bits per byte"
            )
        other = to_device(load(args.against)[0], args.device, args.dtype)
    rows = [score(source, args, context, other) for source in sources]
    if args.json:
        print_json({"models": rows} if len(rows) > 1 else rows[0])
    else:
        print(format_rows(rows))
