"""One section, in a process of its own: `section NAME DEVICE FOLDER [warm-up]`."""

import json
import sys
from pathlib import Path

import torch

from headlab.devices import cuda_cards, has_bf16

from . import checks, speeds
from .support import Setup

SECTIONS = [checks.machine, checks.tests, checks.kinds, checks.study, checks.kernels]
SECTIONS += [speeds.training, speeds.decoding, speeds.kv_heads]


def main(name: str, device: str, folder: str, *warm_up: str) -> None:
    (section,) = (section for section in SECTIONS if section.__name__ == name)
    if device == "cpu" and name in ("training", "decoding"):  # trace, but generate no C++
        torch.compiler.set_stance(force_backend="eager")
    with Path(folder, "figures.jsonl").open("w") as file:
        for figure in section(Setup(device, Path(folder), bool(warm_up))):
            print(json.dumps(figure._asdict(), allow_nan=False), file=file, flush=True)


def lacking() -> str:
    if not has_bf16("cuda"):  # both came with Ampere
        return "bf16 and flash attention"
    return "" if torch.backends.cuda.is_flash_attention_available() else "flash attention"


if __name__ == "__main__":
    if sys.argv[1:] != ["probe"]:
        main(*sys.argv[1:])
    elif cuda_cards():
        print(lacking())
    else:
        sys.exit(1)
