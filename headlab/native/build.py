"""Compile decode.c for this CPU, once, into headlab's cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from functools import cache
from pathlib import Path

from headlab.data import cache_entry

SOURCE = Path(__file__).with_name("decode.c")
# No -O3, which clones the products and more than doubles the wait.
FLAGS = "-O2 -fno-trapping-math -fno-math-errno -shared -fPIC -pthread"
if platform.machine() == "x86_64":  # every ARM CPU has the vectors that the step uses there
    FLAGS += " -march=native"


def compiler() -> str:
    return os.environ.get("HEADLAB_CC", "cc").strip()


@cache
def library(compiler: str) -> ctypes.CDLL | str:
    """The loaded library, or why there is none."""
    try:
        name, *options = shlex.split(compiler)
        command = [name, *FLAGS.split(), *options, str(SOURCE)]
        # The macros name the compiler and this CPU's instructions, so machines can share a cache.
        macros = run(*command, "-E", "-dM")
        # GCC's OpenMP is the one that PyTorch ships on Linux. Clang's would be a second one, and
        # a Mac has none, so there threads.h starts threads of its own.
        command.append("-fopenmp-simd" if "__clang__" in macros else "-fopenmp")
        files = [file.read_text("utf-8") for file in sorted(SOURCE.parent.glob("*.[ch]"))]
        key = hashlib.sha256(repr([FLAGS, compiler, macros, files]).encode()).hexdigest()[:32]

        def build(folder: Path) -> None:
            run(*command, "-lm", "-o", str(folder / "decode.so"))

        return ctypes.CDLL(str(cache_entry(f"native/{key}", build).absolute() / "decode.so"))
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
