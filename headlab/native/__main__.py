"""Record model/ as the code that the C step was written for. Run tests/native/ afterwards."""

import json

from .source import FOLDER, RECORD, read

digests = {f.relative_to(FOLDER).as_posix(): read(f.read_bytes())[0] for f in FOLDER.rglob("*.py")}
RECORD.write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n")
print("Recorded. Check that the C step still agrees with model/: python -m pytest tests/native")
