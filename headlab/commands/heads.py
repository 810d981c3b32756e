"""Score what each attention head does, and draw it on one HTML page."""

from __future__ import annotations

import argparse
import json
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from headlab.errors import UserError, terminal
from headlab.files import write_text

from . import common
from .common import note, positive_int

if TYPE_CHECKING:
    from headlab.data import Tokenizer
    from headlab.heads.conllu import Sentence
    from headlab.heads.syntax import Aligned

PROMPT = "The cat sat on the mat because it was tired."
PAGE, SCORES = "heads.html", "heads.json"
SENTENCES = 1000
CHARACTERS = 2_000_000  # of --text that are read, unless --max-tokens asks for more


def parse() -> argparse.Namespace:
    parser = common.make_parser("heads", __doc__)
    common.add_model_argument(parser)
    add = parser.add_argument
    add("--text", metavar="PATH", help="text to score on (default: a short built-in sample)")
    add("--conllu", metavar="FILE", help="a dependency treebank, to score syntactic relations")
    add("--prompt", help=f"the text whose attention the page draws (default: {PROMPT!r})")
    add("--out", default="runs/heads", help=f"folder for {PAGE} and {SCORES} (default: runs/heads)")
    for flag, default, what in [
        ("--max-tokens", 4096, "tokens to score on, in windows spread over --text"),
        ("--max-sentences", SENTENCES, "sentences to score on, spread over --conllu"),
    ]:
        add(
            flag,
            type=positive_int,
            default=default,
            metavar="N",
            help=f"{what} (default: {default})",
        )
    add("--seed", type=int, default=0, help="for the repeated random tokens (default: 0)")
    common.add_device_arguments(parser, dtype=None)
    args = parser.parse_args()
    if args.conllu is None and args.max_sentences != SENTENCES:
        note("--max-sentences does nothing without --conllu.")
    return args


def main() -> None:
    args = parse()
    out = Path(args.out).expanduser()
    if not common.holds_only(out, [PAGE, SCORES]):
        common.unused_folder(args.out)
    name = common.chosen_model(args.ckpt)

    from headlab import checkpoint
    from headlab.data import read_text
    from headlab.devices import to_device
    from headlab.heads import conllu, leaders, page, probes, survey

    treebank = [] if args.conllu is None else conllu.read_conllu(args.conllu)
    limit = max(CHARACTERS, 32 * args.max_tokens)
    text = None if args.text is None else read_text(args.text, limit)
    model, tokenizer = checkpoint.load(name)
    probes.check_model(model, rewrites=False)
    model = to_device(model, args.device, "fp32")
    if (context := model.config.context) < survey.SHORTEST:
        raise UserError(f"scoring needs a model with a context of {survey.SHORTEST}, not {context}")
    prompt = encode_prompt(args.prompt, tokenizer, min(context, page.LONGEST_PROMPT))
    if text is None:
        note("Scoring on a short built-in sample. Give --text something like the model's data.")
        sample = (files("headlab.heads") / "sample.txt").read_text("utf-8")
        ids = tokenizer.encode(spellable(sample, tokenizer))
    else:
        ids = tokenizer.encode(text)
    if (available := min(len(ids) - 1, args.max_tokens)) < survey.SHORTEST:
        raise UserError(
            f"scoring needs {survey.SHORTEST} tokens to predict, and has {max(available, 0)}. "
            "Give a longer --text or a higher --max-tokens"
        )
    sentences = choose_sentences(treebank, args.max_sentences, tokenizer, context)
    out.mkdir(parents=True, exist_ok=True)

    result = {"model": name, "text": args.text and Path(args.text).name, "page": str(out / PAGE)}
    result |= survey.survey(model, tokenizer, ids, sentences, args.max_tokens, args.seed % 2**63)
    if (out / PAGE).exists():
        note(f"Replacing the page in {out}")
    write_text(out / SCORES, json.dumps(result, indent=2, allow_nan=False) + "\n")
    write_text(out / PAGE, page.render(model, tokenizer, prompt, result))
    if args.json:
        common.print_json(result)
    else:
        print(f"{leaders.format_survey(result)}\n\nOpen {out / PAGE} in a browser.")


def encode_prompt(prompt: str | None, tokenizer: Tokenizer, limit: int) -> list[int]:
    if prompt is None:
        return tokenizer.encode(spellable(PROMPT, tokenizer))[:limit] or [tokenizer.eot_id]
    ids = tokenizer.encode(prompt)
    if not 1 <= len(ids) <= limit:
        raise UserError(f"--prompt has {len(ids):,} tokens. Give this model's page 1 to {limit}")
    return ids


def spellable(text: str, tokenizer: Tokenizer) -> str:
    """A built-in text without the characters that a character tokenizer never met."""
    if tokenizer.kind != "char":
        return text
    alphabet = set(tokenizer.decode(range(tokenizer.vocab_size)))
    return "".join(character for character in text if character in alphabet)


def choose_sentences(
    treebank: list[Sentence], most: int, tokenizer: Tokenizer, context: int
) -> list[Aligned]:
    from headlab.heads.syntax import align

    count = min(most, len(treebank))
    chosen = [treebank[index * len(treebank) // count] for index in range(count)]
    pairs = [(words, align(words, tokenizer, context)) for words in chosen]
    usable = [found for _, found in pairs if found and found.words]
    if treebank and not usable:
        raise UserError("this model's tokenizer can spell no sentence of --conllu. Give another")
    if treebank:
        unspelled = sum(found is None for _, found in pairs)
        cut = sum(len(found.words) < len(words) for words, found in pairs if found)
        note(
            f"Syntax: {len(usable):,} of {len(treebank):,} sentences."
            + f" The tokenizer cannot spell {unspelled:,}." * bool(unspelled)
            + f" {cut:,} are cut to the model's context." * bool(cut)
        )
    return usable


if __name__ == "__main__":
    with terminal():
        main()
