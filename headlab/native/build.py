"""Compile decode.c or training.c for this CPU, once, into headlab's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

from headlab.data import cache_entry

FOLDER = Path(__file__).parent
# No -O3, which clones the products and more than doubles the wait.
FLAGS = "-O2 -fno-trapping-math -fno-math-errno -shared -fPIC -pthread"
if platform.machine() == "x86_64":  # every ARM CPU has the vectors that the step uses there
    FLAGS += " -march=native"


def compiler() -> str:
    return os.environ.get("HEADLAB_CC", "cc").strip()


@cache
def library(compiler: str, stem: str = "decode") -> ctypes.CDLL | str:
    """The loaded library, or why there is none."""
    if compiler in ("", "none") or sys.platform == "win32":
        return "C is switched off"
    try:
        name, *options = shlex.split(compiler)
        command = [name, *FLAGS.split(), *options, str(FOLDER / f"{stem}.c")]
        # The macros name the compiler and this CPU's instructions, so machines can share a cache.
        macros = run(*command, "-E", "-dM")
        # GCC's OpenMP is the one that PyTorch ships on Linux. Clang's would be a second one, and
        # a Mac has none, so there threads.h starts threads of its own.
        command.append("-fopenmp-simd" if "__clang__" in macros else "-fopenmp")
        files = [file.read_text("utf-8") for file in sorted(FOLDER.glob("*.[ch]"))]
        key = hashlib.sha256(repr([FLAGS, compiler, macros, files]).encode()).hexdigest()[:32]

        def build(folder: Path) -> None:
            run(*command, "-lm", "-o", str(folder / f"{stem}.so"))

        return ctypes.CDLL(
            str(cache_entry(f"native/{stem}-{key}", build).absolute() / f"{stem}.so")
        )
    except (OSError, ValueError) as error:
        return str(error)


def run(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise OSError(f"{command[0]} is not installed") from None
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")
    return result.stdout
