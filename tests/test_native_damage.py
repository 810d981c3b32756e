"""A damaged library would crash the process that loads it, so it is compiled again first."""

import shutil
import sys

import pytest

from headlab.native import build


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_a_damaged_library_is_never_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADLAB_CACHE", str(tmp_path))
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: build.Path(path).read_bytes())
    intact = build.library.__wrapped__("gcc -O0")
    (file,) = tmp_path.rglob("decode.so")
    flipped = intact[:5000] + bytes([intact[5000] ^ 1]) + intact[5001:]
    for damaged in (flipped, intact[:4096] + bytes(4096) + intact[8192:]):
        assert damaged != intact and file.write_bytes(damaged) == len(intact)
        assert build.library.__wrapped__("gcc -O0") == intact
