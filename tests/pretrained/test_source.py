"""Downloads, from a stand-in for the Hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from headlab.checkpoint import load
from headlab.errors import UserError
from tests.helpers import random_ids

from .support import (
    CHATML,
    assert_same_logits,
    edit_json,
    save_chat_model,
    save_theirs,
    their_model,
)

COMMIT = "a" * 40
REFUSALS = {"absent": (401, "RepoNotFound"), "gated": (403, "GatedRepo"), "down": (503, "")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        *_, model, _, _, name = self.path.split("/")
        path = self.server.root / model / name
        status, code = REFUSALS.get(model, (200, "") if path.is_file() else (404, "EntryNotFound"))
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests = tmp_path, []
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
def test_a_model_is_downloaded_from_one_commit_and_then_needs_no_network(hub, shard_size):
    theirs = their_model("llama")
    save_theirs(theirs, hub.root / "small", max_shard_size=shard_size)
    assert_same_logits(load("someone/small")[0], theirs, random_ids(1, 8))
    assert all(COMMIT in path for path in hub.requests if not path.endswith("/config.json"))
    hub.requests.clear()
    assert_same_logits(load("someone/small")[0], theirs, random_ids(1, 8))
    assert hub.requests == []


def test_a_refused_model_costs_only_its_config(hub):
    edit_json(save_theirs(their_model("llama"), hub.root / "odd") / "config.json", mlp_bias=True)
    with pytest.raises(UserError, match="mlp_bias"):
        load("someone/odd")
    assert {path.split("/")[-1] for path in hub.requests} == {"config.json"}


@pytest.mark.parametrize(
    ("model", "named"),
    [("absent", "spelling"), ("gated", "gated"), ("down", "503"), ("empty", "no config.json")],
)
def test_a_failure_is_reported_without_retries(hub, model, named):
    with pytest.raises(UserError, match=f"someone/{model} .*{named}"):
        load(f"someone/{model}")
    assert len(hub.requests) == len(set(hub.requests)) > 0


def test_no_network(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(UserError, match="Check the network"):
        load("someone/small")
    with pytest.raises(UserError, match="not a folder here"):
        load("no such name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE"):
        load("someone/small")


def test_a_cache_without_the_optional_files_loads_offline_with_a_note(hub, monkeypatch, capsys):
    save_chat_model(hub.root / "chat")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download("someone/chat", name)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert load("someone/chat")[1].chat_template is None
    assert capsys.readouterr().err.count("chat template may be missing") == 1
    assert load("someone/chat")[1].chat_template == CHATML
