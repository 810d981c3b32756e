"""As much of W&B's server as the real SDK needs, on loopback. It takes no tables."""

import gzip
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refusals = {}  # a GraphQL operation, or "file_stream" -> the status that it gets
        # A GraphQL operation -> a function from its variables to its data
        self.answers = {"UpsertBucket": self.upsert, "CreateRunFiles": self.upload_urls}
        self.runs, self.history = {}, {}  # by the run's id

    def losses(self, run_id):
        return [(r["step"], r["train/loss"]) for r in self.history[run_id] if "train/loss" in r]

    def upload_urls(self, variables):
        files = [{"name": n, "uploadUrl": f"{self.url}/file"} for n in variables["files"]]
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}

    def upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        self.runs.setdefault(run_id, {}).update({k: v for k, v in variables.items() if v})
        project = {"name": "headlab", "entity": {"name": "team"}}
        return {"upsertBucket": {"bucket": {"id": run_id, "name": run_id, "project": project}}}

    def stream(self, run_id, files):
        lines = files.get("wandb-history.jsonl", {}).get("content", [])
        self.history.setdefault(run_id, []).extend(map(json.loads, lines))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        *parents, operation = self.path.split("/")
        request = json.loads(body) if operation in ("graphql", "file_stream") else {}
        if operation == "graphql":
            operation = re.search(r"(?:query|mutation) *(\w*)", request["query"])[1]
        status, reply = self.server.refusals.get(operation, 200), {}
        if status != 200:
            reply = {"errors": [{"message": f"{operation} is refused"}]}
        elif operation == "file_stream":
            self.server.stream(parents[-1], request.get("files", {}))
        else:
            answer = self.server.answers.get(operation, lambda _: {})
            reply = {"data": answer(request.get("variables") or {})}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
