"""What the commands share. Importing it loads no torch."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headlab.errors import UserError
from headlab.wording import note

if TYPE_CHECKING:
    from headlab.model import GPT, Bits

UNFINISHED = ".command.partial"  # in --out while a command works there; it holds the arguments


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"headlab {command}", description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object, nothing else")
    return parser


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt",
        nargs="?",
        metavar="MODEL",
        help="a run's folder, a .ckpt file, or a Hugging Face folder or id "
        "(default: the newest run under runs/)",
    )


def add_device_arguments(parser: argparse.ArgumentParser, dtype: str | None = "auto") -> None:
    """`dtype` is the default of --dtype; None leaves that flag out."""
    add = parser.add_argument
    add("--device", default="auto", help="cpu, cuda, cuda:N or mps (default: the fastest here)")
    if dtype:
        add(
            "--dtype",
            choices=["auto", "fp32", "bf16", "fp16"],
            default=dtype,
            help=f"of weights and cache; auto is bf16 on cards that have it (default: {dtype})",
        )


def add_cache_bits_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-bits",
        type=cache_bits,
        metavar="B",
        help="quantise the cache to 2, 3, 4, 5, 6 or 8 bits; K,V sets the two apart, as in 4,3; "
        "16 is off (default: the model's own format)",
    )


def cache_bits(text: str) -> "Bits":
    if not re.fullmatch(r"16|[2-68](,[2-68])?", text):
        raise argparse.ArgumentTypeError(
            f"must be 2, 3, 4, 5, 6 or 8, two of those as in 4,3, or 16 for off, not {text!r}"
        )
    keys, _, values = text.partition(",")
    return (int(keys), int(values)) if values not in ("", keys) else int(keys)


def ready_model(model: "GPT", args: argparse.Namespace) -> "GPT":
    """As --cache-bits, --device and --dtype say."""
    from headlab.inference import to_device

    return to_device(quantised(model, args.cache_bits), args.device, args.dtype)


def quantised(model: "GPT", bits: "Bits | None") -> "GPT":
    """As --cache-bits says."""
    if not bits:
        return model
    from headlab.tools.compress.bits import codecs, with_cache_bits

    made = with_cache_bits(model, bits)
    if made.config.cache_bits and not codecs(made):
        note("--cache-bits changes nothing: this model caches no keys or values.")
        return model
    return made


def chosen_model(ckpt: str | None) -> str:
    """The MODEL that `--ckpt` names."""
    if ckpt is not None:
        return ckpt
    # A killed command that is repeated must not take its own result for its input.
    found = [p for p in Path("runs").rglob("last.ckpt") if not p.with_name(UNFINISHED).exists()]
    if not found:
        raise UserError("there is no checkpoint under runs/. Train first, or give --ckpt MODEL")
    newest = max(found, key=lambda path: path.stat().st_mtime_ns)
    note(f"Using {newest}")
    return str(newest)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
