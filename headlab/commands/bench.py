"""Time a model's prefill and decoding, and set them against what this machine can do."""

from headlab.errors import UserError
from headlab.tools.tables import format_table
from headlab.wording import size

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

MOST_STEPS, LIMITS = 2**16, {"batch": 2**14, "repeats": 1000}


def main() -> None:
    parser = make_parser("bench", __doc__)
    add_model_argument(parser)
    add = parser.add_argument
    add("--context", type=positive_int, help="prompt tokens (default: half the model's, up to 512)")
    add("--batch", type=positive_int, default=1, help="default: 1")
    add("--new-tokens", type=positive_int, default=32, help="decoding steps timed (default: 32)")
    add("--repeats", type=positive_int, default=3, help="for the median (default: 3)")
    add_cache_bits_argument(parser)
    add_device_arguments(parser)
    add("--compile", action="store_true", help="fuse the decoding step with torch.compile")
    args = parser.parse_args()
    for flag, most in LIMITS.items():
        if getattr(args, flag) > most:
            parser.error(f"--{flag} must be at most {most:,}")

    from headlab import checkpoint, native  # these load torch, which --help does not need
    from headlab.tools import speed

    model = ready_model(checkpoint.load(chosen_model(args.ckpt))[0], args)
    limit = model.config.context
    context = args.context or max(1, min(512, limit // 2))
    if context > limit:
        raise UserError(f"--context {context} is past this model's context: use {limit} or less")
    # Decoding past the context would time another prefill, so the prompt leaves room.
    steps = min(args.new_tokens, limit - 1)
    if not 0 < steps <= MOST_STEPS:
        raise UserError(
            f"bench times 1 to {MOST_STEPS:,} steps, not {steps:,}. "
            + ("Lower --new-tokens" if steps else "Give a model with a context of 2 or more")
        )
    context = min(context, limit - steps)
    result, decoder = speed.measure(model, context, args.batch, steps, args.repeats, args.compile)
    result |= speed.machine_limits(model.head_weight)
    if args.json:
        short = "c" if decoder == speed.C_STEP else "pytorch"
        print_json(result | {"context": context, "batch": args.batch, "decoder": short})
        return
    flops, reads = result["prefill_flops_per_second"], result["decode_bytes_per_second"]
    table = {
        "": ["Prefill", "Decode"],
        "tokens/s": [f"{result[f'{p}_tokens_per_second']:,.1f}" for p in ("prefill", "decode")],
        "rate": [f"{flops / 1e9:,.0f} GFLOP/s", f"{reads / 1e9:,.1f} GB/s"],
        "against this machine": [
            f"{flops / result['matmul_flops_per_second']:.0%} of its matrix-product rate",
            f"{reads / result['read_bytes_per_second']:.0%} of its read bandwidth",
        ],
    }
    if args.compile:
        decoder += ", compiled"
    elif decoder == speed.EAGER and model.head_weight.is_cpu:
        decoder += f": {native.why_not(model, args.batch)}"
    print(f"Batch {args.batch}, {context:,} prompt tokens, {steps} new, {model.head_weight.device}")
    print(format_table(table))
    print(f"KV cache {size(result['kv_cache_bytes'])}\nDecoded by {decoder}")
