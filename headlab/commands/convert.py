"""Shrink a model's KV cache, to a size by the best method or to fewer KV heads, and measure it."""

import argparse
import math

from headlab.errors import UserError
from headlab.wording import command_line, show

from . import common, inputs, out_folder

TOOLS = ["heads", "latent", "bits"]
RATIO_TOKENS, RATIO_CONTEXT = 8192, 2048
CHECKPOINT, CURVE = "last.ckpt", "cache-curve.png"


def ratio(text: str) -> float:
    value = float(text.rstrip("xX×"))
    if not 1 < value < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 1, as in 4 for a quarter, not {text}")
    return value


def ratios(text: str) -> list[float]:
    return [ratio(part) for part in text.split(",")]


def parse() -> argparse.Namespace:
    parser = common.make_parser("convert", __doc__)
    goal = parser.add_mutually_exclusive_group(required=True).add_argument
    goal("--ratio", type=ratio, help="how many times smaller than a 16-bit cache, scales included")
    goal("--kv-heads", type=common.positive_int, help="KV heads to keep: a divisor of their count")
    add = parser.add_argument
    add(
        "--method",
        choices=["calibrated", "mean", "first", "random"],
        default="calibrated",
        help="for --kv-heads: calibrated (the default) fits to --text; the rest pool or redraw",
    )
    add("--using", help="for --ratio: what it may try and mix (default: heads,latent,bits)")
    add(
        "--curve",
        type=ratios,
        default=[],
        help="for --ratio: more ratios to draw, as in 2,4,14, for the best method and for those "
        "that keep all heads (default: the best alone, at 0.5, 0.75 and 1.5 times --ratio)",
    )
    inputs.add_arguments(parser)
    args = parser.parse_args()
    if args.ratio and args.method != "calibrated":
        parser.error("--method is for --kv-heads. To limit what --ratio tries, give --using")
    if args.kv_heads and (args.using or args.curve):
        parser.error("--using and --curve are for --ratio")
    args.using = args.using.replace("+", ",").split(",") if args.using else TOOLS
    if not set(args.using) <= set(TOOLS):
        parser.error("--using takes some of heads,latent,bits")
    if args.ratio:
        args.max_tokens = args.max_tokens or RATIO_TOKENS
    return args


def main() -> None:
    args = parse()
    out = out_folder.unused_folder(args.out, [CHECKPOINT, CURVE])

    from headlab import checkpoint
    from headlab.heads import regroup
    from headlab.model import keep_freed_memory
    from headlab.tools.compress import report, search

    keep_freed_memory()
    name, model, tokenizer = inputs.load_model(args)
    if args.kv_heads:
        regroup.converted_config(model.config, args.kv_heads)  # it refuses before the text is read
    if args.text is None and args.method == "calibrated":
        raise UserError(
            "calibration needs --text PATH: some text like the model's data. "
            "--kv-heads with --method mean needs none, and loses far more"
        )
    if args.ratio:
        args.context = args.context or min(model.config.context, RATIO_CONTEXT)
    spare = 0.25 if args.ratio else 0  # more windows, on which the methods are compared
    windows, held_out, context = inputs.load_texts(args, tokenizer, model.config.context, spare)
    trials = (
        search.Search(model, tokenizer, windows, args.ratio, args.using) if args.ratio else None
    )
    with out_folder.writing_to(out):  # a folder that cannot be made fails before the work
        if trials:
            model = trials.model
            converted, result = trials.choose()
        else:
            converted = regroup.convert(
                model, args.kv_heads, args.method, windows=windows, seed=args.seed
            )
            tokens = len(windows) * context if args.method == "calibrated" else 0
            result = {"method": args.method, "calibration_tokens": tokens}
        checkpoint.save(out / CHECKPOINT, converted, tokenizer)
        result |= {"model": name, "out": str(out)}
        result |= report.compare(model, converted, tokenizer, held_out, context, bool(trials))
        if trials:
            result["curve"] = trials.curve(args.curve)
            report.plot(result, out / CURVE)
            text = f"{report.format_trials(result)}\n\nThe curve is in {out / CURVE}."
        else:
            text = "KV heads: {kv_heads_before} to {kv_heads_after}.".format_map(result)
    if args.json:
        common.print_json(result)
    else:
        train = command_line("train", f"init={out}", f"data.path={args.text or 'PATH'}")
        show(f"{text}\n{report.format_change(result)}")
        show(f"Saved {out}. To win back more of the loss, fine-tune it:\n  {train}")
