//! The API's settings, certificate and bounds.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use brine_harness::{Api, Fleet, Outcome, wait_until};
use serde_json::json;

use super::master;

#[test]
fn the_master_makes_a_certificate_that_curl_verifies_and_reloads_it() {
    let fleet = Fleet::new();
    let address = fleet.free_address();
    let options = json!({"host": address.ip(), "port": address.port(), "thread_pool": 100});
    let mut master = fleet.master("m1", json!({"rest_cherrypy": options}));
    let certificate = master.pki_dir().join("api.crt");
    let curl = || {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(&certificate);
        Outcome::of(curl.arg(format!("https://{address}/")))
    };
    let fingerprint = master.answer(&["status"])["api"]["fingerprint"].take();
    let digits = fingerprint.as_str().unwrap();
    let mut openssl = Command::new("openssl");
    openssl.args(["x509", "-noout", "-fingerprint", "-sha256", "-in"]).arg(&certificate);
    assert!(
        Outcome::of(&mut openssl).ok().stdout.contains(digits) && master.log().contains(digits)
    );
    master.restart();
    assert_eq!(master.answer(&["status"])["api"]["fingerprint"], fingerprint);
    assert_eq!(curl().ok().json()["return"], "Welcome");

    let other = fleet.master("m2", json!({"api": {"host": address.ip(), "port": 0}}));
    let replace = |name: &str| {
        std::fs::copy(other.pki_dir().join(name), master.pki_dir().join(name)).unwrap();
        master.reload();
    };
    replace("api.crt");
    master.wait_for_log("the API keeps its certificate");
    assert_eq!(curl().code, 60, "it still presents the first");
    replace("api.key");
    curl().ok();
    assert_ne!(master.answer(&["status"])["api"]["fingerprint"], fingerprint);

    for (settings, error) in [
        (json!({"api": {"prot": 1}}), "api.prot: the API has no such option"),
        (json!({"rest_cherrypy": {"api_acl": {"users": {}}}}), "see authorized_ips"),
        (json!({"api": {"ssl_crt": "absent.crt"}}), "the master makes its own"),
        (json!({"api": {}, "rest_tornado": {}}), "a master has one API"),
        (json!({"api": {"static_path": "/login"}}), "another route has this path"),
        (json!({"api": {"authorized_ips": ["web1"]}}), "no address or network"),
        (json!({"netapi_enable_clients": ["locl"]}), "netapi_enable_clients"),
    ] {
        let master = fleet.prepare_master("m3", settings);
        let outcome = master.client("brine-master", &["--check-config"]);
        assert!(outcome.code != 0 && outcome.stderr.contains(error), "{error}: {outcome:?}");
    }
}

#[test]
fn strangers_meet_bounds_and_displace_no_user() {
    let fleet = Fleet::new();
    let master = master(&fleet, json!({"api": {"max_request_body_size": 100_000}}));
    let stranger = Api::of(&master);
    let admin = stranger.login("admin");
    let mut events = admin.stream("/events");
    let send = |request: &[u8]| {
        let mut stream = TcpStream::connect(stranger.address).unwrap();
        stream.write_all(request).unwrap();
        stream
    };
    let status = |mut stream: TcpStream| {
        let mut line = [0; 12];
        stream.read_exact(&mut line).unwrap();
        String::from_utf8_lossy(&line[9..]).into_owned()
    };

    assert_eq!(status(send(b"POST /run HTTP/1.1\r\nContent-Length: 100001\r\n\r\n")), "413");
    let chunk = format!("20000\r\n{}\r\n", "x".repeat(0x20000));
    let chunked = format!("POST /run HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{chunk}");
    assert_eq!(status(send(chunked.as_bytes())), "413");
    assert_eq!(stranger.with_header("X-Long", &"x".repeat(40_000)).get("/").status, 431);
    assert_eq!(stranger.request("POST", "/run", "[".repeat(10_000).as_bytes()).status, 400);

    // Unfinished bodies use up their address's budget, but not a user's.
    let unfinished =
        format!("POST /run HTTP/1.1\r\nContent-Length: 99999\r\n\r\n{}", " ".repeat(99_000));
    let padded = format!(r#"{{"client": "runner", "fun": "status"}}{}"#, " ".repeat(20_000));
    let mut uploads = Vec::new();
    wait_until("the budget to be spent", || {
        uploads.push(send(unfinished.as_bytes()));
        stranger.request("POST", "/run", padded.as_bytes()).status == 429
    });
    admin.request("POST", "/run", padded.as_bytes()).ok();

    brine_runtime::daemon::raise_open_file_limit().unwrap();
    let mut idle = Vec::from_iter((0..1100).map(|_| send(b"GET / HT")));
    assert!(!matches!(idle[0].read(&mut [0]), Ok(1)), "the oldest is closed without an answer");
    let _minion = fleet.minion("web1", &[&master], json!({}));
    assert_eq!(
        stranger.login("junior").call(super::local("web1", "test.ping")).returned()["web1"],
        true
    );
    let mut tags =
        std::iter::from_fn(|| events.next_event()).map(|event| event.data["tag"].to_string());
    assert!(tags.any(|tag| tag.contains("/ret/web1")), "the stream was displaced");
}
