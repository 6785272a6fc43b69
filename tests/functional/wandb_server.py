"""This loopback server implements as much of wandb's API as one run needs."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return self._reply(503, {})
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received += body
        if self.path.endswith("file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            self.server.history += lines.get("content", [])
        self._reply(200, self._answer(json.loads(body)) if self.path == "/graphql" else {})

    do_PUT = do_POST

    def _answer(self, request):
        history, project = self.server.history, {"name": "tests", "entity": {"name": "team"}}
        if "upsertBucket" in request["query"]:
            name = request["variables"].get("name")
            self.server.run_ids.add(name)
            run = {"id": name, "name": name, "project": project, "historyLineCount": len(history)}
            return {"data": {"upsertBucket": {"bucket": run}}}
        if "createRunFiles" in request["query"]:
            address = f"http://127.0.0.1:{self.server.server_port}/files"
            names = request["variables"]["files"]
            files = [{"name": name, "uploadUrl": address} for name in names]
            return {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in request["query"]:
            if not history:
                return {"data": {"model": project | {"bucket": None}}}
            run = {
                "historyLineCount": len(history),
                "historyTail": json.dumps(history[-1:]),
                "summaryMetrics": history[-1],
                "eventsTail": "[]",
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "logLineCount": 0,
                "eventsLineCount": 0,
            }
            return {"data": {"model": project | {"bucket": run}}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "username": "me", "flags": "{}"}}}

    def _reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.is_down, server.history, server.run_ids, server.received = False, [], set(), b""
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
