"""The part of Vault's HTTP API that a pillar uses. Usage: vault_mock.py HOST PORT

A token lists its policies. A policy `saltstack/NAME` can read `secret/NAME` and `secret/shared`.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MASTER_TOKEN = "hvs.master"


class Vault(BaseHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        """The test's output stays clean."""

    def reply(self, status: int, body: object) -> None:
        text = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/auth/token/create" and self.headers["X-Vault-Token"] == MASTER_TOKEN:
            self.reply(200, {"auth": {"client_token": ",".join(request["policies"])}})
        else:
            self.reply(403, {"errors": ["permission denied"]})

    def do_GET(self) -> None:
        token, name = self.headers["X-Vault-Token"], self.path.rpartition("/")[2]
        may_read = (
            token == MASTER_TOKEN or name == "shared" or f"saltstack/{name}" in token.split(",")
        )
        if name == "lookup-self":
            lease = {"ttl": 0, "creation_time": 0, "num_uses": 0, "renewable": False}
            self.reply(200, {"data": {"id": token, "accessor": "a", **lease}})
        elif self.path.startswith("/v1/sys/internal/ui/mounts/"):
            self.reply(
                200, {"data": {"path": "secret/", "type": "kv", "options": {"version": "1"}}}
            )
        elif may_read:
            self.reply(200, {"data": {name: f"secret of {name}"}})
        else:
            self.reply(403, {"errors": ["permission denied"]})


ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Vault).serve_forever()
