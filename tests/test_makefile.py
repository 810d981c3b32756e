"""The Makefile's install, in a scratch folder, of a wheel made here."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
WHEEL = {
    "part.py": "print('whole')",
    "part-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: part\nVersion: 1\n",
    "part-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "part-1.dist-info/RECORD": "",
}


@pytest.fixture
def make(tmp_path):
    shutil.copy(Path(__file__).parent.parent / "Makefile", tmp_path)
    (tmp_path / "train.py").write_text("import part")
    (tmp_path / "requirements.txt").write_text("part==1")
    with zipfile.ZipFile(tmp_path / "part-1-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
    env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def run(python=sys.executable):
        command = ["make", "train", f"PYTHON={python}"]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


def test_an_unsupported_python_is_named_before_anything_is_made(make, tmp_path):
    assert "needs Python 3.11 to 3.13" in make(python="false")
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_make_repairs_what_a_broken_install_left(make, tmp_path):
    venv, requirements = tmp_path / ".venv", tmp_path / "requirements.txt"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (venv / "mine").touch()
    assert make().endswith("whole\n")
    assert "pip install" not in make()

    requirements.write_text("part==1\nabsent==1")
    assert "No matching distribution" in make()
    next(venv.rglob("part.py")).unlink()  # as if pip had been killed
    requirements.write_text("part==1")
    assert make().endswith("whole\n")
    assert (venv / "mine").exists()

    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(tmp_path / "a Python that was uninstalled")
    assert make().endswith("whole\n")
