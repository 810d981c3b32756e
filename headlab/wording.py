"""Sizes and commands as a person reads and types them."""

import re
import shlex
from decimal import Decimal
from pathlib import Path

IN_CHECKOUT = not (Path(__file__).parent / "model").is_dir()


def command_line(command: str, *arguments: object) -> str:
    """What to type to run a command, in a checkout or where headlab is installed."""
    if not IN_CHECKOUT:
        program = ["headlab", command]
    elif command in ("train", "sample"):
        script = Path(__file__).parent.parent / f"{command}.py"
        program = ["python", short_path(script)]
    else:
        program = ["python", "-m", "headlab", command]
    return shlex.join([*program, *map(str, arguments)])


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def offline_hint(folder: Path, pattern: str) -> str:
    runs = f"{shlex.quote(short_path(folder))}/{pattern}/offline-run-*"
    first = short_path(min(folder.glob(f"{pattern}/offline-run-*")))
    return f"W&B is offline. Upload: wandb sync {runs}  View: wandb leet {shlex.quote(first)}"


def size(count: float) -> str:
    """Bytes in binary units."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def parse_size(text: str) -> int:
    """The bytes of 24GB or 24GiB. 0 if it is no size."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *(?:([KMGT])(I?))?B", text.strip().upper())
    power = " KMGT".index(match[2] or " ") if match else 0
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
