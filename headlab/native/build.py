"""Compile decode.c for this CPU, once, into headlab's cache."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

from headlab.data import DataError, cache_entry

from .structs import Inputs, Model, Pointer, Size

SOURCE = Path(__file__).with_name("decode.c")
# No -ffast-math: it would undo the rounding trick in `exponential`, and hide a NaN.
# No -O3, which clones the products and more than doubles the wait.
FLAGS = "-O2 -march=native -fno-trapping-math -fno-math-errno -fopenmp -shared -fPIC"


@cache
def library(compiler: str) -> ctypes.CDLL | str:
    """The loaded library, or why there is none."""
    try:
        name, *options = shlex.split(compiler)
        command = [name, *FLAGS.split(), *options, str(SOURCE)]
        # The macros name the compiler and this CPU's instructions, so machines can share a cache.
        parts = [FLAGS, compiler, run(*command, "-E", "-dM")]
        parts += [file.read_text(encoding="utf-8") for file in sorted(SOURCE.parent.glob("*.[ch]"))]
        key = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]

        def build(folder: Path) -> None:
            run(*command, "-lm", "-o", str(folder / "decode.so"))

        return ctypes.CDLL(str(cache_entry(f"native/{key}", build).absolute() / "decode.so"))
    except (OSError, ValueError, DataError) as error:
        return str(error)


def built() -> ctypes.CDLL:
    """The library, once `why_not` has found that there is one."""
    loaded = library(compiler())
    assert not isinstance(loaded, str)
    loaded.decode.argtypes = ctypes.POINTER(Model), ctypes.POINTER(Inputs), ctypes.c_int
    loaded.fingerprint.argtypes = Pointer, Size, ctypes.c_int
    loaded.fingerprint.restype = ctypes.c_uint64
    return loaded


def run(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise OSError(f"{command[0]} is not installed") from None
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise OSError(f"{command[0]} failed: {errors[0] if errors else result.returncode}")
    return result.stdout


def compiler() -> str:
    # GCC's OpenMP is the one that PyTorch ships on Linux, so the two share their threads.
    return os.environ.get("HEADLAB_CC", "gcc").strip()
