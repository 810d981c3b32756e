"""Score what each attention head does, and draw it on one HTML page."""

import argparse
import json
from pathlib import Path

from headlab.files import user_path, write_text
from headlab.wording import note, show

from . import common, inputs, out_folder
from .common import positive_int

PAGE, SCORES = "heads.html", "heads.json"
CHARACTERS = 2_000_000  # of --text that are read, unless --max-tokens asks for more


def parse() -> argparse.Namespace:
    parser = common.make_parser("heads", __doc__)
    common.add_model_argument(parser)
    add = parser.add_argument
    add(
        "--text",
        metavar="PATH",
        help="text like the model's data, whose first 2 million characters are scored on "
        "(default: a short built-in sample)",
    )
    add("--conllu", metavar="FILE", help="a dependency treebank, to score syntactic relations")
    add("--prompt", help="the text that the page draws, 256 tokens at most (default: The cat sat…)")
    add(
        "--out",
        default="runs/heads",
        help="folder for heads.html and heads.json, which a later run replaces "
        "(default: runs/heads)",
    )
    add("--max-tokens", type=positive_int, default=4096, help="spread over --text (default: 4096)")
    add("--max-sentences", type=positive_int, default=1000, help="of --conllu (default: 1000)")
    add("--seed", type=int, default=0, help="for the repeated random tokens (default: 0)")
    common.add_device_arguments(parser, dtype=None)
    return parser.parse_args()


def main() -> None:
    args = parse()
    out = user_path(args.out)
    if not out_folder.holds_only(out, [PAGE, SCORES]):
        out_folder.unused_folder(args.out)

    from headlab.data import read_text
    from headlab.heads import conllu, leaders, page, survey, syntax

    treebank = [] if args.conllu is None else conllu.read_conllu(args.conllu)
    name, model, tokenizer = inputs.load_model(args)
    context = model.config.context
    prompt = page.encode_prompt(args.prompt, tokenizer, context)
    if args.text is None:
        note("Scoring on a short built-in sample. Give --text something like the model's data.")
        ids = survey.encode_built_in(survey.SAMPLE.read_text("utf-8"), tokenizer)
    else:
        limit = max(CHARACTERS, inputs.CHARACTERS_PER_TOKEN * args.max_tokens)
        ids = tokenizer.encode(read_text(args.text, limit))
    sentences = syntax.choose_sentences(treebank, args.max_sentences, tokenizer, context)

    result = {"model": name, "text": args.text and Path(args.text).name, "page": str(out / PAGE)}
    result |= survey.survey(model, tokenizer, ids, sentences, args.max_tokens, args.seed)
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / SCORES, json.dumps(result, indent=2, allow_nan=False) + "\n")
    write_text(out / PAGE, page.render(model, tokenizer, prompt, result))
    if args.json:
        common.print_json(result)
    else:
        show(f"{leaders.format_survey(result)}\n\nOpen {out / PAGE} in a browser.")
