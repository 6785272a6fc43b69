"""This is a stand-in for a judge: an OpenAI-compatible server on the loopback address."""

import json
import threading
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def case(self):
        """This is the data that the judge was asked to grade."""
        return json.loads(self.body["messages"][-1]["content"])


class Response(NamedTuple):
    status: int
    body: dict
    headers: dict = {}


def completion(verdict, finish_reason="stop"):
    message = {"role": "assistant", "content": verdict}
    return Response(200, {"choices": [{"message": message, "finish_reason": finish_reason}]})


@dataclass
class JudgeServer:
    respond: Callable
    """This turns a `Request` into a `Response`, or into the text of a verdict."""
    base_url: str = ""
    requests: list = field(default_factory=list)


@contextmanager
def judge_server(respond):
    judge = JudgeServer(respond)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.path, headers, body)
            judge.requests.append(request)
            response = judge.respond(request)
            if not isinstance(response, Response):
                response = completion(response)
            self.send_response(response.status)
            for name, value in {"Content-Type": "application/json", **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(response.body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        judge.base_url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield judge
        finally:
            server.shutdown()
