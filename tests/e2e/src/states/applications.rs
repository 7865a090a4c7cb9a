//! States that install and configure applications.

mod archives;
mod configuration;
mod http;
mod python;

use brine_harness::Sandbox;

use super::system::Host;

/// Serves /tmp on port 8000 of the sandbox's own loopback, and logs each path to /tmp/asked.
/// `/to/URL` redirects, `/echo` describes the request, `/late` fails twice, and `/private/PATH`
/// needs the password `me:word`.
const SERVER: &str = r#"
import http.server as web, json, os
class Handler(web.SimpleHTTPRequestHandler):
    def answer(self, status, body, headers={}):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())
    def do_GET(self):
        with open("asked", "a") as log:
            print(self.path, file=log)
        data = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        login = self.headers.get("Authorization") == "Basic bWU6d29yZA=="
        if self.path.startswith("/to/"):
            self.answer(302, "", {"Location": self.path[4:]})
        elif self.path.startswith("/echo"):
            seen = dict(method=self.command, path=self.path, data=data, login=login, token=self.headers["X-Token"])
            self.answer(200, json.dumps(seen), {"content-type": "application/json"})
        elif self.path == "/late":
            self.answer(*[(503, "starting"), (200, "ready 42")][open("asked").read().count("/late") > 2])
        elif self.path.startswith("/private/") and not login:
            self.answer(401, "no")
        else:
            self.path = self.path.removeprefix("/private")
            super().do_GET()
    do_POST = do_GET
server = web.HTTPServer(("127.0.0.1", 8000), Handler)
if os.fork() == 0:
    server.serve_forever()
"#;

fn with_server() -> Option<Host> {
    let host = Host::on(Sandbox::new())?;
    host.write("/tmp/server.py", SERVER);
    host.sh("mkdir -p /tmp/salt; cd /tmp; touch asked; python3 server.py > log 2>&1");
    Some(host)
}
