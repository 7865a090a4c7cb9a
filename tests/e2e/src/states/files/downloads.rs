//! Redirects, secrets in URLs, and interrupted downloads.

use std::io::{ErrorKind, Read};
use std::net::TcpListener;
use std::process::Command;

use brine_harness::{Server, spawn_tied, wait_for, wait_until};

use super::Host;

/// `/to/URL` redirects, and each request is logged with whether it had a password.
const SERVER: &str = r#"
import http.server, ssl, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with open("asked", "a") as log:
            print(sys.argv[3], self.path[:4], "Authorization" in self.headers, file=log)
        target = self.path.partition("/to/")[2]
        status = 302 if target else {"/file": 200, "/choice": 300}.get(self.path, 404)
        self.send_response(status)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        self.wfile.write(b"content\n" if status == 200 else b"a longer page about something else\n")
server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
if sys.argv[3] == "https":
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("certificate", "key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"#;

fn serve(host: &Host, scheme: &str) -> Server {
    let (address, mut python) = (host.0.fleet.free_address(), Command::new("python3"));
    python.args(["-c", SERVER, &address.ip().to_string(), &address.port().to_string(), scheme]);
    python.current_dir(&host.0.root).stderr(std::process::Stdio::null());
    Server::start(python, address)
}

fn state(url: &str) -> [String; 1] {
    [format!("managed: [name: '@/f', source: '{url}', skip_verify: True, verify_ssl: False]")]
}

#[test]
fn no_redirect_leads_from_https_to_http_or_takes_a_password_elsewhere() {
    let host = Host::new(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
         -keyout key -out certificate",
    );
    let servers = [serve(&host, "http"), serve(&host, "https")];
    let [plain, secure] = [0, 1].map(|n| servers[n].address);
    for (url, asked, is_followed) in [
        (format!("https://{secure}/to/http://{plain}/file"), "https /to/ False\n", false),
        (
            format!("http://{plain}/to/https://{secure}/to/HTTP://{plain}/file"),
            "http /to/ False\nhttps /to/ False\n",
            false,
        ),
        (
            format!("http://{plain}/to/file://{}/key", host.0.root.display()),
            "http /to/ False\n",
            false,
        ),
        (
            format!("http://me:word@{plain}/to/https://{secure}/file"),
            "http /to/ True\nhttps /fil False\n",
            true,
        ),
        (
            format!("https://me:word@{secure}/to/https://{secure}/to//file"),
            "https /to/ True\nhttps /to/ True\nhttps /fil True\n",
            true,
        ),
    ] {
        let result = host.apply(&state(&url), "").remove(0);
        let is_refused = result["comment"].as_str().unwrap().contains("is not followed");
        assert!(result["result"] == is_followed && is_refused != is_followed, "{url}: {result:#}");
        assert_eq!(host.0.read("f").as_deref(), is_followed.then_some("content\n"));
        assert_eq!(host.sh("cat asked; rm -f asked f"), asked, "{url}");
    }
    let result = host.apply(&state(&format!("http://{plain}/choice")), "").remove(0);
    assert!(result["comment"].as_str().unwrap().contains("status 300"), "{result:#}");
}

#[test]
fn no_error_or_log_shows_a_password_or_a_token() {
    let host = Host::new("");
    let server = serve(&host, "http");
    let address = server.address;
    for url in [
        format!("http://me:hunter2@{address}/gone?token=hunter2"),
        format!("http://{address}/gone#hunter2"),
        format!("http://{address}?a=b/c@d&token=hunter2"),
        format!("http://me:hunter2/hunter2@{address}/gone"),
        format!("ftp://{address}/gone?token=hunter2"),
    ] {
        let sls = format!(
            "f: {{file.managed: [name: @ROOT@/f, source: '{url}', skip_verify: True]}}
h: {{file.managed: [name: @ROOT@/f, source: salt://t.j2, source_hash: '{url}']}}
c: {{file.copy: [name: @ROOT@/f, source: '{url}']}}
s: {{cmd.script: [source: '{url}', cwd: /absent]}}
p: {{pkg.installed: [sources: [brine-absent: '{url}'], test: True]}}"
        );
        let outcome = host
            .0
            .apply(&sls, &["--log-level=trace"])
            .assert_summary("f:failed h:failed c:failed s:failed p:failed")
            .outcome;
        assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:#?}");
        for function in ["cmd.script", "cp.cache_file", "cp.get_file_str", "cp.get_url"] {
            let outcome = host.0.call(&[function, &url]).fails(1, "://");
            assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:#?}");
        }
    }
}

#[test]
fn a_download_ends_when_its_caller_is_killed() {
    let host = Host::new("");
    let listener = TcpListener::bind(host.0.fleet.free_address()).unwrap();
    listener.set_nonblocking(true).unwrap();
    host.write_states(&state(&format!("http://{}/file", listener.local_addr().unwrap())));
    let mut command = host.0.minion.command("brine-call");
    command.args(["--local", "state.apply", "s"]);
    let mut call = spawn_tied(command);
    let (mut stream, _) = wait_for("the request", || listener.accept().ok());
    stream.set_nonblocking(true).unwrap();
    call.kill().unwrap();
    call.wait().unwrap();
    wait_until("curl to hang up", || match stream.read(&mut [0; 1024]) {
        Ok(bytes) => bytes == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    });
}
