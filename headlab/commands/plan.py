"""Parameters, FLOPs and KV cache size of a model, beside what MHA, GQA, MQA and MLA would need."""

import argparse

from headlab.errors import UserError, terminal
from headlab.tools.sizes import parse_size

from .common import make_parser, positive_int, print_json

CONTEXT = 4096  # where the model gives none
LIMITS = {"context": 2**40, "batch": 2**40, "window": 2**26, "memory": 2**60}
FLAGS = {
    "layers": "how many layers",
    "width": "of the residual stream",
    "heads": "query heads in each",
    "kv_heads": "KV heads in each (default: --heads)",
    "head_dim": "the size of a head (default: --width / --heads)",
    "latent_dim": "for MLA: the size of the latent",
    "rope_dim": "for MLA: the size of the rotary key",
}


def memory_size(text: str) -> int:
    if found := parse_size(text):
        return found
    raise argparse.ArgumentTypeError(f"must be a size such as 24GB, 24GiB or 512MB, not {text!r}")


def budget_size(text: str) -> str:
    memory_size(text)
    return text.replace(" ", "")


def bit_counts(text: str) -> list[int]:
    return [positive_int(word) for word in text.split(",")]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser("plan", __doc__)
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a run's folder, a .ckpt file, a Hugging Face folder or id, or a config.json",
    )
    parser.add_argument(
        "--context", type=positive_int, help=f"tokens per row (default: the model's, or {CONTEXT})"
    )
    parser.add_argument("--batch", type=positive_int, default=1, help="rows (default: 1)")
    parser.add_argument(
        "--dtype",
        choices=("fp32", "fp16", "bf16"),
        default="bf16",
        help="of weights and cache (default: bf16)",
    )
    parser.add_argument(
        "--memory", type=memory_size, help="find the largest batch and context for 24GB, 24GiB, ..."
    )
    parser.add_argument(
        "--cache-budget",
        type=budget_size,
        metavar="SIZE",
        help="list the layouts whose cache fits 200MB, 2GiB, ..., and a study to choose among them",
    )
    parser.add_argument(
        "--cache-bits",
        type=bit_counts,
        action="extend",
        metavar="N",
        help="of a quantised cache; with --cache-budget, a list such as 16,8,4",
    )
    described = parser.add_argument_group("in place of a MODEL, or to change it")
    described.add_argument("--layout", metavar="NAME", help="as in gqa-kv2-sink or 3xdelta+mla")
    described.add_argument(
        "--window", type=positive_int, metavar="N", help="each layer keeps only the last N tokens"
    )
    for name, meaning in FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        described.add_argument(flag, type=positive_int, metavar="N", help=meaning)
    args = parser.parse_args(argv)

    bits = list(dict.fromkeys(args.cache_bits or [None]))
    if bits[1:] and not args.cache_budget:
        raise UserError(
            "a list of --cache-bits needs --cache-budget. Give that, or one count for both K and V"
        )

    for name, limit in LIMITS.items():
        if (getattr(args, name) or 0) > limit:
            raise UserError(f"--{name} is over the limit of {limit:,}. Give a smaller number")

    from headlab.model import CACHE_BITS, UNQUANTISED  # these load torch, which --help does not
    from headlab.plugins import load_plugins
    from headlab.tools.plan import budget, planner, sources
    from headlab.tools.target import Size, Target

    if not set(bits) <= {None, *CACHE_BITS, UNQUANTISED}:
        raise UserError(f"--cache-bits must be among {CACHE_BITS}, or {UNQUANTISED} for none")
    load_plugins()
    if args.model:
        shape = sources.changed(sources.read_shape(args.model), args)
    else:
        shape = sources.from_flags(args)
    if args.window:
        shape = shape.with_cost(window=args.window)
    config, notes = shape.config, []
    if bits[0] == UNQUANTISED:
        shape = shape.with_cost(bits=None)
    elif bits[0]:
        shape = shape.with_cost(bits=bits[0])
        notes.append(f"The cache is at {bits[0]} bits, with a 16-bit scale for each 32 elements.")
    elif config.cache_bits:
        notes.append("This model's cache is quantised, and the other rows have the same bits.")
    context = args.context or shape.context or CONTEXT
    load = planner.Load(context, args.batch, args.dtype, args.memory)
    found = planner.plan(shape, load)
    found["notes"] += notes
    text = planner.as_text(found)
    found |= {"layouts": [], "command": None}
    if args.cache_budget:
        size = Size(config.layers, config.width, config.heads, config.head_dim, context)
        target = Target(size, parse_size(args.cache_budget), args.batch, args.dtype)
        found |= budget.fit(target, bits, args.window, args.cache_budget)
        text += f"\n\n{budget.as_text(found, args.cache_budget)}"
        if config.cache_bits and not bits[0]:
            text += "\nUnlike this model, those layouts are not quantised. Add --cache-bits."
    if args.json:
        print_json(found)
    else:
        print(text)


if __name__ == "__main__":
    with terminal():
        main()
