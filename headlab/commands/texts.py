"""The text that `convert` and `prune` fit to, and the separate text that they are judged on."""

from __future__ import annotations

import argparse
import hashlib
import io
import math
from contextlib import redirect_stderr
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from headlab.errors import UserError

from .common import note, positive_int

if TYPE_CHECKING:
    from torch import Tensor

    from headlab.data import Tokenizer

MAX_TOKENS = 16_384
LONGEST_CONTEXT = 1024  # of the default; attention over longer windows takes most of the time
CHARACTERS_PER_TOKEN = 32  # a generous bound, so that a large corpus is not tokenized whole
PASSAGE = 100  # characters; two texts can share a shorter run by chance
PIECES, SHORTEST_PIECE = 32, 1 << 16  # what is kept of a long text, in characters


class Texts(NamedTuple):
    fit: Tensor  # (windows, context + 1): inputs [:, :-1], targets [:, 1:]. Empty without --text
    held_out: list[int]  # empty when there is no text at all
    context: int


class Scan(NamedTuple):
    start: str
    length: int
    digest: bytes


def add_text_arguments(
    parser: argparse.ArgumentParser, max_tokens: int | None = MAX_TOKENS, usual: str = ""
) -> None:
    """A command whose `max_tokens` depends on its other flags gives None, and `usual` in words."""
    parser.add_argument("--text", metavar="PATH", help="text to fit to: a file, folder or glob")
    parser.add_argument(
        "--eval-text",
        metavar="PATH",
        help="text to measure the loss on (default: the end of --text, which is then held out)",
    )
    parser.add_argument(
        "--context",
        type=positive_int,
        metavar="N",
        help=f"tokens per window (default: the model's context, {LONGEST_CONTEXT} at most)",
    )
    parser.add_argument(
        "--max-tokens",
        type=positive_int,
        default=max_tokens,
        metavar="N",
        help=f"tokens to fit to, in windows spread over --text (default: {usual or max_tokens})",
    )
    parser.add_argument(
        "--eval-tokens",
        type=positive_int,
        default=4096,
        metavar="N",
        help="tokens to measure the loss on (default: %(default)s)",
    )


def load_texts(
    args: argparse.Namespace, tokenizer: Tokenizer, model_context: int, spare: float = 0.0
) -> Texts:
    """The tokens that the flags name, and a `spare` share more windows than --max-tokens asks for.

    A command that needs --text checks that it was given.
    """
    import torch

    from headlab.data import read_text

    context = args.context or min(model_context, LONGEST_CONTEXT)
    if context > model_context:
        raise UserError(f"--context {context} is above the model's context, {model_context}")
    piece = (args.max_tokens + args.eval_tokens) * CHARACTERS_PER_TOKEN // PIECES
    piece = max(piece, SHORTEST_PIECE)
    scan = None if args.text is None else _scan(args.text, piece * PIECES)
    held_out: list[int] = []
    if args.eval_text is not None:
        wanted = args.eval_tokens + 1
        judged = read_text(args.eval_text, wanted * CHARACTERS_PER_TOKEN)
        if not judged.strip():
            raise UserError(f"--eval-text {args.eval_text} holds no text")
        if (
            scan
            and scan.start.startswith(judged)
            and _scan(args.eval_text, 0).digest == scan.digest
        ):
            note("--eval-text is the same as --text. Its end is held out.")
        elif len(held_out := tokenizer.encode(judged)[:wanted]) < 2:
            raise UserError(f"--eval-text {args.eval_text} has one token, and a loss needs two")
    if scan is None:
        return Texts(torch.empty(0, context + 1, dtype=torch.long), held_out, context)

    text = scan.start if scan.length == len(scan.start) else _thin(args.text, scan.length, piece)
    if not text.strip():
        raise UserError(f"--text {args.text} holds no text")
    if held_out:
        text = _without(text, tokenizer.decode(held_out).rstrip("\ufffd"))
    ids = tokenizer.encode(text)
    if not held_out:
        cut = len(ids) - min(args.eval_tokens + 1, len(ids) // 5)
        ids, held_out = ids[:cut], ids[cut:]
    if len(ids) <= context or len(held_out) < 2:
        raise UserError(
            f"--text {args.text} is too short: it leaves {len(ids):,} tokens to fit to and "
            f"{len(held_out):,} to evaluate, and one window takes {context + 1:,}. "
            "Give more text or a lower --context"
        )
    windows = torch.tensor(ids).unfold(0, context + 1, context)
    count = min(len(windows), math.ceil(max(1, args.max_tokens // context) * (1 + spare)))
    return Texts(windows[torch.arange(count) * len(windows) // count], held_out, context)


def _scan(path: str, keep: int) -> Scan:
    """One pass over a text of any size, which keeps only its first `keep` characters."""
    from headlab.data import iter_text

    start, length, digest = io.StringIO(newline=""), 0, hashlib.sha256()
    for part in iter_text(path):
        start.write(part[: max(0, keep - length)])
        length += len(part)
        digest.update(part.encode())
    return Scan(start.getvalue(), length, digest.digest())


def _without(text: str, judged: str) -> str:
    """`text` less every copy of a passage of `judged`, since two files may overlap in part."""
    starts = range(0, max(1, len(judged) - PASSAGE + 1), PASSAGE)
    left = text
    for start, end in pairwise([*starts, len(judged)]):
        left = left.replace(judged[start:end], "")
    if cut := len(text) - len(left):
        note(f"--text contains evaluation text. Those {cut:,} characters are not fitted to.")
    return left


def _thin(path: str, length: int, piece: int) -> str:
    """Pieces of this size, spread over a text of this length. The last piece is its end."""
    from headlab.data import iter_text

    kept, offset = io.StringIO(newline=""), 0
    with redirect_stderr(io.StringIO()):  # the first pass has printed the reader's notes
        for part in iter_text(path):
            # A short document meets at most a piece or two, and a corpus has millions of them.
            for index in range(offset * PIECES // length, PIECES):
                end = length * (index + 1) // PIECES - offset
                if end - piece >= len(part):
                    break
                kept.write(part[max(0, end - piece) : end])
            offset += len(part)
    return kept.getvalue()
