"""Remove the heads that matter least, and plot the loss beside random removal."""

from __future__ import annotations

import argparse
import copy
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headlab.errors import UserError, terminal
from headlab.files import write_text
from headlab.wording import command_line

from . import common
from .common import note, positive_int
from .texts import Texts, add_text_arguments, load_texts

if TYPE_CHECKING:
    from headlab.data import Tokenizer
    from headlab.heads.probes import Head
    from headlab.model import GPT

STEPS, LR = 100, 3e-5
MOST_DRAWS = 1000
MODEL, FIGURES, PLOT = RESULTS = "last.ckpt", "pruning.json", "pruning.png"


def parse() -> argparse.Namespace:
    parser = common.make_parser("prune", __doc__)
    common.add_model_argument(parser)
    add = parser.add_argument
    add("--out", required=True, help="a new folder for the pruned model and its curve")
    add("--fraction", type=float, default=0.2, help="share of the heads to remove (default: 0.2)")
    add(
        "--method",
        choices=["importance", "gates", "random"],
        default="importance",
        help="how the heads are chosen (default: importance)",
    )
    add_text_arguments(parser)
    add("--rounds", type=positive_int, default=4, help="steps of the curve (default: 4)")
    add("--random-draws", type=int, default=5, help="random orders to compare with (default: 5)")
    add("--steps", type=positive_int, help=f"gates: training steps (default: {STEPS})")
    add("--lr", type=float, help=f"gates: the weights' rate; 0 freezes them (default: {LR})")
    add("--seed", type=int, default=0, help="for the random draws and the gates (default: 0)")
    common.add_device_arguments(parser, dtype=None)
    args = parser.parse_args()
    if not 0 < args.fraction < 1:
        raise UserError(f"--fraction is a share between 0 and 1, such as 0.2, not {args.fraction}")
    if not 0 <= args.random_draws <= MOST_DRAWS:
        raise UserError(f"--random-draws must be 0 to {MOST_DRAWS:,}, not {args.random_draws}")
    if args.method != "gates" and (args.steps, args.lr) != (None, None):
        raise UserError("--steps and --lr belong to --method gates. Add that, or leave them out")
    args.steps, args.lr = args.steps or STEPS, LR if args.lr is None else args.lr
    if not 0 <= args.lr < math.inf:
        raise UserError(f"--lr must be 0 or more, not {args.lr}")
    if args.text is None and (args.method != "random" or args.eval_text is None):
        raise UserError("prune needs --text PATH: some text like the model's data")
    return args


def main() -> None:
    args = parse()
    out, name = common.unused_folder(args.out, RESULTS), common.chosen_model(args.ckpt)

    from headlab import checkpoint
    from headlab.devices import to_device
    from headlab.heads import curve, head_names, pruning
    from headlab.heads.probes import check_model

    model, tokenizer = checkpoint.load(name)
    check_model(model)
    counts = pruning.schedule(len(head_names(model)), args.fraction, args.rounds)
    model = to_device(model, args.device, "fp32")
    texts = load_texts(args, tokenizer, model.config.context)
    with common.writing_to(out):
        result = {"model": name} | prune(args, model, tokenizer, texts, counts, out)
        write_text(out / FIGURES, json.dumps(result, indent=2, allow_nan=False) + "\n")
        curve.plot(result, out / PLOT)
    if args.json:
        common.print_json(result)
    else:
        print(f"{curve.format_curve(result)}\nThe curve is in {out / PLOT}. Try the model:")
        print(f"  {command_line('sample', '--ckpt', out)}")


def prune(
    args: argparse.Namespace,
    model: GPT,
    tokenizer: Tokenizer,
    texts: Texts,
    counts: list[int],
    out: Path,
) -> dict[str, Any]:
    """Save the pruned model, and then measure the way to it."""
    from headlab import checkpoint
    from headlab.heads import head_names, remove_heads

    heads = len(head_names(model))
    note(f"Removing {counts[-1]} of {heads} heads, method {args.method}")
    fitted, order = choose_heads(args, model, texts, counts)
    checkpoint.save(out / MODEL, remove_heads(fitted, order), tokenizer)
    note(f"Saved {out / MODEL}. Measuring the curve")
    points = measure_curve(args, model, fitted, order, texts, counts)
    return {
        "out": str(out),
        "attn": model.config.kind,
        "method": args.method,
        "weights_trained": fitted is not model,
        "eval_tokens": len(texts.held_out) - 1,
        "loss_before": points[0]["loss"],
        "loss_after": points[-1]["loss"],
        "heads_before": heads,
        "heads_after": heads - len(order),
        "removed": [{"layer": layer, "head": head} for layer, head in order],
        "curve": points,
    }


def choose_heads(
    args: argparse.Namespace, model: GPT, texts: Texts, counts: list[int]
) -> tuple[GPT, list[Head]]:
    """The model to cut, which gates may have trained, and the heads to cut in their order."""
    from headlab.heads import gates, pruning

    if args.method == "importance":
        return model, pruning.importance_order(model, texts.fit, counts)
    if args.method == "random":
        return model, pruning.random_order(model, args.seed, 0)[: counts[-1]]
    fitted = copy.deepcopy(model) if args.lr else model
    seed = args.seed % 2**63
    return fitted, gates.gate_order(fitted, texts.fit, counts[-1], args.steps, args.lr, seed)


def measure_curve(
    args: argparse.Namespace,
    model: GPT,
    fitted: GPT,
    order: list[Head],
    texts: Texts,
    counts: list[int],
) -> list[dict[str, Any]]:
    from tqdm import tqdm

    from headlab.heads.pruning import Point, measure, random_order

    draws = [random_order(model, args.seed, 1 + draw) for draw in range(args.random_draws)]
    with tqdm(total=1 + len(counts) * (1 + len(draws)), leave=False, disable=None) as progress:

        def point(source: GPT, removed: list[Head]) -> Point:
            found = measure(source, removed, texts.held_out, texts.context)
            progress.update()
            return found

        return [asdict(point(model, [])) | {"random_losses": []}] + [
            asdict(point(fitted, order[:count]))
            | {"random_losses": [point(model, draw[:count]).loss for draw in draws]}
            for count in counts
        ]


if __name__ == "__main__":
    with terminal():
        main()
