"""Reading a size in bytes. `wording.size` writes one."""

import re
from decimal import Decimal


def parse_size(text: str) -> int:
    """The bytes of 24GB or 24GiB. 0 if it is no size."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *(?:([KMGT])(I?))?B", text.strip().upper())
    if not match:
        return 0
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))
