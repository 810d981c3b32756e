"""Which files of a folder are for training, which for validation, and which are not its text.

The words are the Hugging Face Hub's. Its own rules would take train.py for a training split, and
cannot see into a zip.
"""

import os
import re

from ..messages import Notes
from .file import File, format_of

EDGE = "(?-i:(?<![A-Za-z])|(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"  # of a word, as in wikiTest.txt too
# A split's word, with what precedes it and any word that follows: wiki.train.txt, test_sft-00.csv.
SPLIT = re.compile(
    rf"(?i)(?:.*?/)??(?P<before>[^/]*?)[-_. ]?{EDGE}"
    r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|test|testing|eval|evaluation"
    rf"|holdout|heldout)(?:set|data)?{EDGE}[-_ ]?(?P<after>[a-z]*)"
)
ABOUT = r"(?i)(readme|licen[cs]e|copying|citation|dataset_infos?|config(?=\.json))(\.\w+)?$"
# Of a source tree or a manual, and found beside a data set as its scripts and notes.
CODE = r".*\.(py|ipynb|sh|[jt]sx?|[ch](pp)?|cc|cu|rs|go|java|rb|ya?ml|toml|md|rst|html)$"


def divide(files: list[File], notes: Notes) -> tuple[list[File], list[File]]:
    """The training files, and the validation files if there are any."""
    data = [file for file, name in names_of(files).items() if not re.match(ABOUT, name)] or files
    others = [file for file in data if not re.match(CODE, file.path.name)]
    # Unless code is the bulk by both size and number, it only comes with the data.
    if size(others) > size(data) / 2 or len(others) >= len(data) / 2:
        train, val = find_splits(others)
        if train == others and any(format_of(file.path) in ("text", "json") for file in others):
            train = data  # it is not plainly a data set, so all of it is text
    elif all(map(SPLIT.match, names_of(data).values())):  # code, in train/ and test/
        train, val = find_splits(data)
    else:
        train, val = data, []
    for name in sorted(file.path.name for file in set(files) - {*train, *val}):
        notes.add("left out {n} file{s} as test data or not data; name one to read it", name)
    return train, val


def find_splits(files: list[File]) -> tuple[list[File], list[File]]:
    names = names_of(files)
    found = {file: match for file in files if (match := SPLIT.match(names[file]))}
    train = [file for file in found if found[file]["train"]]
    held = {file: match for file, match in found.items() if not match["train"]}
    rest = [file for file in files if file not in found]
    if rest:
        # The word may be there by chance, as in the-acid-test.txt. A split is named as another
        # file is, but for the word: a_train.txt or a.txt, and a_test.txt.
        pairs = {around(found[file]) for file in train}
        pairs |= {("", ""), *((file.path.name.lower().partition(".")[0], "") for file in rest)}
        held = {file: m for file, m in held.items() if around(m) in pairs}
        # Beside far more text, a file called train is only one part of the training text.
        if not held or size(rest) > 4 * size(train):
            train = [file for file in files if file not in held]
    val = [file for file in held if found[file]["val"]]
    return (train, val) if train else (val or list(held), [])


def around(match: re.Match[str]) -> tuple[str, str]:
    return match["before"].lower(), match["after"].lower()


def names_of(files: list[File]) -> dict[File, str]:
    """Each one's path below the folder that holds them all."""
    root = len(os.path.commonpath({file.path.parent for file in files} or ["."])) + 1
    return {file: file.path.as_posix()[root:] for file in files}


def size(files: list[File]) -> int:
    return sum(file.size for file in files)
