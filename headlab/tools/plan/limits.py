"""The largest numbers that `plan` takes, from flags and files alike."""

from headlab.errors import UserError

LIMITS = {"layers": 4096, "heads": 4096, "keys": 4096, "memory": 2**60}
OTHER = 2**40


def check_limit(name: str, value: int, unit: str) -> None:
    if value > (limit := LIMITS.get(unit, OTHER)):
        raise UserError(f"{name} is over the limit of {limit:,}. Give a smaller number")
