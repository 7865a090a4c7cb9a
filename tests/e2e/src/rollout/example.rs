//! The manual's example of a rolling deploy, behind a real HAProxy under load.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;

use brine_harness::{Server, repo_path, require};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::*;

const HAPROXY: &str = "/usr/sbin/haproxy";
const SERVERS: [(&str, &str); 4] = [("web1", "a"), ("web2", "a"), ("web3", "b"), ("web4", "b")];

/// Stops the example's servers, which outlive their minions.
struct Servers(PathBuf);

impl Drop for Servers {
    fn drop(&mut self) {
        for (id, _) in SERVERS {
            if let Ok(pid) = fs::read_to_string(self.0.join(id).join("pid")) {
                let _ = kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL);
            }
        }
    }
}

/// The status and the body, or the error.
fn get(address: SocketAddr) -> String {
    let mut answer = String::new();
    let read = TcpStream::connect(address).and_then(|mut stream| {
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut answer)
    });
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) => format!("{} {body}", &head[9..12]),
        None => format!("{read:?}"),
    }
}

/// Runs `command` while four clients send requests. Returns its outcome and their distinct answers.
fn under_load(
    address: SocketAddr,
    command: impl FnOnce() -> Outcome + Send,
) -> (Outcome, Vec<String>) {
    thread::scope(|scope| {
        let command = scope.spawn(command);
        let answers = thread::scope(|scope| {
            let client = || {
                let answers = std::iter::repeat_with(|| get(address));
                BTreeSet::from_iter(answers.take_while(|_| !command.is_finished()))
            };
            let clients = [(); 4].map(|()| scope.spawn(client));
            BTreeSet::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap()))
        });
        (command.join().unwrap(), Vec::from_iter(answers))
    })
}

#[test]
fn a_deploy_fails_no_request_and_a_bad_release_stops_at_the_canary_and_is_rolled_back() {
    require!(Path::new(HAPROXY).exists(), "HAProxy");
    let fleet = Fleet::new();
    let (example, listen) =
        (repo_path("docs/examples/rollout").canonicalize().unwrap(), fleet.free_address());
    let servers = Value::from_iter(SERVERS.map(|(id, _)| (id, json!(fleet.free_address()))));
    let site = json!({"dir": fleet.dir().join("site"), "listen": listen, "check": fleet.free_address(), "servers": servers});
    write_tree(&fleet.dir().join("pillar"), [("site.sls", json!({"site": site}).to_string())]);
    let roots = json!({
        "file_roots": {"base": [example.join("states")]},
        "pillar_roots": {"base": [fleet.dir().join("pillar"), example.join("pillar")]},
    });
    let master = fleet.master("m1", roots);
    let _balancer = fleet.minion("lb1", &[&master], json!({}));
    let web =
        |(id, rack)| fleet.minion(id, &[&master], json!({"grains": {"role": "web", "rack": rack}}));
    let (_minions, _servers) = (SERVERS.map(web), Servers(fleet.dir().join("site")));
    master.job(&["lb1", "state.apply", "lb"]);
    master.job(&["web*", "state.apply", "app", "pillar={release: 1}"]);
    let mut haproxy = Command::new(HAPROXY);
    haproxy.args(["-db", "-q", "-f"]).arg(fleet.dir().join("site/lb/haproxy.cfg"));
    let _haproxy = Server::start(haproxy, listen);
    let deploy = |pillar: &str| {
        let (outcome, answers) = under_load(listen, || {
            master.run(&["--out=json", "state.orchestrate", "deploy", pillar])
        });
        let changes = outcome.json()["data"]["m1"]["salt_|-web_|-web_|-rollout"]["changes"].take();
        (outcome, changes, answers)
    };

    let (outcome, changes, answers) = deploy("pillar={release: 2, previous: 1}");
    assert!(outcome.ok().stderr.contains("[1/1] web:   wave 2: web2, web3\n"));
    assert_eq!(changes["waves"], json!([["web1"], ["web2", "web3"], ["web4"]]));
    assert_eq!(answers, ["200 release 1", "200 release 2"]);

    let (outcome, changes, answers) = deploy("pillar={release: 3, previous: 2}");
    let outcome = outcome.fails(1, "web (salt.rollout in deploy): failed");
    assert_eq!(resume_command(&outcome)[0], "state.orchestrate_resume");
    assert!(changes["failed"]["web1"].as_str().unwrap().starts_with("the check failed: HTTP 500"));
    assert_eq!(
        [&changes["waves"], &changes["rolled_back"]],
        [&json!([["web1"]]), &json!(["web1"])]
    );
    assert_eq!(answers, ["200 release 2"]);

    // The canary is back in service, and without the rollout its clients do see a bad release.
    master.job(&["web1", "state.apply", "app", "pillar={release: 3}"]);
    assert!((0..8).any(|_| get(listen) == "500 release 3 is broken"));
}
