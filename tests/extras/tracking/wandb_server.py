"""A stand-in for W&B's server on loopback, with what the real client needs to send and resume runs.

It follows what the client expects: a history is a file of lines, and each upload says at which line it starts.
"""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.bodies, self.refuses_history = {}, [], False

    def handle_error(self, request, address):
        """Clients are killed in mid-request."""

    def graphql(self, operation, variables):
        if operation == "RunResumeStatus":
            run = self.runs.get(variables["name"])
            return {"model": {"id": "p", "name": variables["project"], "bucket": run and _resume_status(run)}}
        if operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, {"name": name, "history": [], "summary": {}})
            run |= {key: value for key, value in variables.items() if value is not None}
            project = {"id": "p", "name": run["project"], "entity": {"id": "e", "name": "someone"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {}

    def stream(self, run, body):
        for name, chunk in body.get("files", {}).items():
            rows, start = list(map(json.loads, chunk["content"])), chunk["offset"]
            if name == "wandb-history.jsonl":
                run["history"][start : start + len(rows)] = rows
            elif name == "wandb-summary.json":
                run["summary"] = rows[-1]
        run |= {"exitcode": body["exitcode"]} if "exitcode" in body else {}


def _resume_status(run):
    return {
        "id": run["name"],
        "name": run["name"],
        "config": run["config"],
        "wandbConfig": json.dumps({"t": {}}),
        "summaryMetrics": json.dumps(run["summary"]),
        "historyLineCount": len(run["history"]),
        "historyTail": json.dumps(list(map(json.dumps, run["history"][-1:]))),
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "logLineCount": 0,
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.body()
        if self.path == "/graphql":
            request = json.loads(body)
            self.reply({"data": server.graphql(request.get("operationName"), request.get("variables"))})
        elif self.path.endswith("/file_stream") and not server.refuses_history:
            server.stream(server.runs[self.path.split("/")[-2]], json.loads(body))
            self.reply({})
        else:
            self.reply({}, 400)

    def do_PUT(self):
        self.body()
        self.reply({})

    def body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.bodies.append(body)
        return body

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
