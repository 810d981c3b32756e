"""Loss, perplexity and bits per byte of a model on a text."""

import math

from headlab.errors import UserError, terminal
from headlab.tools.tables import format_table
from headlab.wording import note

from .common import (
    add_cache_bits_argument,
    add_device_arguments,
    add_model_argument,
    chosen_model,
    make_parser,
    positive_int,
    print_json,
    ready_model,
)

LONGEST_CONTEXT = 8192  # of the default; a window's memory grows with it, and its time faster


def main() -> None:
    parser = make_parser("evaluate", __doc__)
    add_model_argument(parser)
    parser.add_argument("--text", required=True, help="a file, folder or glob")
    parser.add_argument(
        "--context",
        type=positive_int,
        help=f"tokens per window (default: the model's context, {LONGEST_CONTEXT} at most)",
    )
    parser.add_argument(
        "--max-tokens", type=positive_int, help="predict tokens 1 to this one (default: all)"
    )
    add_cache_bits_argument(parser)
    add_device_arguments(parser, dtype="fp32")
    args = parser.parse_args()
    source = chosen_model(args.ckpt)

    from headlab.checkpoint import load  # these load torch, which --help does not need
    from headlab.model.generate import overflow_error
    from headlab.tools.evaluation import totals

    model, tokenizer = load(source)
    context = args.context or min(model.config.context, LONGEST_CONTEXT)
    if context > model.config.context:
        raise UserError(
            f"--context {context} is longer than the model's. Use {model.config.context} or less"
        )
    if not args.context and context < model.config.context:
        note(f"Windows of {context:,} tokens. --context takes up to {model.config.context:,}.")
    model = ready_model(model, args)
    nats, tokens, size = totals(model, tokenizer, args.text, context, args.max_tokens)
    if not size:
        raise UserError(f"{args.text} is too short: it needs 2 tokens or more")
    loss, bits_per_byte = nats / tokens, nats / math.log(2) / size
    if args.dtype == "fp16" and not math.isfinite(loss):
        raise overflow_error(model)
    if not loss < 700:  # NaN, or a perplexity beyond any float
        raise UserError(f"the loss of {source} is {loss}: it has diverged. Use another checkpoint")
    if args.json:
        scores = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte}
        print_json(scores | {"tokens": tokens, "bytes": size, "context": context})
        return
    table = {
        "loss, nats per token": [f"{loss:.4f}"],
        "perplexity": [f"{math.exp(loss):,.2f}"],
        "bits per byte": [f"{bits_per_byte:.4f}"],
    }
    print(format_table(table))
    cache = ", through a quantised cache" if model.config.cache_bits else ""
    print(f"On {tokens:,} tokens ({size:,} bytes), in windows of {context:,}{cache}.")


if __name__ == "__main__":
    with terminal():
        main()
