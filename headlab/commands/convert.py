"""Cut a model's KV heads, from MHA or GQA to GQA or MQA, and measure what that costs."""

import argparse
import math
from typing import Any

from headlab.commands import common
from headlab.commands.common import note, positive_int
from headlab.commands.texts import add_text_arguments, load_texts
from headlab.errors import UserError, terminal
from headlab.tables import format_table
from headlab.wording import command_line, size


def parse() -> argparse.Namespace:
    parser = common.make_parser("convert", __doc__)
    common.add_model_argument(parser)
    add = parser.add_argument
    add("--kv-heads", type=positive_int, required=True, metavar="N", help="KV heads to keep")
    add("--out", required=True, help="a new folder for the converted model")
    add(
        "--method",
        choices=["calibrated", "mean", "first", "random"],
        default="calibrated",
        help="calibrated (the default) fits to --text; the others are the GQA paper's",
    )
    add_text_arguments(parser)
    add("--seed", type=int, default=0, help="for --method random (default: 0)")
    common.add_device_arguments(parser, dtype=None)
    return parser.parse_args()


def main() -> None:
    args = parse()
    out, name = common.unused_folder(args.out, ["last.ckpt"]), common.chosen_model(args.ckpt)

    from headlab import checkpoint
    from headlab.devices import to_device
    from headlab.evaluation import mean_loss
    from headlab.heads.regroup.methods import convert, converted_config
    from headlab.model import cache_elements_per_token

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
        checkpoint.save(out / "last.ckpt", converted, tokenizer)
        loss_after = mean_loss(converted, held_out, context) if held_out else None
    result = {
        "model": name,
        "out": str(out),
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
    if args.json:
        common.print_json(result)
    else:
        print(format_change(result))
        print(f"Saved {out}. To win back more of the loss, train on text like the model's data:")
        print("  " + command_line("train", f"init={out}", f"data.path={args.text or 'PATH'}"))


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
