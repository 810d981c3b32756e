"""Running llama.cpp's own programs on an exported file."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from http.client import HTTPConnection

import pytest
import torch

from .support import greedy

FP32_CACHE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")  # as ours is


def program(name):
    if shutil.which(name) is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{name} is not on PATH: install llama.cpp")
    return name


def tokenize(path, text):
    options = ["--stdin", "--ids", "--no-escape", "--no-parse-special", "--log-disable"]
    command = [program("llama-tokenize"), "-m", path, *options]
    return json.loads(subprocess.check_output(command, input=text.encode(), timeout=120))


def complete(path, request, route="/completion", cache=FP32_CACHE):
    """Through the server, since llama-completion can exit before it has printed its last tokens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", "1", "-c", "256", "-np", "1", "--no-warmup", "--jinja"]
    command += cache
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                status, body = post(port, route, request)
                if status != 503:
                    assert status == 200, body
                    return json.loads(body)
                time.sleep(0.05)
            log.seek(0)
            pytest.fail(log.read().decode(errors="replace")[-2000:])
        finally:
            server.kill()


def post(port, route, request):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", route, json.dumps(request))
        response = connection.getresponse()
        return response.status, response.read()
    except ConnectionRefusedError:
        return 503, b""  # as while it loads the model
    finally:
        connection.close()


def assert_same_greedy_text(path, model, tokenizer, prompt, count, start=(), tolerance=0.02):
    """`start` is what the tokenizer puts before a text. Returns the new tokens."""
    ids = [*start, *tokenizer.encode(prompt)]
    ours = greedy(model, tokenizer, ids, count)
    if tokenizer.eot_id in ours:
        ours = ours[: ours.index(tokenizer.eot_id) + 1]
    request = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
    theirs = complete(path, request | {"n_probs": 1})
    assert theirs["tokens"] == ours
    with torch.no_grad():
        logits = model(torch.tensor([ids + ours[:-1]]))[0, len(ids) - 1 :, : tokenizer.vocab_size]
    # Loose, because llama.cpp looks GELU up in a half-precision table.
    expected = pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=tolerance)
    assert [step["logprob"] for step in theirs["completion_probabilities"]] == expected
    assert theirs["content"] == tokenizer.decode_bytes(ours).decode()
    return ours
