"""Synthetic tasks: recall a key's value, and follow an item through swaps."""

import string
import zlib
from collections.abc import Sequence
from itertools import combinations, product
from math import ceil
from random import Random
from typing import Any

import numpy as np

from .cache import digest
from .characters import CharTokenizer
from .config import DataConfig
from .messages import DataError
from .windows import IGNORE, Batch

Example = tuple[list[int], list[int]]  # inputs, and a target for each
TEST_EXAMPLES = 128  # of each difficulty
HINTED = 0.5  # the share of recall's training examples
# Each token is a character, so that sample.py can read a prompt. Answers come first, then letters.
ANSWERS = string.digits + string.ascii_uppercase
LETTERS = string.ascii_lowercase + "".join(map(chr, range(0x100, 0xD800)))


class Recall:
    """Pairs of a key and a value, then the keys in another order: a1b2c3cab gives 3, 1 and 2."""

    unit = "pairs"
    growing = 0.5  # the share of the steps before the rows reach their full length

    def __init__(self, data: DataConfig, context: int) -> None:
        # Each place in a key has letters of its own, so few that only the whole key tells.
        each = ceil((context / 2) ** (1 / data.key_tokens))
        self.letters, self.tokens_per_unit = each * data.key_tokens, 2 * data.key_tokens + 1
        places = len(ANSWERS) + np.arange(self.letters).reshape(-1, each)
        self.keys = list(product(*places.tolist()))

    def example(self, random: Random, size: int, hints: bool, halvings: int) -> Example:
        """With hints, each token of a pair predicts the one before it: half of a look-up."""
        # Attention learns slowly without any. With all, DeltaNet learns them and nothing else.
        hints = hints and random.random() < HINTED
        # Shorter rows use fewer keys. Among few, a layer finds the look-up even after a hybrid's
        # windows have learned to answer all that is near.
        keys = random.sample(self.keys[: len(self.keys) >> halvings], size)
        pairs = [(key, random.randrange(len(ANSWERS))) for key in keys]
        inputs: list[int] = []
        targets: list[int] = []
        for key, value in pairs:
            inputs += [*key, value]
            targets += [IGNORE, *key] if hints else [IGNORE] * (len(key) + 1)
        for key, value in random.sample(pairs, size):
            inputs += key
            targets += [IGNORE] * (len(key) - 1) + [value]
        return inputs, targets


class Swaps:
    """An item's place, then swaps of two places, each one token. Where is the item now?"""

    unit, tokens_per_unit, growing = "swaps", 1, 0.7

    def __init__(self, data: DataConfig, context: int) -> None:
        self.items, self.swaps = data.items, list(combinations(range(data.items), 2))
        self.letters = len(self.swaps)

    def example(self, random: Random, size: int, hints: bool, halvings: int) -> Example:
        """With hints, the place is asked for after every swap."""
        place = random.randrange(self.items)
        inputs, targets = [place], [IGNORE]
        for letter in random.choices(range(self.letters), k=size):
            a, b = self.swaps[letter]
            place = {a: b, b: a}.get(place, place)
            inputs.append(len(ANSWERS) + letter)
            targets.append(place if hints else IGNORE)
        return inputs, [*targets[:-1], place]


class SyntheticTask:
    """Training examples are drawn anew for each step. The test examples are always the same."""

    tokens_per_byte = 1.0  # so that val_bpb is in bits per answer

    def __init__(self, data: DataConfig, context: int, steps: int, batch_size: int) -> None:
        self.rules = (Recall if data.task == "recall" else Swaps)(data, context)
        self.tokenizer = CharTokenizer(ANSWERS + LETTERS[: self.rules.letters])
        self.steps, random = steps, Random(0)
        sizes = (size << doublings for doublings in range(20) for size in (4, 6))
        self.difficulties = [size for size in sizes if size <= self.hardest(context)]
        if not self.difficulties:
            raise DataError(f"4 {self.rules.unit} do not fit model.context={context}. Raise it.")
        self.test = [
            self.draw(random, size, test=True)
            for size in self.difficulties
            for _ in range(TEST_EXAMPLES)
        ]
        trained, tested = steps * batch_size * context, sum(len(inputs) for inputs, _ in self.test)
        self.summary: dict[str, Any] = {
            **dict.fromkeys(["data_hash", "val_hash"], digest(self.test)[:16]),
            "documents": len(self.test),
            "bytes": trained + tested,
            "train_tokens": trained,
            "val_tokens": tested,
            "val_overlap": 0.0,
            "encodings": [],
            "data_revision": None,
        }

    def hardest(self, length: int) -> int:
        return (length - 1) // self.rules.tokens_per_unit

    def draw(self, random: Random, size: int, test: bool, halvings: int = 0) -> Example:
        """One opening in four is kept for tests, so no training example even begins like one."""
        while True:
            inputs, targets = self.rules.example(random, size, not test, halvings)
            if (zlib.crc32(str(inputs[:5]).encode()) % 4 == 0) == test:
                return inputs, targets

    def train_batch(self, seed: int, step: int, size: int, context: int) -> Batch:
        """At first the rows are short. They double in length and halve in number."""
        doublings = (context // (2 * self.rules.tokens_per_unit + 1)).bit_length() - 1  # 2 must fit
        to_come = max(0, ceil(doublings * (1 - step / (self.rules.growing * self.steps))))
        length, random = context >> to_come, Random(f"{seed} {step}")
        # The greater of two draws gives mostly full rows, and enough short ones to keep them.
        fitting = range(2, self.hardest(length) + 1)
        sizes = [max(random.choices(fitting, k=2)) for _ in range(size << to_come)]
        return padded([self.draw(random, size, False, to_come) for size in sizes], length)

    def val_rows(self, context: int) -> int:
        return len(self.test)

    def val_batch(self, context: int, rows: Sequence[int]) -> Batch:
        examples = [self.test[row] if row < len(self.test) else ([0], [IGNORE]) for row in rows]
        return padded(examples, max(len(inputs) for inputs, _ in examples))


def padded(examples: list[Example], length: int) -> Batch:
    inputs = [given + [0] * (length - len(given)) for given, _ in examples]
    targets = [wanted + [IGNORE] * (length - len(wanted)) for _, wanted in examples]
    return np.array(inputs), np.array(targets)
