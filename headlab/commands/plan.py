"""Parameters, FLOPs and KV cache size of a model, beside what MHA, GQA, MQA and MLA would need."""

import argparse
from dataclasses import replace

from headlab.errors import UserError, terminal
from headlab.tools.plan.limits import check_limit
from headlab.wording import parse_size

from .common import make_parser, positive_int, print_json

CONTEXT = 4096  # where the model gives none
FLAGS = {
    "layers": "how many layers",
    "width": "of the residual stream",
    "heads": "query heads in each",
    "kv_heads": "KV heads in each (default: --heads)",
    "head_dim": "the size of a head (default: --width / --heads)",
    "latent_dim": "for MLA: the size of the latent",
    "rope_dim": "for MLA: the size of the rotary key",
    "window": "each layer keeps only the last N tokens",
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
    for name, meaning in FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        described.add_argument(flag, type=positive_int, metavar="N", help=meaning)
    args = parser.parse_args(argv)

    flags = {name: getattr(args, name) for name in FLAGS}
    if not (args.model or (args.layers and args.heads and (args.head_dim or args.width))):
        raise UserError(
            "give a MODEL or a config.json, or --layers, --heads and one of --width and --head-dim"
        )
    bits = list(dict.fromkeys(args.cache_bits or [None]))
    if bits[1:] and not args.cache_budget:
        raise UserError(
            "a list of --cache-bits needs --cache-budget. Give that, or one count for both K and V"
        )

    for name in (*FLAGS, "context", "batch", "memory"):
        flag = f"--{name.replace('_', '-')}"
        check_limit(flag, getattr(args, name) or 0, name.rpartition("_")[2])

    from headlab.model import CACHE_BITS, UNQUANTISED
    from headlab.tools.plan import budget, planner, sources
    from headlab.tools.target import Target

    if not set(bits) <= {None, *CACHE_BITS, UNQUANTISED}:
        raise UserError(f"--cache-bits must be among {CACHE_BITS}, or {UNQUANTISED} for none")
    model = sources.read_shape(args.model) if args.model else None
    shape = sources.changed(model, flags) if model else sources.from_flags(**flags)
    if model and model.quantised and not bits[0]:
        kept = "This model's cache is quantised, and the other rows have the same bits."
        note = kept if shape.quantised else "The bits saved with the model do not carry over."
        shape = replace(shape, notes=(*shape.notes, note))
    context = args.context or shape.context or CONTEXT
    load = planner.Load(context, args.batch, args.dtype, args.memory)
    found = planner.plan(shape.with_bits(bits[0]) if bits[0] else shape, load)
    text = planner.as_text(found)
    found |= {"layouts": [], "command": None}
    if args.cache_budget:
        room = parse_size(args.cache_budget)
        target = Target(sources.size_of(shape, context), room, args.batch, args.dtype)
        found |= budget.fit(target, bits, args.window, args.cache_budget)
        text += f"\n\n{budget.as_text(found, args.cache_budget)}"
        if shape.quantised and not bits[0]:
            text += "\nUnlike this model, those layouts are not quantised. Add --cache-bits."
    if args.json:
        print_json(found)
    else:
        print(text)


if __name__ == "__main__":
    with terminal():
        main()
