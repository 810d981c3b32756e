"""What a study fixes before it sees a result. It is kept in the study's folder, for `compare`."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headlab.errors import UserError
from headlab.files import write_text
from headlab.run_folder import read_mapping
from headlab.wording import parse_size

if TYPE_CHECKING:  # it loads torch, which --help must not
    from .target import Target

FILE = "study.json"
MARGIN = 0.02
LOOKS = (3, 5, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300, 450)
MOST_RUNS = 1000  # in one sweep
SPENT = 0.5  # of the 5%. With all of it, skewed noise gave false verdicts in 7% of studies
TARGET_SIZES = ("layers", "width", "heads", "head_dim", "context")
TARGET_KEYS = (*TARGET_SIZES, "cache_budget", "batch", "dtype", "cache_bits")


@dataclass(frozen=True)
class StudyPlan:
    max_seeds: int | None = None  # None: one look, at whatever seeds there are
    margin: float = MARGIN
    target: Mapping[str, Any] | None = None  # the `target.*` settings that were given

    def __post_init__(self) -> None:
        seeds = self.max_seeds
        if seeds is not None and not (type(seeds) is int and 1 <= seeds <= MOST_RUNS):
            raise UserError(f"max_seeds={seeds} must be a count from 1 to {MOST_RUNS:,}")
        if not (isinstance(self.margin, int | float) and 0 <= self.margin < math.inf):
            raise UserError(f"margin={self.margin} must be 0 or more nats per token")
        self.read_target()

    @property
    def looks(self) -> list[int]:
        """The counts of seeds at which verdicts are drawn."""
        most = self.max_seeds
        return [*(n for n in LOOKS if n <= 0.75 * most), most] if most else []

    def share(self, seeds: int) -> float:
        """Of the chance of a false verdict, for the look at so many seeds."""
        if not (looks := self.looks):
            return 1.0
        look = next((n for n in looks if n >= seeds), looks[-1])
        return SPENT * look**3 / sum(n**3 for n in looks)  # most goes where it settles the most

    def read_target(self) -> "Target | None":
        if not self.target:
            return None
        from headlab.model import CACHE_BITS, UNQUANTISED

        from .target import ITEM_BYTES, Size, Target

        given: dict[str, Any] = {"batch": 1, **self.target}
        if type(given.get("width")) is type(given.get("heads")) is int:
            given.setdefault("head_dim", given["width"] // max(1, given["heads"]))
        for key in (*TARGET_SIZES, "batch"):
            most = {"layers": 2**12, "heads": 2**12}.get(key, 2**26)
            if not (type(given.get(key)) is int and 1 <= given[key] <= most):
                raise UserError(
                    f"target.{key} must be a count from 1 to {most:,}. "
                    "`plan --cache-budget` prints a whole command"
                )
        bits = *CACHE_BITS, UNQUANTISED
        for key, choices in ("dtype", tuple(ITEM_BYTES)), ("cache_bits", bits):
            if key in given and given[key] not in choices:
                raise UserError(f"target.{key} must be one of {', '.join(map(str, choices))}")
        if not (budget := parse_size(str(given.pop("cache_budget", "")))):
            raise UserError("target.cache_budget must be a size such as 200MB or 2GiB")
        return Target(Size(*map(given.pop, TARGET_SIZES)), budget, **given)

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(asdict(self), indent=2) + "\n")


def read_plan(folder: Path) -> StudyPlan | None:
    if not (file := folder / FILE).is_file():
        return None
    try:
        return StudyPlan(**read_mapping(file, json.loads))
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix(f"{file} ")
        raise UserError(f"{file}: {cause}. Remove it, and repeat the study's command") from None
