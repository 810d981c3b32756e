"""What the commands share. Importing it loads no torch."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headlab.errors import UserError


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


def chosen_model(ckpt: str | None) -> str:
    """The MODEL that `--ckpt` names."""
    if ckpt is not None:
        return ckpt
    found = list(Path("runs").rglob("last.ckpt"))
    if not found:
        raise UserError("there is no checkpoint under runs/. Train first, or give --ckpt MODEL")
    newest = max(found, key=lambda path: path.stat().st_mtime_ns)
    note(f"Using {newest}")
    return str(newest)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)


def unused_folder(out: str) -> Path:
    """The folder for `--out`, refused if it holds anything. It is not created yet."""
    path = Path(out).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Give --out a new or empty folder")
    return path


def note(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))
