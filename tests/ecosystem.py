"""These helpers install other projects' packages apart from ours, and serve OpenEnv's protocol."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from websockets.sync.server import serve

from tests.functional.command import ROOT, run

_NO_TELEMETRY = {
    "ENABLE_WEB_INTERFACE": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


def uv(*words, cwd):
    if not shutil.which("uv"):
        pytest.skip("needs uv")
    run("uv", *words, "--quiet", cwd=cwd)


def python_with(folder, *packages):
    """Make a virtual environment that has these packages, and return its interpreter."""
    uv("venv", "--python", sys.executable, "venv", cwd=folder)
    uv("pip", "install", "--python", "venv", *packages, cwd=folder)
    return folder / "venv/bin/python"


@contextmanager
def real_openenv(folder):
    """Yield the address of fixtures/openenv_server.py."""
    words = [python_with(folder, "openenv==0.10.0"), "-P", ROOT / "fixtures/openenv_server.py"]
    with subprocess.Popen(words, env=os.environ | _NO_TELEMETRY, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


@contextmanager
def mock_openenv():
    """Yield the address of a server that imitates the real one's `/words`."""
    room = threading.Semaphore(2)
    schemas = {
        "action": {
            "properties": {"metadata": {"type": "object"}, "word": {"type": "string"}},
            "required": ["word"],
        },
        "observation": {"properties": {"done": {}, "reward": {}, "metadata": {}, "hint": {}}},
    }

    def answer_http(connection, request):
        if request.path == "/words/schema":
            return connection.respond(200, json.dumps(schemas))
        return None if request.path == "/words/ws" else connection.respond(404, "")

    def play(connection):
        def send(kind, **data):
            connection.send(json.dumps({"type": kind, "data": data}))

        if not room.acquire(blocking=False):
            return send("error", message="full", code="CAPACITY_REACHED", max_sessions=2)
        try:
            for message in map(json.loads, connection):
                match message:
                    case {"type": "reset", "data": {"seed": seed} as data}:
                        secret, hint = str(seed + 1), f"{data.get('prefix', 'say')} {seed}+1"
                        send(
                            "observation",
                            observation={"hint": hint, "metadata": {"secret": secret}},
                        )
                    case {"type": "step", "data": {"word": "illegal"}}:
                        send("error", message="not that word", code="EXECUTION_ERROR")
                    case {"type": "step", "data": {"word": word}}:
                        done, seen = word == secret, {"hint": f"not {word}", "metadata": {}}
                        send("observation", observation=seen, reward=done or -0.25, done=done)
                    case {"type": "state"}:
                        send("state")
                    case _:
                        return None
        finally:
            room.release()

    with serve(play, "127.0.0.1", 0, process_request=answer_http) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}"
