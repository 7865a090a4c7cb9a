//! The `url` source, against loopback servers that page as NetBox and GitHub do.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use brine_harness::{Fleet, Master, Outcome, Server, repo_path, require};
use serde_json::{Value, json};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

struct Request {
    target: String,
    head: String,
    time: Instant,
}

#[derive(Default)]
struct State {
    /// The answers to each path and query, in order. The last one repeats.
    answers: BTreeMap<String, Vec<Vec<u8>>>,
    requests: Vec<Request>,
}

struct Api {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Api {
    fn start(fleet: &Fleet) -> Self {
        let api = Self { address: fleet.free_address(), state: Arc::default() };
        let (listener, state) = (TcpListener::bind(api.address).unwrap(), api.state.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|it| !it.is_empty())).join("\n");
                let target = head.split(' ').nth(1).unwrap_or_default().to_owned();
                let mut state = state.lock().unwrap();
                let reply = match state.answers.get_mut(&target) {
                    Some(all) if all.len() > 1 => all.remove(0),
                    Some(all) => all[0].clone(),
                    None => answer(404, "", ""),
                };
                state.requests.push(Request { target, head, time: Instant::now() });
                let _ = stream.write_all(&reply);
            }
        });
        api
    }

    fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.address)
    }

    fn set<const N: usize>(&self, target: &str, answers: [Vec<u8>; N]) {
        self.state.lock().unwrap().answers.insert(target.into(), answers.into());
    }

    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

/// Each of `headers` ends with a newline.
fn answer(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let length = body.as_ref().len();
    let head = format!("HTTP/1.1 {status} X\n{headers}Content-Length: {length}\n\n");
    [head.replace('\n', "\r\n").as_bytes(), body.as_ref()].concat()
}

fn devices(names: &[&str], next: Value) -> Vec<u8> {
    let results =
        Vec::from_iter(names.iter().map(|it| json!({"name": it, "site": {"slug": "oslo"}})));
    let page = json!({"count": 5, "next": next, "previous": null, "results": results});
    answer(200, "Content-Type: application/json\n", page.to_string())
}

fn gzip(fleet: &Fleet, text: &str) -> Vec<u8> {
    Command::new("gzip").arg("-c").arg(fleet.write("plain", text)).output().unwrap().stdout
}

fn ids(master: &Master, rtype: &str) -> Vec<String> {
    let mut ids = master.preview(&["-C", &format!("T@{rtype}")]);
    ids.sort();
    ids
}

/// The manual's source for a type, with another URL and token.
fn recipe(rtype: &str, url: String, token: &Path) -> Value {
    let page = std::fs::read_to_string(repo_path("docs/guide/sources.md")).unwrap();
    let mut blocks = page.split("```").filter_map(|block| block.strip_prefix("yaml"));
    let block = blocks.find(|block| block.contains(&format!("\n  {rtype}:\n    url:"))).unwrap();
    let mut source =
        json!(brine_runtime::yaml::load(block).unwrap())["resource_sources"][rtype].take();
    source["url"] = url.into();
    source["headers"]["Authorization"]["file"] = json!(token);
    source
}

fn refresh(master: &Master) -> Outcome {
    master.run(&["resource.refresh", "minion=edge"])
}

#[test]
fn netbox_pages_are_read_with_a_token_and_a_bad_page_keeps_the_inventory() {
    let fleet = Fleet::new();
    let (api, other) = (Api::start(&fleet), Api::start(&fleet));
    let (first, second, third) = ("/api/devices/", "/api/devices/?offset=2", "/api/last");
    api.set(first, [devices(&["a", "b"], api.url(second).into())]);
    api.set(second, [devices(&["c", "d"], "../last".into())]);
    api.set(third, [devices(&["e"], Value::Null)]);
    other.set("/page", [devices(&["public"], Value::Null)]);
    let token = fleet.write("token", format!("\u{feff}Token {TOKEN}\r\n"));
    let mut source = recipe("device", api.url(first), &token);
    source["headers"]["X-Version"] = 2.into();
    let master = fleet.master("m1", json!({}));
    let settings = json!({"resource_sources": {"device": source}, "log_level": "trace"});
    let minion = fleet.minion("edge", &[&master], settings);
    master.wait_for_count(json!({"device": 5}));
    let requests = api.take_requests();
    assert_eq!(Vec::from_iter(requests.iter().map(|it| &*it.target)), [first, second, third]);
    let headers = format!("Authorization: Token {TOKEN}\nX-Version: 2\n");
    assert!(requests.iter().all(|it| it.head.contains(&headers)), "{}", requests[0].head);

    let whole = devices(&["x"], Value::Null);
    let packed = gzip(&fleet, r#"{"results": [{"name": "x"}]}"#);
    let echo = format!(r#"{{"results": [{{"Token {TOKEN}": 1}}]}}"#);
    let elsewhere = format!("Location: {}\n", other.url("/page"));
    for (page, why) in [
        (answer(401, "", ""), "page 2: the server answered with the status 401"),
        (answer(500, "", ""), "page 2: the server answered with the status 500"),
        (answer(429, "Retry-After: 86400\n", ""), "status 429 (too many requests)"),
        (answer(200, "", "\n<!DOCTYPE html>\n<form>"), "page 2: it is HTML or XML"),
        (answer(200, "", "Please sign in"), "page 2: "),
        (answer(200, "", ""), "page 2: it is empty"),
        (answer(200, "", r#"{"detail": "Try later"}"#), "page 2: "),
        (answer(200, "", r#"{"results": [{"name": "x"}"#), "page 2: "),
        (answer(200, "", echo), "****"),
        (whole[..whole.len() - 9].to_vec(), "page 2: curl failed: it exited with status 18"),
        (answer(200, "Content-Encoding: gzip\n", &packed[..packed.len() - 4]), "page 2: "),
        (devices(&["x"], first.into()), "page 2: it leads back to page 1"),
        (devices(&["x"], 3.into()), "`next` must give"),
        (devices(&["x"], "file:///dev/null".into()), "not an http or https URL"),
        (devices(&["x"], other.url("/page").into()), "another origin"),
        (answer(302, &elsewhere, ""), "another origin"),
        (answer(302, "Location: ?offset=2\n", ""), "redirects more than 10 times"),
    ] {
        api.set(second, [page]);
        refresh(&master).fails(1, why);
        assert_eq!(ids(&master, "device"), ["a", "b", "c", "d", "e"], "{why}");
    }
    let strayed = other.take_requests();
    let is_bare = |it: &Request| !it.head.contains(TOKEN) && !it.head.contains("X-Version");
    assert!(!strayed.is_empty() && strayed.iter().all(is_bare));

    api.set(second, [devices(&["x"], "".into())]);
    fleet.write("token", "Token one\nToken two\n");
    refresh(&master).fails(1, "token of the header Authorization: it must have one line");
    fleet.write("token", "Token rotated");
    refresh(&master).ok();
    assert_eq!(ids(&master, "device"), ["a", "b", "x"]);
    assert!(api.take_requests().last().unwrap().head.contains("Authorization: Token rotated\n"));
    let settings = minion.answer(&["config.get", "resource_sources"]);
    let seen = format!("{settings} {:?} {} {}", master.events("*"), minion.log(), master.log());
    assert!(seen.contains("status 401") && !seen.contains(&TOKEN[..12]));
}

#[test]
fn github_pages_are_read_by_their_links_after_the_waits_that_the_server_asks_for() {
    let fleet = Fleet::new();
    let api = Api::start(&fleet);
    let link = |target: &str| {
        format!("Link: </x>; title=\"a, b; rel=next\"; rel=last, <{target}>; rel=\"next\"\n")
    };
    api.set("/repos", [answer(301, "Location: /orgs/1/repos\n", "")]);
    api.set("/orgs/1/repos", [answer(200, &link("repos?page=2&of=a,b"), r#"[{"name": "a"}]"#)]);
    let date = "Date: Sun, 06 Nov 1994 08:49:37 GMT\nRetry-After: Sun, 06 Nov 1994 08:49:39 GMT\n";
    let compressed = format!("Content-Encoding: gzip\n{}", link("?page=3"));
    let page = answer(200, &compressed, gzip(&fleet, r#"[{"name": "b"}]"#));
    let broken = page[..page.len() - 1].to_vec();
    let limits = [answer(403, "Retry-After: 1\n", ""), answer(503, date, ""), broken, page];
    api.set("/orgs/1/repos?page=2&of=a,b", limits);
    api.set("/orgs/1/repos?page=3", [answer(200, "Link: </repos>; rel=\"first\"\n", "[]")]);
    let source = recipe("repo", api.url("/repos"), &fleet.write("token", TOKEN));
    let master = fleet.master("m1", json!({}));
    let _minion = fleet.minion("edge", &[&master], json!({"resource_sources": {"repo": source}}));
    master.wait_for_count(json!({"repo": 2}));
    let requests = api.take_requests();
    assert_eq!(requests.len(), 7);
    assert!(requests.iter().all(|it| it.head.contains(&format!("Bearer {TOKEN}\n"))));
    let waited = |n: usize| requests[n + 1].time - requests[n].time;
    assert!(waited(2) >= Duration::from_secs(1) && waited(3) >= Duration::from_secs(2));
}

/// Reads a source without a daemon.
fn read(fleet: &Fleet, source: Value) -> Outcome {
    let minion = fleet.prepare_minion("edge", &[], json!({"resource_sources": {"vm": source}}));
    minion.call(&["--local", "-r", "--tgt=T@vm", "--tgt-type=compound", "--out=json", "test.ping"])
}

#[test]
fn tables_json_lines_credentials_and_wrong_settings() {
    let fleet = Fleet::new();
    let (api, store) = (Api::start(&fleet), Api::start(&fleet));
    let both = json!({"local": {"a": true, "b": true}});
    api.set(
        "/tsv",
        [answer(200, "Content-Type: text/tab-separated-values\n", "id\tn\na\t1,2\nb\t3")],
    );
    api.set("/a%20b.jsonl.gz", [answer(200, "", gzip(&fleet, "{\"id\":\"a\"}\n{\"id\":\"b\"}\n"))]);
    api.set("/export?key=hunter2", [answer(307, &format!("Location: {}\n", store.url("/s")), "")]);
    store.set("/s", [answer(200, "Content-Type: text/csv\n", "\u{feff}id;n\r\na;1\r\nb;2\r\n")]);
    for target in ["/tsv", "/a b.jsonl.gz"] {
        assert_eq!(read(&fleet, json!({"url": api.url(target)})).ok().json(), both);
    }
    let login = json!({"url": format!("http://me:hunter2@{}/export?key=hunter2", api.address)});
    assert_eq!(read(&fleet, login.clone()).ok().json(), both);
    assert!(api.take_requests().last().unwrap().head.contains("Basic bWU6aHVudGVyMg=="));
    assert!(!store.take_requests()[0].head.contains("Authorization"));
    store.set("/s", [answer(403, "", "")]);
    let refused = read(&fleet, login).fails(1, "dropped the headers and the credentials");
    assert!(!format!("{refused:?}").contains("hunter2"));

    // A next page is never left out silently.
    api.set("/paged", [devices(&["a"], store.url("/more").into())]);
    store.set("/more", [devices(&["b"], Value::Null)]);
    let mut paged = json!({"url": api.url("/paged"), "select": ".results[]", "id_field": "name"});
    read(&fleet, paged.clone()).fails(1, "next: '.next'");
    paged["next"] = ".nxet".into();
    read(&fleet, paged.clone()).fails(1, "next: '.next'");
    paged["next"] = ".next".into();
    assert_eq!(read(&fleet, paged.clone()).ok().json(), both);
    api.set(
        "/paged",
        [answer(200, "", r#"{"results": [{"name": "a"}, {"name": "b"}], "cursor": "1 2"}"#)],
    );
    api.set("/paged?cursor=1%202", [devices(&[], Value::Null)]);
    paged["select"] = ".results[] | select(.name)".into();
    paged["next"] = r#"if .cursor then "?cursor=\(.cursor | @uri)" else null end"#.into();
    assert_eq!(read(&fleet, paged).ok().json(), both);
    assert_eq!(api.take_requests().last().unwrap().target, "/paged?cursor=1%202");

    let silent = TcpListener::bind(fleet.free_address()).unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    for (source, why) in [
        (json!({"url": url, "timeout": 0.3}), "stopped after 0.3 s"),
        (json!({"url": url, "headers": {"A": {"file": "none"}}}), "it does not exist"),
        (json!({"url": url, "headers": {"A": "b\nC: d"}}), "vm.headers: a header's value"),
        (json!({"url": url, "headers": {"@a": "b"}}), "vm.headers: a header's name"),
        (json!({"url": api.url("/a%20b.jsonl.gz"), "next": ".["}), "page 1: `next`: "),
        (json!({"url": url, "file": "a"}), "vm.url: "),
        (json!({"url": "file:///dev/null"}), "vm.url: it is not an http or https URL"),
        (json!({"file": "a", "next": ".next"}), "vm.next: this source has no url"),
        (json!({"builtin": "users", "id_field": "uid"}), "vm.id_field: "),
        (json!({"builtin": "users", "per_host": false}), "vm.per_host: "),
        (json!({"builtin": "disks"}), "packages"),
    ] {
        let outcome = read(&fleet, source);
        assert!(outcome.code != 0 && outcome.stderr.contains(why), "{why}: {outcome:?}");
    }
}

#[test]
fn a_private_certificate_needs_its_ca_file() {
    require!(Command::new("openssl").arg("version").output().is_ok(), "openssl");
    let fleet = Fleet::new();
    let address = fleet.free_address();
    let openssl = |arguments: &str| {
        let mut command = Command::new("openssl");
        command.current_dir(fleet.dir()).args(arguments.split_whitespace());
        command
    };
    Outcome::of(&mut openssl(&format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key \
         -out ca.pem -addext subjectAltName=IP:{}",
        address.ip()
    )))
    .ok();
    fleet.write("vms", answer(200, "", "id\na\nb\n"));
    fleet.write("down", answer(302, &format!("Location: http://{address}/vms\n"), ""));
    let mut server = openssl(&format!("s_server -HTTP -cert ca.pem -key key -accept {address}"));
    server.stdout(Stdio::null()).stderr(Stdio::null());
    let _server = Server::start(server, address);
    let (url, ca_file) = (|name| format!("https://{address}/{name}"), fleet.dir().join("ca.pem"));
    read(&fleet, json!({"url": url("vms")})).fails(1, "certificate");
    let trusted = read(&fleet, json!({"url": url("vms"), "ca_file": ca_file}));
    assert_eq!(trusted.ok().json(), json!({"local": {"a": true, "b": true}}));
    read(&fleet, json!({"url": url("down"), "ca_file": ca_file})).fails(1, "from https to http");
}
