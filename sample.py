"""Continue prompts with a model, decoding with a KV cache."""

import argparse

from headlab.commands.common import (
    add_cache_bits_argument,
    add_device_arguments,
    add_model_argument,
    chosen_model,
    make_parser,
    note,
    print_json,
    ready_model,
)
from headlab.errors import terminal
from headlab.wording import size


def parse_arguments() -> argparse.Namespace:
    parser = make_parser("sample", __doc__)
    add_model_argument(parser)
    add = parser.add_argument
    add("--prompt", action="append", help="repeat it for a batch (default: a new document)")
    add("--chat", action="store_true", help="answer each prompt as a user's turn (chat models)")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--top-k", type=int, default=40, metavar="K", help="0 is off (default: 40)")
    add("--top-p", type=float, default=1.0, metavar="P", help="1 is off (default)")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable")
    add("--seed", type=int, default=0, help="default: 0")
    add("--no-cache", action="store_true", help="recompute the whole context for each token")
    add("--ignore-eot", action="store_true", help="continue past the end of a document or turn")
    add("--compile", action="store_true", help="fuse the decoding step with torch.compile")
    add_cache_bits_argument(parser)
    add_device_arguments(parser)
    args = parser.parse_args()
    if args.chat and not args.prompt:
        parser.error("--chat needs a --prompt to answer")
    return args


def main() -> None:
    args = parse_arguments()
    from headlab import checkpoint  # these load torch, which --help does not need
    from headlab.completion import Completions
    from headlab.model import Sampling

    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    model, tokenizer = checkpoint.load(chosen_model(args.ckpt))
    model = ready_model(model, args)
    completions = Completions(
        model,
        tokenizer,
        args.prompt or [""],
        args.max_new_tokens,
        sampling,
        stops=args.stop,
        chat=args.chat,
        stop_at_eot=not args.ignore_eot,
        use_cache=not args.no_cache,
        compiled=args.compile,
    )
    if args.json:
        list(completions)
        print_json(completions.result())
        return

    # The first row streams, and the others follow it. An answer is shown without its question.
    first, *others = completions.rows
    print("" if args.chat else first.prompt, end="", flush=True)
    for index, piece in completions:
        if index == 0:
            print(piece, end="", flush=True)
    for row in others:
        print(f"\n{'-' * 40}\n{'' if args.chat else row.prompt}{row.text}", end="")
    print(flush=True)
    result = completions.result()
    note(
        f"[prefill {result['prefill_tokens_per_second']:,.0f} tokens/s, "
        f"decode {result['decode_tokens_per_second']:,.0f} tokens/s, "
        f"KV cache {size(result['kv_cache_bytes'])}]"
    )


if __name__ == "__main__":
    with terminal():
        main()
