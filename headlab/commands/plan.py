"""Parameters, FLOPs and KV cache size of a model, beside what MHA, GQA, MQA and MLA would need."""

import argparse

from headlab.errors import UserError
from headlab.tools.sizes import parse_size

from .common import make_parser, positive_int, print_json

CONTEXT = 4096  # where the model gives none
FLAGS = {
    "--layers": "how many layers",
    "--width": "of the residual stream",
    "--heads": "query heads in each",
    "--kv-heads": "KV heads in each (default: --heads)",
    "--head-dim": "the size of a head (default: --width / --heads)",
    "--latent-dim": "for MLA: the size of the latent",
    "--rope-dim": "for MLA: the size of the rotary key",
}


def memory_size(text: str) -> int:
    if 0 < (found := parse_size(text)) < 2**60:
        return found
    raise argparse.ArgumentTypeError(f"must be a size such as 24GB, 24GiB or 512MB, not {text!r}")


def budget_size(text: str) -> str:
    memory_size(text)
    return text.replace(" ", "")


def bit_counts(text: str) -> list[int]:
    return [positive_int(word) for word in text.split(",")]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser("plan", __doc__)
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a run's folder, a .ckpt file, a Hugging Face folder or id, or a config.json",
    )
    add("--context", type=positive_int, help=f"in tokens (default: the model's, or {CONTEXT})")
    add("--batch", type=positive_int, default=1, help="rows (default: 1)")
    add("--dtype", choices=("fp32", "fp16", "bf16"), default="bf16", help="default: bf16")
    add("--memory", type=memory_size, help="the largest batch and context for 24GB, 24GiB, ...")
    add(
        "--cache-budget",
        type=budget_size,
        metavar="SIZE",
        help="list the layouts whose cache fits 200MB, 2GiB, ..., and a study to choose among them",
    )
    add("--minutes", type=positive_int, metavar="N", help="size that study to this time")
    add(
        "--cache-bits",
        type=bit_counts,
        action="extend",
        metavar="N",
        help="of a quantised cache; with --cache-budget, a list such as 16,8,4",
    )
    add = parser.add_argument_group("in place of a MODEL, or to change it").add_argument
    add("--layout", metavar="NAME", help="as in gqa-kv2-sink or 3xdelta+mla")
    add("--window", type=positive_int, metavar="N", help="each layer keeps the last N tokens")
    for flag, meaning in FLAGS.items():
        add(flag, type=positive_int, metavar="N", help=meaning)
    args = parser.parse_args(argv)

    bits = list(dict.fromkeys(args.cache_bits or [None]))
    if bits[1:] and not args.cache_budget:
        raise UserError(
            "a list of --cache-bits needs --cache-budget. Give that, or one count for both K and V"
        )
    if args.minutes and not args.cache_budget:
        raise UserError("--minutes sizes the study for a --cache-budget. Give that too")
    if max(args.context or 0, args.batch) > 2**40:
        raise UserError(f"--context and --batch must be at most {2**40:,}")

    from headlab.model import CACHE_BITS, UNQUANTISED  # these load torch, which --help does not
    from headlab.plugins import load_plugins
    from headlab.tools.plan import planner, sources

    if not set(bits) <= {None, *CACHE_BITS, UNQUANTISED}:
        raise UserError(f"--cache-bits must be among {CACHE_BITS}, or {UNQUANTISED} for none")
    load_plugins()
    shape = sources.read_shape(args)
    args.context = args.context or shape.context or CONTEXT
    if args.window:
        shape.set_window(args.window)
    if bits[0]:
        shape.set_bits(bits[0])
    found = planner.plan(shape, args)
    text = planner.as_text(found)
    if args.cache_budget:
        from headlab.tools.plan import budget  # it loads Hydra and the optimizer

        found |= budget.fit(shape, bits, args)
        text += f"\n\n{budget.as_text(found, args)}"
        if shape.config.cache_bits and not bits[0]:
            text += "\nUnlike this model, those layouts are not quantised. Add --cache-bits."
    if args.json:
        print_json(found)
    else:
        print(text)
