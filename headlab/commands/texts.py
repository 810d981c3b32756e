"""The text that `convert` and `prune` fit to, and the separate text that they are judged on."""

from __future__ import annotations

import argparse
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from headlab.commands.common import note, positive_int
from headlab.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from headlab.data import Tokenizer

LONGEST_CONTEXT = 1024  # of the default; attention over longer windows takes most of the time
CHARACTERS_PER_TOKEN = 32  # a generous bound, so that a large corpus is not tokenized whole
PASSAGE = 100  # characters; two texts can share a shorter run by chance


class Texts(NamedTuple):
    fit: Tensor  # (windows, context + 1): inputs [:, :-1], targets [:, 1:]. Empty without --text
    held_out: list[int]  # empty when there is no text at all
    context: int


def add_text_arguments(parser: argparse.ArgumentParser, max_tokens: int = 16_384) -> None:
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
        help=f"tokens in a window (default: the model's context, {LONGEST_CONTEXT} at most)",
    )
    parser.add_argument(
        "--max-tokens",
        type=positive_int,
        default=max_tokens,
        metavar="N",
        help="tokens to fit to, in windows spread over --text (default: %(default)s)",
    )
    parser.add_argument(
        "--eval-tokens",
        type=positive_int,
        default=4096,
        metavar="N",
        help="tokens to measure the loss on (default: %(default)s)",
    )


def load_texts(args: argparse.Namespace, tokenizer: Tokenizer, model_context: int) -> Texts:
    """The tokens that the flags name. A command that needs --text checks that it was given."""
    import torch

    context = args.context or min(model_context, LONGEST_CONTEXT)
    if context > model_context:
        raise UserError(f"--context {context} is above the model's context, {model_context}")
    text = None if args.text is None else _read(args.text, "--text")
    held_out: list[int] = []
    if args.eval_text is not None and (judged := _read(args.eval_text, "--eval-text")) != text:
        wanted = args.eval_tokens + 1
        held_out = tokenizer.encode(judged[: wanted * CHARACTERS_PER_TOKEN])[:wanted]
        if len(held_out) < 2:
            raise UserError(f"--eval-text {args.eval_text} has one token, and a loss needs two")
    elif args.eval_text is not None:
        note("--eval-text is the same as --text. Its end is held out.")
    if text is None:
        return Texts(torch.empty(0, context + 1, dtype=torch.long), held_out, context)

    text = _thin(text, (args.max_tokens + args.eval_tokens) * CHARACTERS_PER_TOKEN)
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
    count = min(len(windows), max(1, args.max_tokens // context))
    return Texts(windows[torch.arange(count) * len(windows) // count], held_out, context)


def _read(path: str, flag: str) -> str:
    from headlab.data import read_text

    text = read_text(path)
    if not text.strip():
        raise UserError(f"{flag} {path} holds no text")
    return text


def _without(text: str, judged: str) -> str:
    """`text` less every copy of a passage of `judged`, since two files may overlap in part."""
    starts = range(0, max(1, len(judged) - PASSAGE + 1), PASSAGE)
    left = text
    for start, end in pairwise([*starts, len(judged)]):
        left = left.replace(judged[start:end], "")
    if cut := len(text) - len(left):
        note(f"--text contains evaluation text. Those {cut:,} characters are not fitted to.")
    return left


def _thin(text: str, characters: int, pieces: int = 32) -> str:
    """About this many characters, in pieces spread over the text. The last piece is its end."""
    piece = max(characters // pieces, 1 << 16)
    if len(text) <= piece * pieces:
        return text
    ends = (len(text) * (index + 1) // pieces for index in range(pieces))
    return "".join(text[end - piece : end] for end in ends)
