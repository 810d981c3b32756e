"""Write a model for transformers (a folder) or llama.cpp (a GGUF file)."""

import shlex
from pathlib import Path

from headlab.commands.common import (
    add_model_argument,
    chosen_model,
    make_parser,
    note,
    print_json,
    unused_folder,
)
from headlab.errors import UserError, terminal
from headlab.wording import size


def main() -> None:
    parser = make_parser("export", __doc__)
    add_model_argument(parser)
    parser.add_argument(
        "--format", choices=["hf", "gguf"], help="default: gguf if --out ends in .gguf, else hf"
    )
    parser.add_argument("--out", required=True, help="a new folder, or for GGUF a new file")
    args = parser.parse_args()
    out = Path(args.out).expanduser()
    form = args.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    if form == "hf":
        unused_folder(args.out)
    elif out.is_dir():
        raise UserError(f"{out} is a folder. Give --out a file, such as {out / 'model.gguf'}")
    elif out.exists():
        raise UserError(f"{out} already exists. Give --out a new file")
    source = chosen_model(args.ckpt)

    from headlab.checkpoint import load
    from headlab.pretrained import export_gguf, export_huggingface

    model, tokenizer = load(source)
    (export_gguf if form == "gguf" else export_huggingface)(model, tokenizer, out)
    if tokenizer.kind == "char":
        note("Other tools drop characters that this tokenizer lacks, where headlab refuses them.")
    written = sum(file.stat().st_size for file in ([out] if form == "gguf" else out.iterdir()))
    if args.json:
        print_json({"out": str(out), "format": form, "bytes": written})
        return
    print(f"Wrote {out} ({size(written)}, fp32). Try it:")
    if form == "gguf":
        print(f'  llama-completion -m {shlex.quote(str(out))} -p "The" -n 50')
    else:
        print(f"  transformers.pipeline('text-generation', {str(out)!r})('The', max_new_tokens=50)")


if __name__ == "__main__":
    with terminal():
        main()
