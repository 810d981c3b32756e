"""Remove the heads that matter least, and plot the loss beside random removal."""

import argparse
import copy
import json
import math

from headlab.errors import UserError
from headlab.files import write_text
from headlab.wording import command_line, note, show

from . import common, inputs, out_folder
from .common import positive_int

STEPS, LR = 100, 3e-5
MOST_DRAWS = 1000
MODEL, FIGURES, PLOT = RESULTS = "last.ckpt", "pruning.json", "pruning.png"


def parse() -> argparse.Namespace:
    parser = common.make_parser("prune", __doc__)
    add = parser.add_argument
    add("--fraction", type=float, default=0.2, help="share of the heads to remove (default: 0.2)")
    add(
        "--method",
        choices=["importance", "gates", "random"],
        default="importance",
        help="how the heads are chosen (default: importance). random can do with --eval-text alone",
    )
    add("--rounds", type=positive_int, default=4, help="of scoring, and of the curve (default: 4)")
    add(
        "--random-draws",
        type=int,
        default=5,
        help="random orders to compare with; each costs an evaluation per round (default: 5)",
    )
    add(
        "--steps",
        type=positive_int,
        help="gates: training steps of about 512 tokens; for many, raise --max-tokens too "
        "(default: 100)",
    )
    add("--lr", type=float, help="gates: the weights' rate; 0 freezes them (default: 3e-5)")
    inputs.add_arguments(parser)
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
    out = out_folder.unused_folder(args.out, RESULTS)

    from headlab import checkpoint
    from headlab.heads import curve, head_names, known, pruning, surgery

    name, model, tokenizer = inputs.load_model(args)
    known.require_known(model.config, "prune")
    heads = len(head_names(model))
    counts = pruning.schedule(heads, args.fraction, args.rounds)
    windows, held_out, context = inputs.load_texts(args, tokenizer, model.config.context)
    trained = args.method == "gates" and args.lr > 0
    fitted = copy.deepcopy(model) if trained else model
    with out_folder.writing_to(out):
        note(f"Removing {counts[-1]} of {heads} heads, method {args.method}")
        if args.method == "importance":
            order = pruning.importance_order(model, windows, counts)
        elif args.method == "gates":
            order = pruning.gate_order(fitted, windows, counts[-1], args.steps, args.lr, args.seed)
        else:
            order = pruning.random_order(model, args.seed, 0)[: counts[-1]]
        checkpoint.save(out / MODEL, surgery.remove_heads(fitted, order), tokenizer)
        note(f"Saved {out / MODEL}. Measuring the curve")
        draws = [pruning.random_order(model, args.seed, 1 + n) for n in range(args.random_draws)]
        points = curve.measure(model, fitted, order, draws, counts, held_out, context)
        result = {
            "model": name,
            "out": str(out),
            "attn": model.config.layout.kind,
            "method": args.method,
            "weights_trained": trained,
            "eval_tokens": len(held_out) - 1,
            "loss_before": points[0]["loss"],
            "loss_after": points[-1]["loss"],
            "heads_before": heads,
            "heads_after": heads - len(order),
            "removed": [{"layer": layer, "head": head} for layer, head in order],
            "curve": points,
        }
        write_text(out / FIGURES, json.dumps(result, indent=2, allow_nan=False) + "\n")
        curve.plot(result, out / PLOT)
    if args.json:
        common.print_json(result)
    else:
        sample = command_line("sample", "--ckpt", out)
        show(f"{curve.describe(result)}\nThe curve is in {out / PLOT}. Try the model:\n  {sample}")
