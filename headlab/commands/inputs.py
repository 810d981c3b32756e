"""What `convert` and `prune` work on: a model, a text to fit to, and another to be judged on."""

import argparse
import io
import math
from contextlib import redirect_stderr
from itertools import pairwise
from typing import TYPE_CHECKING

from headlab.errors import UserError
from headlab.wording import note

from . import common
from .common import positive_int

if TYPE_CHECKING:
    from torch import Tensor

    from headlab.data import Tokenizer
    from headlab.model import GPT

MAX_TOKENS = 16_384
LONGEST_CONTEXT = 1024  # of the default; attention over longer windows takes most of the time
CHARACTERS_PER_TOKEN = 32  # a generous bound, so that a large corpus is not tokenized whole
PASSAGE = 100  # characters; two texts can share a shorter run by chance
PIECES, SHORTEST_PIECE = 32, 65_536  # what is kept of a long text, in characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_argument(parser)
    common.add_device_arguments(parser, dtype=None)
    add = parser.add_argument
    add("--out", required=True, help="a new or empty folder for the new model")
    add("--text", metavar="PATH", help="text to fit to: a file, folder or glob")
    add(
        "--eval-text",
        metavar="PATH",
        help="text to measure the loss on (default: the end of --text, a fifth at most)",
    )
    add(
        "--context",
        type=positive_int,
        help="tokens per window (default: the model's context, 1024 at most; 2048 for --ratio)",
    )
    add(
        "--max-tokens",
        type=positive_int,
        help="tokens to fit to, in windows spread over --text (default: 16384; 8192 for --ratio)",
    )
    add("--eval-tokens", type=positive_int, default=4096, help="to measure on (default: 4096)")
    add("--seed", type=int, default=0, help="for the methods that draw at random (default: 0)")


def load_model(args: argparse.Namespace) -> "tuple[str, GPT, Tokenizer]":
    """The name that --ckpt stands for, its model in fp32 on --device, and the tokenizer."""
    from headlab import checkpoint, inference

    name = common.chosen_model(args.ckpt)
    model, tokenizer = checkpoint.load(name)
    return name, inference.to_device(model, args.device, "fp32"), tokenizer


def load_texts(
    args: argparse.Namespace, tokenizer: "Tokenizer", model_context: int, spare: float = 0.0
) -> "tuple[Tensor, list[int], int]":
    """Windows (N, context + 1) to fit to, held-out tokens, and the context.

    There are a `spare` share more windows than --max-tokens asks for, and none without --text.
    """
    import torch

    from headlab.data import read_text
    from headlab.heads.windows import spread_windows

    context = args.context or min(model_context, LONGEST_CONTEXT)
    if context > model_context:
        raise UserError(f"--context {context} is above the model's context, {model_context}")
    max_tokens, wanted = args.max_tokens or MAX_TOKENS, args.eval_tokens + 1
    held_out: list[int] = []
    if args.text and args.eval_text and same_text(args.text, args.eval_text):
        note("--eval-text is the same as --text. Its end is held out.")
    elif args.eval_text is not None:
        judged = read_text(args.eval_text, wanted * CHARACTERS_PER_TOKEN)
        held_out = tokenizer.encode(judged)[:wanted]
        if len(held_out) < 2 or judged.isspace():
            raise UserError(f"--eval-text {args.eval_text} is blank or one token. Give more text")
    if args.text is None:
        return torch.empty(0), held_out, context

    piece = max(SHORTEST_PIECE, (max_tokens + args.eval_tokens) * CHARACTERS_PER_TOKEN // PIECES)
    text = read_pieces(args.text, piece)
    if held_out:
        text = without_passages(text, tokenizer.decode(held_out).rstrip("\ufffd"))
    ids = tokenizer.encode(text)
    if not held_out:
        cut = len(ids) - min(wanted, len(ids) // 5)
        ids, held_out = ids[:cut], ids[cut:]
    if len(ids) <= context or len(held_out) < 2 or text.isspace():
        raise UserError(
            f"--text {args.text} is blank or too short: it leaves {len(ids):,} tokens to fit to. "
            "Give more text or a lower --context"
        )
    count = math.ceil(max(1, max_tokens // context) * (1 + spare))
    return spread_windows(ids, context, count), held_out, context


def same_text(path: str, other: str) -> bool:
    """By their starts, which is all that is read of --eval-text. One text has many names."""
    from headlab.data import read_text

    with redirect_stderr(io.StringIO()):  # the reader's notes come when the text is used
        return read_text(path, SHORTEST_PIECE) == read_text(other, SHORTEST_PIECE)


def without_passages(text: str, judged: str) -> str:
    """`text` less every copy of a passage of `judged`, since two files may overlap in part."""
    starts = range(0, max(1, len(judged) - PASSAGE + 1), PASSAGE)
    left = text
    for start, end in pairwise([*starts, len(judged)]):
        left = left.replace(judged[start:end], "")
    if cut := len(text) - len(left):
        note(f"--text contains evaluation text. Those {cut:,} characters are not fitted to.")
    return left


def read_pieces(path: str, piece: int) -> str:
    """Evenly spaced pieces of this many characters, the last at the end. A short text is whole."""
    from headlab.data import iter_text

    length = sum(map(len, iter_text(path)))
    kept, offset = io.StringIO(newline=""), 0
    with redirect_stderr(io.StringIO()):  # the first pass has printed the reader's notes
        for part in iter_text(path):
            # A short document meets at most a piece or two, and a corpus has millions of them.
            for index in range(offset * PIECES // max(1, length), PIECES):
                end = length * (index + 1) // PIECES
                start = max(end - piece, length * index // PIECES, offset)
                if start >= offset + len(part):
                    break
                kept.write(part[start - offset : end - offset])
            offset += len(part)
    return kept.getvalue()
