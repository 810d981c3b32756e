"""Loss, perplexity and bits per byte of a model on a text."""

import math
from typing import TYPE_CHECKING

from headlab.commands.common import (
    add_model_argument,
    chosen_model,
    make_parser,
    positive_int,
    print_json,
)
from headlab.errors import UserError, terminal

if TYPE_CHECKING:
    from headlab.model import GPT


def main() -> None:
    parser = make_parser("evaluate", __doc__)
    add_model_argument(parser)
    parser.add_argument("--text", required=True, help="a file, folder or glob")
    parser.add_argument(
        "--context", type=positive_int, help="tokens a window (default: the model's context)"
    )
    parser.add_argument(
        "--max-tokens", type=positive_int, help="predict tokens 1 to this one (default: all)"
    )
    args = parser.parse_args()
    source = chosen_model(args.ckpt)

    from headlab.checkpoint import load
    from headlab.data import read_text

    text = read_text(args.text)
    model, tokenizer = load(source)
    context = args.context or model.config.context
    if context > model.config.context:
        raise UserError(
            f"--context {context} is longer than the model's. Use {model.config.context} or less"
        )
    ids = tokenizer.encode(text)[: args.max_tokens and args.max_tokens + 1]
    tokens = len(ids) - 1
    if tokens < 1:
        raise UserError(f"{args.text} is too short: it needs 2 tokens or more, and has {len(ids)}")
    nats = total_nats(model, ids, context)
    size = len(tokenizer.decode_bytes(ids[1:]))
    loss, bits_per_byte = nats / tokens, nats / math.log(2) / size
    if not loss < 700:  # NaN, or a perplexity beyond any float
        raise UserError(f"the loss of {source} is {loss}: it has diverged. Use another checkpoint")
    if args.json:
        scores = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte}
        print_json(scores | {"tokens": tokens, "bytes": size, "context": context})
        return
    print(f"loss           {loss:.4f} nats a token")
    print(f"perplexity     {math.exp(loss):,.2f}")
    print(f"bits per byte  {bits_per_byte:.4f}")
    print(f"tokens         {tokens:,} ({size:,} bytes), in windows of {context:,}")


def total_nats(model: "GPT", ids: list[int], context: int) -> float:
    from tqdm import tqdm

    from headlab.devices import to_device
    from headlab.evaluation import mean_loss

    to_device(model, "auto", "fp32")
    predicted, total = len(ids) - 1, 0.0
    stride = context * max(1, 2048 // context)  # whole windows, between updates of the bar
    with tqdm(total=predicted, unit="token", delay=2, leave=False, disable=None) as bar:
        for start in range(0, predicted, stride):
            part = ids[start : start + stride + 1]
            total += mean_loss(model, part, context) * (len(part) - 1)
            bar.update(len(part) - 1)
    return total


if __name__ == "__main__":
    with terminal():
        main()
