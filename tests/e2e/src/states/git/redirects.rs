//! An https remote that redirects to http.

use serde_json::json;

use super::{commit, with_origin};

/// Serves `/tmp` over http on port 8000 and https on port 8443. The https server redirects to http
/// any path that starts with a line of `/tmp/moved`.
const SERVERS: &str = r#"
import http.server as web, os, ssl
class Redirect(web.SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(tuple(open("/tmp/moved").read().split())):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "http://127.0.0.1:8000" + self.path)
        self.send_header("Content-Length", "0")
        self.end_headers()
plain = web.HTTPServer(("127.0.0.1", 8000), web.SimpleHTTPRequestHandler)
secure = web.HTTPServer(("127.0.0.1", 8443), Redirect)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/cert", "/tmp/key")
secure.socket = context.wrap_socket(secure.socket, server_side=True)
for server in plain, secure:
    if os.fork() == 0:
        server.serve_forever()
"#;

#[test]
fn no_redirect_from_https_to_http_is_followed() {
    let Some(host) = with_origin() else { return };
    host.write("/tmp/servers.py", SERVERS);
    host.sh("cd /tmp; git clone -q origin part; git -C part update-server-info; : > moved
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
            -addext subjectAltName=IP:127.0.0.1 -out cert -keyout key
        git config --global http.sslCAInfo /tmp/cert; python3 servers.py > log 2>&1");
    commit(
        &host,
        "git submodule add -q http://127.0.0.1:8000/part/.git plain
        git submodule add -q https://127.0.0.1:8443/part/.git secure",
    );
    host.sh("git -C /tmp/origin update-server-info; echo /origin > /tmp/moved");
    let url = "https://127.0.0.1:8443/origin/.git";
    let state = format!("git.latest name: '{url}', target: /srv/app, submodules: true");
    let refusal = "Protocol";
    host.assert_all_fail(&[(&state, refusal)]);
    host.call(&["git.clone", "/srv/app", url]).fails(1, refusal);

    host.write("/tmp/moved", "/part");
    host.assert_fails(&state, refusal);
    host.sh("[ -e /srv/app/plain/file ]; [ ! -e /srv/app/secure/file ]; : > /tmp/moved");
    host.assert_converges(&state, json!({"submodules": ["secure"]}), "[ -e /srv/app/secure/file ]");

    host.write("/tmp/moved", "/origin");
    host.call(&["git.fetch", "/srv/app"]).fails(1, refusal);
    host.sh("git config --global url.http://127.0.0.1:8000/.insteadOf https://127.0.0.1:8443/");
    host.assert_unchanged(&state);
}
