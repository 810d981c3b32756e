"""Continue prompts with a model, decoding with a KV cache."""

import argparse

from headlab import checkpoint, native
from headlab.commands.common import (
    add_cache_bits_argument,
    add_device_arguments,
    add_model_argument,
    chosen_model,
    make_parser,
    print_json,
    ready_model,
)
from headlab.completion import Completions
from headlab.errors import terminal
from headlab.model import Sampling
from headlab.wording import note, size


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
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
    if args.chat:  # the process that runs chat templates can start while the model loads
        from headlab.data import chat_template

        chat_template.start()
    model, tokenizer = checkpoint.load(chosen_model(args.ckpt))
    model = ready_model(model, args)

    prompts = args.prompt or [""]
    completions = Completions(
        model,
        tokenizer,
        prompts,
        args.max_new_tokens,
        sampling,
        stops=args.stop,
        chat=args.chat,
        stop_at_eot=not args.ignore_eot,
        use_cache=not args.no_cache,
        compiled=args.compile,
    )
    if model.head_weight.is_cpu and not (completions.generation.step or args.no_cache):
        note(f"Decoding with PyTorch, which is slower: {native.why_not(model, len(prompts))}.")
    if args.json:
        list(completions)
        print_json(completions.result())
    else:
        stream(completions, with_prompts=not args.chat)


def stream(completions: Completions, with_prompts: bool) -> None:
    """Print the first row as it is made, then the other rows, and then the speed."""
    first, *others = completions.rows
    print(first.prompt if with_prompts else "", end="", flush=True)
    try:
        for index, piece in completions:
            if index == 0:
                print(piece, end="", flush=True)
        for row in others:
            print(f"\n{'-' * 40}\n{row.prompt if with_prompts else ''}{row.text}", end="")
    finally:  # so that an error starts on a line of its own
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
