import pytest

from tests.training.support import SMALL, train, write_text


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Settings for a run that takes a fraction of a second."""
    return [*SMALL, f"data.path={write_text(tmp_path_factory.mktemp('text') / 'words.txt')}"]


@pytest.fixture(scope="session")
def reference(small, tmp_path_factory):
    """The folder of that run, finished on one device."""
    out = tmp_path_factory.mktemp("reference")
    train(*small, f"out={out}")
    return out


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
