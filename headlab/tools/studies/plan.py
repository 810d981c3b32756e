"""What a study fixes before it sees a result. It is kept in the study's folder, for `compare`."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headlab.errors import UserError
from headlab.model import CACHE_BITS, UNQUANTISED
from headlab.run_folder import MOST_RUNS
from headlab.tools.sizes import parse_size
from headlab.tools.target import ITEM_BYTES, Size, Target

FILE = "study.json"
LONGER = "longer"  # the folder of the longer runs, within the study's
INTERIM_SEEDS = (3, 5, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300, 450)
SPENT = 0.5  # of the 5%. With all of it, skewed noise gave false verdicts in 7% of studies
TARGET_SIZES = ("layers", "width", "heads", "head_dim", "context")


@dataclass
class StudyPlan:
    max_seeds: int | None = None  # None: one analysis, of whatever seeds there are
    margin: float = 0.02
    target: dict[str, Any] | None = None  # the `target.*` settings that were given
    baseline: str | None = None  # a layout's full name

    def __post_init__(self) -> None:
        seeds = self.max_seeds
        if seeds is not None and not (type(seeds) is int and 1 <= seeds <= MOST_RUNS):
            raise UserError(f"max_seeds={seeds} must be a count from 1 to {MOST_RUNS:,}")
        if not (isinstance(self.margin, int | float) and 0 <= self.margin < math.inf):
            raise UserError(f"margin={self.margin} must be 0 or more nats per token")
        self.read_target()

    @property
    def analyses(self) -> list[int]:
        """The counts of seeds at which verdicts are drawn: the interim analyses, and the last."""
        most = self.max_seeds
        return [*(n for n in INTERIM_SEEDS if n <= 0.75 * most), most] if most else []

    def share(self, seeds: int) -> float:
        """Of the chance of a false verdict, for the analysis at so many seeds (alpha spending)."""
        if not (counts := self.analyses):
            return 1.0
        planned = next((n for n in counts if n >= seeds), counts[-1])
        return SPENT * planned**3 / sum(n**3 for n in counts)  # most where it settles the most

    def read_target(self) -> Target | None:
        if not self.target:
            return None
        given: dict[str, Any] = {"batch": 1, **self.target}
        if type(given.get("width")) is type(given.get("heads")) is int:
            given.setdefault("head_dim", given["width"] // max(1, given["heads"]))
        for key in (*TARGET_SIZES, "batch"):
            most = 4096 if key in ("layers", "heads") else 2**26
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


def read_plan(folders: Iterable[Path]) -> StudyPlan:
    """Of several studies: the most seeds, and the other terms only where they agree."""
    plans = []
    for file in filter(Path.exists, {folder / FILE for folder in folders}):
        try:
            plans.append(StudyPlan(**json.loads(file.read_bytes())))
        except (TypeError, ValueError) as error:
            raise UserError(f"{file}: {error}. Remove it, and repeat the study's command") from None
    seeds = max((plan.max_seeds or 0 for plan in plans), default=0) or None
    terms = [(plan.margin, plan.target, plan.baseline) for plan in plans]
    agreed = terms and terms.count(terms[0]) == len(terms)
    return StudyPlan(seeds, *terms[0]) if agreed else StudyPlan(seeds)
