import hashlib
import io
import json
import os
import socket
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from headlab.data import DataError, remote

from .helpers import ROOT, load, prose, write

STORIES = [prose(20, seed) for seed in range(300)]


class Handler(BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def repository(subset, column="text", **splits):
    """The files of a data set on the Hub. Each split is a list of shards."""
    data_files = [{"split": split, "path": f"{split}-*"} for split in splits]
    card = json.dumps({"configs": [{"config_name": subset, "data_files": data_files}]})
    files = {"README.md": f"---\n{card}\n---\n".encode()}
    for split, shards in splits.items():
        for index, texts in enumerate(shards):
            pyarrow.parquet.write_table(pyarrow.table({column: texts}), out := io.BytesIO())
            files[f"{split}-{index}.parquet"] = out.getvalue()
    return files


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


def hub(repositories, fetched, history=()):
    """`history` holds earlier revisions, which are served by their commits."""

    class Hub(Handler):
        """As much of the Hub's interface as streaming a data set needs."""

        def do_GET(self):
            path = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")
            if (files := repositories.get("/".join(path[2:4]))) is None:
                return self.reply(b"", 404, X_Error_Code="RepoNotFound")
            action, name = "".join(path[4:5]), "/".join(path[6:])
            files = next((old for old in history if [commit_of(old)] == path[5:6]), files)
            commit = commit_of(files)
            if action in ("", "revision"):
                return self.reply(json.dumps({"id": "/".join(path[2:4]), "sha": commit}).encode())
            if action == "tree" and not name:
                tree = [
                    {"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()
                ]
                return self.reply(json.dumps(tree).encode())
            if action != "resolve" or name not in files:
                return self.reply(b"", 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            fetched.add(name)
            body = files[name]
            if span := self.headers.get("Range"):
                start, end = span.removeprefix("bytes=").split("-")
                return self.reply(body[int(start) : int(end or len(body)) + 1], 206)
            self.reply(body, ETag=hashlib.sha256(body).hexdigest(), X_Repo_Commit=commit)

        do_HEAD = do_GET

    return Hub


CLIENT = """
import json, sys
from headlab.data import DataError
from tests.data.helpers import documents, load
for settings in json.loads(sys.argv[1]):
    try:
        found = load(**{"path": None, **settings})
        splits = [documents(split, found.tokenizer) for split in (found.train, found.val)]
        print(json.dumps(splits + [found.facts["data_revision"]] * ("revision" in settings)))
    except DataError as error:
        print(json.dumps(str(error)))
"""


def client(endpoint, home, *requests):
    """In a new process, because the libraries read the Hub's address as they are imported."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", CLIENT, json.dumps(requests)]
    output = subprocess.check_output(command, cwd=ROOT, env=env, timeout=90)
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def refusing():
    with socket.socket() as bound:  # bound, so that nothing else can be listening there
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def test_presets_and_ids_stream_from_the_hub(tmp_path, serve, refusing):
    lines = ["", " = Title = \n", "", " Some text . \n"]
    repositories = {
        "Salesforce/wikitext": repository("wikitext-2-raw-v1", train=[lines], validation=[["v\n"]]),
        "roneneldan/TinyStories": repository("default", train=[STORIES], validation=[STORIES[:5]]),
        "HuggingFaceFW/fineweb-edu": repository("sample-10BT", train=[STORIES, ["b"], ["c"]]),
    }
    chats = [[{"role": "user", "content": story}] for story in STORIES[:2]]
    repositories["some/chats"] = repository(
        "default", "messages", train=[chats[:1]], test=[chats[1:]]
    )
    repositories["some/table"] = {"train.csv": b"text\nNA\n007\none", "validation.csv": b"text\nv"}
    endpoint = serve(hub(repositories, fetched := set()))
    wikitext, stories, web, by_id, no_split, missing, chat, table = client(
        endpoint,
        tmp_path,
        {"name": "wikitext"},
        {"name": "tinystories"},
        {"name": "fineweb_edu", "max_tokens": 1000},
        {"hub": "roneneldan/TinyStories", "split": "validation", "val_fraction": 0.3},
        {"hub": "roneneldan/TinyStories", "split": "test"},
        {"hub": "no/such"},
        {"hub": "some/chats", "val_split": "test"},
        {"hub": "some/table"},
    )
    assert table == [["NA", "007", "one"], ["v"]]
    assert chat == [[f"user: {story}"] for story in STORIES[:2]]
    assert wikitext == [["".join(lines)], ["v\n"]]
    assert stories == [STORIES[5:], STORIES[:5]]
    assert len(" ".join(web[0]).encode()) == pytest.approx(1000, abs=2)
    assert "train-2.parquet" not in fetched
    assert sorted(by_id[0] + by_id[1]) == sorted(STORIES[:5])
    assert "'validation'" in no_split and "data.split" in no_split
    assert "no/such" in missing and "RepositoryNotFound" in missing
    assert client(refusing, tmp_path, {"name": "tinystories"}) == [stories]  # from the cache


def test_the_cache_follows_a_data_sets_revision_and_its_validation_split(tmp_path, serve, refusing):
    old, new = (
        repository("default", train=[STORIES[n : n + 9]], dev=[["Held"]], test=[["Never"]])
        for n in (0, 9)
    )
    repositories = {"some/set": old}
    endpoint = serve(hub(repositories, set(), [old]))
    newest = {"hub": "some/set", "revision": None}
    before = [STORIES[:9], ["Held"], commit_of(old)]
    after = [STORIES[9:18], ["Held"], commit_of(new)]
    assert client(endpoint, tmp_path, newest) == [before]

    repositories["some/set"] = new
    pinned = newest | {"revision": commit_of(old)}
    found = client(endpoint, tmp_path, newest, pinned, pinned | {"find_splits": False})
    assert found[:2] == [after, before]
    assert found[2][1][0] in " ".join(STORIES[:9])  # not cached, so it was fetched at that revision
    assert client(refusing, tmp_path, newest, pinned) == [after, before]


def test_with_no_network_the_offline_choices_come_at_once(tmp_path, refusing):
    path, start = str(write(tmp_path / "a.txt", prose(99))), time.monotonic()
    data, gpt2 = client(
        refusing, tmp_path, {"name": "wikitext"}, {"path": path, "tokenizer": "gpt2"}
    )
    assert "data=python" in data and "data.path" in data and "tokenizer=bpe" in gpt2
    assert time.monotonic() - start < 15


@pytest.mark.slow
def test_a_hub_that_never_answers_is_given_up_on(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        start = time.monotonic()
        (error,) = client(f"http://127.0.0.1:{silent.getsockname()[1]}", tmp_path, {"hub": "a/b"})
    assert "Timeout" in error and time.monotonic() - start < 15


def test_shakespeare_is_downloaded_once_and_checked(serve, monkeypatch, refusing):
    bodies = [b"<html>Please log in</html>", prose(99).encode()]
    monkeypatch.setattr(remote, "SHAKESPEARE_SHA256", hashlib.sha256(bodies[1]).hexdigest())

    class Site(Handler):
        def do_GET(self):
            self.reply(bodies.pop(0))

    for url, message in [(refusing, "data=python"), (serve(Site), "wrong SHA-256")]:
        monkeypatch.setattr(remote, "SHAKESPEARE_URL", url)
        with pytest.raises(DataError, match=message):
            load(None, name="shakespeare")
    for kind in ("bytes", "char"):
        found = load(None, kind, name="shakespeare")
        assert found.tokenizer.decode([*found.train, *found.val]) == prose(99)
