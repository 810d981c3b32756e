"""Write a model for transformers (a folder) or llama.cpp (a GGUF file)."""

from pathlib import Path

from headlab.errors import terminal
from headlab.wording import note, quote, show, size

from .common import add_model_argument, chosen_model, make_parser, print_json


def main() -> None:
    parser = make_parser("export", __doc__)
    add_model_argument(parser)
    parser.add_argument(
        "--format", choices=["hf", "gguf"], help="default: gguf if --out ends in .gguf, else hf"
    )
    parser.add_argument("--out", required=True, help="a new folder, or for GGUF a new file")
    parser.add_argument(
        "--dtype", choices=["fp32", "fp16", "bf16"], default="fp32", help="default: fp32"
    )
    args = parser.parse_args()
    from headlab.checkpoint import load  # these load torch, which --help does not need
    from headlab.tools.export.gguf import cache_flags, export_gguf
    from headlab.tools.export.huggingface import export_huggingface

    out = Path(args.out).expanduser()
    form = args.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    model, tokenizer = load(chosen_model(args.ckpt))
    (export_gguf if form == "gguf" else export_huggingface)(model, tokenizer, out, args.dtype)
    if tokenizer.kind == "char":
        note("Other tools drop characters that this tokenizer lacks, where headlab refuses them.")
    flags = cache_flags(model.config)
    if model.config.cache_bits:
        nearest = f"llama.cpp's nearest is {' '.join(flags)}, with a loss of its own"
        note(
            "The quantised cache and its calibration cannot be exported, so other tools will keep "
            f"a full cache. {nearest if flags else 'llama.cpp quantises only heads of 32, 64, …'}."
        )
    written = sum(file.stat().st_size for file in ([out] if form == "gguf" else out.iterdir()))
    if args.json:
        result = {"out": str(out), "format": form, "dtype": args.dtype, "bytes": written}
        print_json(result | ({"llama_cpp_flags": flags} if model.config.cache_bits else {}))
        return
    example = f"transformers.pipeline('text-generation', {str(out)!r})('The', max_new_tokens=50)"
    if form == "gguf":
        example = " ".join([f'llama-completion -m {quote(out)} -p "The" -n 50', *flags])
    show(f"Wrote {out} ({size(written)}, {args.dtype}). Try it:\n  {example}")


if __name__ == "__main__":
    with terminal():
        main()
