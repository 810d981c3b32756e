"""One section, in a process of its own: `section NAME DEVICE FOLDER [warm-up]`."""

import json
import sys
from pathlib import Path

from headlab.devices import cuda_cards

from . import checks, speeds
from .support import Setup

SECTIONS = [checks.machine, checks.tests, checks.kinds, checks.kernels]
SECTIONS += [speeds.training, speeds.decoding, speeds.kv_heads]


def main(name: str, device: str, folder: str, *warm_up: str) -> None:
    (section,) = (section for section in SECTIONS if section.__name__ == name)
    with Path(folder, "figures.jsonl").open("w") as file:
        for figure in section(Setup(device, Path(folder), bool(warm_up))):
            print(json.dumps(figure._asdict(), allow_nan=False), file=file, flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["probe"]:  # here, so that the parent leaves no context on the card
        sys.exit(not cuda_cards())
    main(*sys.argv[1:])
