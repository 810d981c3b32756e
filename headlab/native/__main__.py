"""Record model/ as the code that the C step was written for. Run tests/native/ afterwards."""

import json

from .source import FOLDER, RECORD, code_digest, digest

files = {file.relative_to(FOLDER).as_posix(): file.read_bytes() for file in FOLDER.rglob("*.py")}
digests = {name: {"bytes": digest(code), "code": code_digest(code)} for name, code in files.items()}
RECORD.write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n")
print("Recorded. Check that the C step still agrees with model/: python -m pytest tests/native")
