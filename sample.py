"""Continue prompts with a model, decoding with a KV cache."""

import argparse

from headlab.commands.common import add_model_argument, chosen_model, make_parser, note, print_json
from headlab.errors import terminal
from headlab.wording import size


def parse_arguments() -> argparse.Namespace:
    parser = make_parser("sample", __doc__)
    add_model_argument(parser)
    add = parser.add_argument
    add("--prompt", action="append", help="repeat it for a batch (default: a new document)")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--top-k", type=int, default=40, metavar="K", help="0 is off (default: 40)")
    add("--top-p", type=float, default=1.0, metavar="P", help="1 is off (default)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable")
    add("--seed", type=int, default=0, help="default: 0")
    add("--no-cache", action="store_true", help="recompute the whole context for each token")
    add("--ignore-eot", action="store_true", help="go on past the end of a document")
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the best one here)")
    add(
        "--compile", action="store_true", help="decode with one static graph; on CUDA, a CUDA graph"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    from headlab import checkpoint  # these load torch, which --help does not need
    from headlab.completion import Completions, to_device
    from headlab.model import Sampling

    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    model, tokenizer = checkpoint.load(chosen_model(args.ckpt))
    completions = Completions(
        to_device(model, args.device),
        tokenizer,
        args.prompt or [""],
        args.max_new_tokens,
        sampling,
        stops=args.stop,
        stop_at_eot=not args.ignore_eot,
        use_cache=not args.no_cache,
        compiled=args.compile,
    )
    if not args.json:  # the first row streams; the others follow it
        print(completions.rows[0].prompt, end="", flush=True)
    for row, piece in completions:
        if row == 0 and not args.json:
            print(piece, end="", flush=True)

    result = completions.result()
    if args.json:
        print_json(result)
        return
    print(
        "".join(f"\n{'-' * 40}\n{row.prompt}{row.text}" for row in completions.rows[1:]), flush=True
    )
    note(
        f"[prefill {result['prefill_tokens_per_second']:,.0f} tokens/s, "
        f"decode {result['decode_tokens_per_second']:,.0f} tokens/s, "
        f"KV cache {size(result['kv_cache_bytes'])}]"
    )


if __name__ == "__main__":
    with terminal():
        main()
