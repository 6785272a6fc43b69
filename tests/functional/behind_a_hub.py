"""`behind_a_hub MODEL_FOLDER COMMAND...` runs a command beside a hub that has only that model.

It must be started in a new network namespace, which has no route out.
"""

import fcntl
import hashlib
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT = 8099
_COMMIT = "0" * 40
_SET_FLAGS, _UP = 0x8914, 1


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files = {path.name: path.read_bytes() for path in Path(sys.argv[1]).iterdir()}
        path = self.path.partition("?")[0]
        if "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
        elif "/tree/" in path:
            listing = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(files[name]),
                    "oid": hashlib.sha1(files[name]).hexdigest(),
                }
                for name in files
            ]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "tiny/model", "sha": _COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", _COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH14x", b"lo", _UP))
    server = ThreadingHTTPServer(("127.0.0.1", PORT), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{PORT}", "HF_HOME": str(Path("hub").absolute())}
    # The run must be quiet on its own, with no help from the variables that tests inherit.
    inherited = ("HF_", "RAY_", "VLLM_", "WANDB_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    sys.exit(subprocess.run(sys.argv[2:], env=own | hub).returncode)
