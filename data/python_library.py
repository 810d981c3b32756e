"""The default corpus: the standard library of the Python that is running."""

import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

from .cache import content_hash
from .documents import Document, Source
from .messages import Notes

# Tests, and tables that programs wrote.
LEFT_OUT = {
    *("test", "tests", "idle_test", "encodings", "pydoc_data"),
    *("entities.py", "stringprep.py", "_casefix.py", "_opcode_metadata.py"),
}


def open_library() -> Source:
    root = Path(sysconfig.get_path("stdlib"))
    # By name, which leaves out site-packages, and what the build or a distribution added.
    names = sys.stdlib_module_names
    found = [file for file in root.glob("*.py") if file.stem in names]
    found += [file for name in names for file in (root / name).rglob("*.py")]
    files = [file for file in found if LEFT_OUT.isdisjoint(file.relative_to(root).parts)]
    files.sort(key=lambda file: (file.parent.parts, file.name))

    def read(notes: Notes) -> Iterator[Document]:
        for file in files:
            with tokenize.open(file) as text:
                yield [text.read()]

    return Source(str(root), content_hash(files), read, val_fraction=0.03)
