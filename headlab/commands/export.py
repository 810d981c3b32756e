"""Write a model for transformers (a folder) or llama.cpp (a GGUF file)."""

from headlab.files import user_path
from headlab.wording import note, quote, show, size

from .common import (
    add_cache_bits_argument,
    add_model_argument,
    chosen_model,
    make_parser,
    print_json,
    quantised,
)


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
    add_cache_bits_argument(parser)
    args = parser.parse_args()
    from headlab.checkpoint import load  # these load torch, which --help does not need
    from headlab.tools.export.gguf import cache_flags, export_gguf
    from headlab.tools.export.huggingface import export_huggingface

    out = user_path(args.out)
    form = args.format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    model, tokenizer = load(chosen_model(args.ckpt))
    model = quantised(model, args.cache_bits)
    flags = cache_flags(model.config)
    if form == "gguf":
        export_gguf(model, tokenizer, out, args.dtype)
        example = " ".join([f'llama-completion -m {quote(out)} -p "The" -n 50', *flags])
        if model.config.cache_bits:
            nearest = f"Its nearest is {' '.join(flags)}, with a loss of its own"
            note(
                "GGUF cannot hold the quantised cache and its calibration; --format hf does. "
                "llama.cpp will keep a full cache. "
                f"{nearest if flags else 'It quantises only heads of 32, 64, …'}."
            )
    else:
        example = f"transformers.pipeline('text-generation', {str(out)!r})('The')"
        if export_huggingface(model, tokenizer, out, args.dtype) == "headlab":
            note("No class of transformers is known to compute this model: `import headlab.hf`.")
            example = f"import headlab.hf; {example}"
    if tokenizer.kind == "char":
        note("Other tools drop characters that this tokenizer lacks, where headlab refuses them.")
    written = sum(file.stat().st_size for file in ([out] if form == "gguf" else out.iterdir()))
    if args.json:
        result = {"out": str(out), "format": form, "dtype": args.dtype, "bytes": written}
        print_json(result | ({"llama_cpp_flags": flags} if model.config.cache_bits else {}))
    else:
        show(f"Wrote {out} ({size(written)}, {args.dtype}). Try it:\n  {example}")
