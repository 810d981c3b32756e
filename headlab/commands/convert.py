"""Shrink a model's KV cache, to a size by the best method or to fewer KV heads, and measure it."""

import argparse
import math
from pathlib import Path
from typing import Any

from headlab.errors import UserError, terminal
from headlab.tools.tables import format_table
from headlab.wording import command_line, size

from . import common
from .common import note, positive_int
from .texts import MAX_TOKENS, add_text_arguments, load_texts

TOOLS = ("heads", "latent", "bits")
RATIO_TOKENS = 8192
MOST_CURVE_POINTS = 12
CHECKPOINT, CURVE = "last.ckpt", "cache-curve.png"


def ratio(text: str) -> float:
    value = float(text.rstrip("xX×"))
    if not 1 < value < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 1, as in 4 for a quarter, not {text}")
    return value


def ratios(text: str) -> list[float]:
    if len(values := [ratio(part) for part in text.split(",")]) > MOST_CURVE_POINTS:
        raise argparse.ArgumentTypeError(f"takes at most {MOST_CURVE_POINTS} ratios")
    return values


def tools(text: str) -> list[str]:
    if not set(names := text.replace("+", ",").split(",")) <= set(TOOLS):
        raise argparse.ArgumentTypeError(f"takes some of {','.join(TOOLS)}, not {text!r}")
    return names


def parse() -> argparse.Namespace:
    parser = common.make_parser("convert", __doc__)
    common.add_model_argument(parser)
    add = parser.add_argument
    goal = parser.add_mutually_exclusive_group(required=True).add_argument
    goal("--ratio", type=ratio, metavar="R", help="how many times smaller than a 16-bit cache")
    goal("--kv-heads", type=positive_int, metavar="N", help="KV heads to keep")
    add("--out", required=True, help="a new folder for the converted model")
    add(
        "--method",
        choices=["calibrated", "mean", "first", "random"],
        default="calibrated",
        help="for --kv-heads: calibrated (the default) fits to --text; the rest pool or redraw",
    )
    add(
        "--using",
        type=tools,
        metavar="A,B",
        help=f"for --ratio: what it may try and mix (default: {','.join(TOOLS)})",
    )
    add(
        "--curve",
        type=ratios,
        metavar="R,R",
        help="for --ratio: draw each method at these ratios too (default: the best, at three)",
    )
    add_text_arguments(parser, None, f"{RATIO_TOKENS} for --ratio, else {MAX_TOKENS}")
    add("--seed", type=int, default=0, help="for --method random (default: 0)")
    common.add_device_arguments(parser, dtype=None)
    args = parser.parse_args()
    if args.ratio and args.method != "calibrated":
        parser.error("--method is for --kv-heads. To limit what --ratio tries, give --using")
    if args.kv_heads and (args.using or args.curve):
        parser.error("--using and --curve are for --ratio")
    args.max_tokens = args.max_tokens or (RATIO_TOKENS if args.ratio else MAX_TOKENS)
    return args


def main() -> None:
    args = parse()
    out, name = common.unused_folder(args.out, [CHECKPOINT, CURVE]), common.chosen_model(args.ckpt)
    result, report = (to_ratio if args.ratio else to_kv_heads)(args, name, out)
    if args.json:
        common.print_json({"model": name, "out": str(out), **result})
    else:
        print(report)
        print(f"Saved {out}. To win back more of the loss, train on text like the model's data:")
        print("  " + command_line("train", f"init={out}", f"data.path={args.text or 'PATH'}"))


def to_ratio(args: argparse.Namespace, name: str, out: Path) -> tuple[dict[str, Any], str]:
    if args.text is None:
        raise UserError("--ratio needs --text PATH: some text like the model's data")

    from headlab import checkpoint
    from headlab.devices import to_device
    from headlab.model import cache_bytes_per_token, keep_freed_memory
    from headlab.tools.compress import report, search
    from headlab.tools.compress.bits import with_cache_bits

    keep_freed_memory()
    model, tokenizer = checkpoint.load(name)
    given, model = cache_bytes_per_token(model.config), with_cache_bits(model, 16)
    limits = search.reachable(model.config, args.ratio, args.using or TOOLS)
    if (whole := cache_bytes_per_token(model.config)) > given:
        note(
            f"This model's cache is already {whole / given:.2f}× below 16 bits, at {size(given)} "
            f"per token. That format is replaced: --ratio and the figures count from {size(whole)}."
        )
    model = to_device(model, args.device, "fp32")
    windows, held_out, context = load_texts(args, tokenizer, model.config.context, search.SPARE)
    trials = search.Search(model, windows, limits, note)
    with common.writing_to(out):  # a folder that cannot be made fails before the work
        best, converted = trials.choose(args.ratio)
        checkpoint.save(out / CHECKPOINT, converted, tokenizer)
        trials.trace(best, args.ratio, args.curve)
        note("Measuring the choice on held-out text")
        result = {"ratio": args.ratio, "context": context, **trials.summary(best)}
        result |= report.before_and_after(model, converted, tokenizer, held_out, context)
        report.plot(result, name, out / CURVE)
    result["warning"] = report.warning(result)
    if result["warning"]:
        note(f"warning: {result['warning']}")
    return result, f"{report.format_result(result)}\nThe curve is in {out / CURVE}."


def to_kv_heads(args: argparse.Namespace, name: str, out: Path) -> tuple[dict[str, Any], str]:
    from headlab import checkpoint
    from headlab.devices import to_device
    from headlab.heads.regroup.methods import convert, converted_config
    from headlab.model import cache_elements_per_token
    from headlab.tools.evaluation import mean_loss

    model, tokenizer = checkpoint.load(name)
    config = converted_config(model.config, args.kv_heads)
    calibrated = args.method == "calibrated"
    if calibrated and args.text is None:
        raise UserError(
            "calibration needs --text PATH: some text like the model's data. "
            "--method mean needs none, and loses far more"
        )
    model = to_device(model, args.device, "fp32")
    fit, held_out, context = load_texts(args, tokenizer, config.context)
    loss_before = mean_loss(model, held_out, context) if held_out else None
    if loss_before is not None and not math.isfinite(loss_before):
        raise UserError(f"the loss of {name} is {loss_before}. Its weights may be damaged")

    fit_tokens = len(fit) * context if calibrated else 0
    with common.writing_to(out):  # a folder that cannot be made fails before the work
        if calibrated:
            note(f"Calibrating {config.layers} layers on {fit_tokens:,} tokens")
        converted = convert(model, args.kv_heads, args.method, windows=fit, seed=args.seed)
        checkpoint.save(out / CHECKPOINT, converted, tokenizer)
        loss_after = mean_loss(converted, held_out, context) if held_out else None
    result = {
        "method": args.method,
        "calibration_tokens": fit_tokens,
        "eval_tokens": max(0, len(held_out) - 1),
        "context": context,
        "loss_before": loss_before,
        "loss_after": loss_after,
        "kv_heads_before": len(model.config.group_sizes(0)),
        "kv_heads_after": args.kv_heads,
        "kv_elements_per_token_before": cache_elements_per_token(model.config),
        "kv_elements_per_token_after": cache_elements_per_token(config),
    }
    return result, format_change(result)


def format_change(result: dict[str, Any]) -> str:
    table = {"": ["KV heads", "cache per token, 16-bit"]}
    for when in ("before", "after"):
        elements = result[f"kv_elements_per_token_{when}"]
        table[when] = [str(result[f"kv_heads_{when}"]), size(2 * elements)]
    remark = "The loss was not measured: give --eval-text for that."
    if result["eval_tokens"]:
        before, after = result["loss_before"], result["loss_after"]
        cells = ["loss, nats per token", f"{before:.4f}", f"{after:.4f}"]
        table = {title: [*table[title], cell] for title, cell in zip(table, cells, strict=True)}
        remark = (
            f"Method {result['method']}: {after - before:+.4f} nats on {result['eval_tokens']:,} "
            f"held-out tokens, in windows of {result['context']:,}."
        )
    return f"{format_table(table)}\n{remark}"


if __name__ == "__main__":
    with terminal():
        main()
