"""Parameters, FLOPs and KV cache size of a model, beside what MHA, GQA, MQA and MLA would need."""

import argparse
import re
from decimal import Decimal

from headlab.commands.common import make_parser, positive_int, print_json
from headlab.errors import UserError, terminal
from headlab.plan.limits import check_limit

CONTEXT = 4096  # where the model gives none
FLAGS = {
    "layers": "how many layers",
    "heads": "query heads in each",
    "kv_heads": "KV heads in each (default: --heads)",
    "head_dim": "the size of a head",
    "latent_dim": "for MLA: the size of the latent",
    "rope_dim": "for MLA: the size of the rotary key",
    "window": "each layer keeps only the last N tokens",
}


def memory_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *(?:([KMGT])(I?))?B", text.strip().upper())
    power = " KMGT".index(match[2] or " ") if match else 0
    if match and (found := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)):
        return found
    raise argparse.ArgumentTypeError(f"must be a size such as 24GB, 24GiB or 512MB, not {text!r}")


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
    described = parser.add_argument_group("in place of a MODEL")
    for name, meaning in FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        described.add_argument(flag, type=positive_int, metavar="N", help=meaning)
    args = parser.parse_args(argv)

    flags = {name: getattr(args, name) for name in FLAGS}
    if args.model and (given := [name for name in FLAGS if flags[name]]):
        raise UserError(f"give a MODEL or --{given[0].replace('_', '-')}, not both")
    if not (args.model or (args.layers and args.heads and args.head_dim)):
        raise UserError("give a MODEL or a config.json, or all of --layers, --heads and --head-dim")

    for name in (*FLAGS, "context", "batch", "memory"):
        flag = f"--{name.replace('_', '-')}"
        check_limit(flag, getattr(args, name) or 0, name.rpartition("_")[2])

    from headlab.plan import planner, sources

    shape = sources.read_shape(args.model) if args.model else sources.from_flags(**flags)
    context = args.context or shape.context or CONTEXT
    found = planner.plan(shape, planner.Load(context, args.batch, args.dtype, args.memory))
    if args.json:
        print_json(found)
    else:
        print(planner.as_text(found))


if __name__ == "__main__":
    with terminal():
        main()
