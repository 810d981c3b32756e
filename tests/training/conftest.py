import multiprocessing.forkserver
from functools import partial

import pytest

from tests.helpers import ROOT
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


@pytest.fixture
def forked(monkeypatch):
    """Ranks and workers are forked from one process, and do not each take seconds to import."""
    from headlab.launch import ranks, workers

    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["train", "tests.helpers", "headlab.launch.sweep", "wandb"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with monkeypatch.context() as patch:  # the server outlives this process's W&B service
        patch.delenv("WANDB_SERVICE", raising=False)
        multiprocessing.forkserver.ensure_running()
    monkeypatch.setattr(
        ranks, "LaunchConfig", partial(ranks.LaunchConfig, start_method="forkserver")
    )
    # To label its log, torch's rendezvous inspects the stack, which takes seconds under pytest.
    label = "torch.distributed.elastic.rendezvous.dynamic_rendezvous.get_method_name"
    monkeypatch.setattr(label, lambda depth=2: "rendezvous")
    monkeypatch.setattr(workers, "get_context", lambda method: server)
