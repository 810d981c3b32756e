"""Time a model's prefill and decoding, and set them against what this machine can do."""

from headlab.commands.common import (
    add_device_arguments,
    add_model_argument,
    chosen_model,
    make_parser,
    positive_int,
    print_json,
)
from headlab.errors import UserError, terminal
from headlab.wording import size


def main() -> None:
    parser = make_parser("bench", __doc__)
    add_model_argument(parser)
    add = parser.add_argument
    add("--context", type=positive_int, help="prompt tokens (default: half the model's, up to 512)")
    add("--batch", type=positive_int, default=1, help="default: 1")
    add("--new-tokens", type=positive_int, default=32, help="decoding steps timed (default: 32)")
    add("--repeats", type=positive_int, default=3, help="the median is reported (default: 3)")
    add_device_arguments(parser)
    add("--compile", action="store_true", help="fuse the decoding step with torch.compile")
    args = parser.parse_args()

    from headlab import checkpoint, native, speed
    from headlab.devices import to_device

    model = to_device(checkpoint.load(chosen_model(args.ckpt))[0], args.device, args.dtype)
    limit = model.config.context
    context = args.context or max(1, min(512, limit // 2))
    if context > limit:
        raise UserError(f"--context {context} is past this model's context: use {limit} or less")
    # Decoding past the context would time another prefill, so the prompt leaves room.
    steps = min(args.new_tokens, limit - 1)
    context = min(context, limit - steps)
    result = speed.measure(model, context, args.batch, steps, args.repeats, args.compile)
    result |= speed.machine_limits(model.head_weight)
    reason = "--compile was given" if args.compile else native.why_not(model, args.batch)
    if args.json:
        decoder = "pytorch" if reason else "c"
        print_json(result | {"context": context, "batch": args.batch, "decoder": decoder})
        return
    flops, reads = result["prefill_flops_per_second"], result["decode_bytes_per_second"]
    print(
        f"Batch {args.batch}, {context:,} prompt tokens, {steps} new, {model.head_weight.device}\n"
        f"Prefill  {result['prefill_tokens_per_second']:10,.1f} tokens/s  "
        f"{flops / 1e9:,.0f} GFLOP/s, "
        f"{flops / result['matmul_flops_per_second']:.0%} of this machine's matrix-product rate\n"
        f"Decode   {result['decode_tokens_per_second']:10,.1f} tokens/s  {reads / 1e9:,.1f} GB/s, "
        f"{reads / result['read_bytes_per_second']:.0%} of its read bandwidth\n"
        f"KV cache {size(result['kv_cache_bytes'])}\n"
        f"Decoded by {f'PyTorch: {reason}' if reason else 'the C step'}"
    )


if __name__ == "__main__":
    with terminal():
        main()
