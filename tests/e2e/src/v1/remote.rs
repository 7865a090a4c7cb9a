//! The clients on another host, with a URL and a token.

use std::process::{Command, Stdio};

use brine_harness::{Outcome, program};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::*;

#[test]
fn the_clients_work_over_tls_as_they_do_on_the_socket() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({"api": {"disable_ssl": false}}));
    let _minions = ["db1", "web1"].map(|id| fleet.minion(id, &[&master], json!({})));
    let url = format!("https://{}", Api::of(&master).address);
    let log = master.wait_for_log("fingerprint is ");
    let fingerprint = &log.split_once("fingerprint is ").unwrap().1[..95];
    let create = |name: &str, perms: &str| {
        let created = master.answer(&["token.create", name, &format!("perms={perms}")]);
        created.as_str().or(created["token"].as_str()).unwrap().to_owned()
    };
    let token = create("laptop", "['.*', '@runner', '@wheel', '@jobs']");
    let remote = |name: &str, arguments: &[&str]| {
        let mut command = Command::new(program(name));
        // The directory has no settings, so it cannot lead to the socket.
        command.arg("-c").arg(fleet.dir()).args(["--url", &url]).args(arguments);
        command.env_clear().env("BRINE_TOKEN", &token).env("BRINE_FINGERPRINT", fingerprint);
        command
    };

    let file = fleet.write("sent", "x".repeat(3 << 20)).display().to_string();
    let commands: &[(&str, &[&str])] = &[
        ("brine", &["--static", "*", "test.ping"]),
        ("brine", &["--static", "-b1", "--summary", "*", "test.arg", "007", "k={80: 1e3}"]),
        ("brine", &["web1", "cmd.run", "exit 3"]),
        ("brine", &["-L", "web1,absent", "test.ping"]),
        ("brine", &["nobody", "test.ping"]),
        ("brine", &["-C", "a and", "test.ping"]),
        ("brine", &["--preview-target", "*"]),
        ("brine-run", &["resource.query", "SELECT id FROM minion ORDER BY 1"]),
        ("brine-run", &["--out=yaml", "manage.up"]),
        ("brine-run", &["-d", "resource."]),
        ("brine-run", &["no.such"]),
        ("brine-key", &["-F"]),
        ("brine-cp", &["web1", &file, &format!("{file}.copy")]),
    ];
    for (name, arguments) in commands {
        let [there, here] =
            [Outcome::of(&mut remote(name, arguments)), master.client(name, arguments)].map(|it| {
                (it.code, it.stdout, it.stderr.replace(|c: char| c.is_ascii_digit(), ""))
            });
        assert_eq!(there, here, "{name} {arguments:?}");
    }

    let (gate, notes) = (fleet.dir().join("gate"), fleet.write("notes", ""));
    let (shown_gate, shown_notes) = (gate.display(), notes.display());
    let wait = format!(
        "echo >>{shown_notes}; while [ -e {shown_notes} -a ! -e {shown_gate} ]; do sleep 0.02; done"
    );
    let mut batch = remote("brine", &["-b1", "*", "cmd.run", &wait]);
    let batch = batch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the first target", || !std::fs::read(&notes).unwrap().is_empty());
    kill(Pid::from_raw(batch.id() as i32), Signal::SIGINT).unwrap();
    Outcome::from(batch.wait_with_output().unwrap()).fails(130, "cancelled on the 1 target");
    fleet.write("gate", "");

    let ping = |flags: &[&str]| remote("brine", &[flags, &["web1", "test.ping"]].concat());
    let limited = create("ci", "[{'web*': ['test.ping']}]");
    let saved = fleet.write("token", format!("\u{feff}{limited}\r\n")).display().to_string();
    let authority = master.pki_dir().join("api.crt").display().to_string();
    Outcome::of(&mut ping(&["--token-file", &saved, "--ca-file", &authority])).ok();
    Outcome::of(&mut remote("brine", &["--token-file", &saved, "db1", "test.ping"]))
        .fails(1, "rule");
    assert_eq!(master.answer(&["jobs.list_jobs", "user=token:ci"]).as_object().unwrap().len(), 1);

    let wrong = "0".repeat(64);
    let refused =
        Outcome::of(ping(&[]).env("BRINE_TOKEN", &wrong)).fails(1, "did not accept the token");
    assert!(!refused.stderr.contains(&wrong));
    Outcome::of(&mut ping(&["--fingerprint", &wrong])).fails(1, "another fingerprint");
    Outcome::of(ping(&[]).env_remove("BRINE_FINGERPRINT")).fails(1, "no trusted authority");
    Outcome::of(ping(&[]).env_remove("BRINE_TOKEN")).fails(2, "needs a token");

    let mut events = remote("brine-run", &["state.event", "since=0"]);
    let mut events = events.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    events.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    master.run(&["token.revoke", "laptop"]).ok();
    Outcome::from(events.wait_with_output().unwrap()).fails(1, "token");
}

#[test]
fn the_environment_names_the_master_and_another_release_is_refused() {
    let fleet = Fleet::new();
    let master = fleet.api_master("m1", users(), json!({}));
    let admin = Api::of(&master).login("admin");
    let mut run = Command::new(program("brine-run"));
    run.args(["--out=json", "resource.query", "SELECT 1 one"]).env_clear().env("HOME", fleet.dir());
    run.env("BRINE_URL", admin.url() + "/")
        .env("BRINE_TOKEN_FILE", fleet.write("token", admin.token()));
    assert_eq!(Outcome::of(&mut run).ok().json(), json!({"one": 1}));
    Outcome::of(run.env("BRINE_URL", admin.url() + "/other")).fails(1, "not as a Brine master");
    Outcome::of(run.env("BRINE_URL", "m1:8000")).fails(2, "must be like https://");
    Outcome::of(run.env("BRINE_URL", format!("http://{}", fleet.free_address())))
        .fails(1, "no answer from");
    Outcome::of(run.arg("-c").arg(master.dir())).ok();

    let request = brine_wire::codec::encode("ListKeys");
    let later = admin.with_header("Brine-Release", "99.0.0").request("POST", "/v1/cli", &request);
    assert_error(later, 400, "release", "this client of 99.0.0");
}

#[test]
fn a_certificate_that_openssl_signed_itself_is_trusted_through_its_file_alone() {
    let fleet = Fleet::new();
    let address = fleet.free_address();
    let [own, other] = ["own", "other"].map(|name| {
        let path = fleet.dir().join(name).display().to_string();
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey ed25519 -nodes -subj /CN=master -addext".split(' '));
        openssl.arg(format!("subjectAltName=IP:{}", address.ip()));
        Outcome::of(openssl.args(["-out", &path, "-keyout", &format!("{path}.key")])).ok();
        path
    });
    let key = format!("{own}.key");
    let api = json!({"host": address.ip(), "port": address.port(), "ssl_crt": own, "ssl_key": key});
    let master = fleet.master("m1", json!({"api": api}));
    let created = master.answer(&["token.create", "laptop", "perms=['@runner']"]);
    let token = fleet.write("token", created["token"].as_str().unwrap()).display().to_string();
    let url = format!("https://{address}");
    let trusting = |file: &str| {
        let flags = ["--url", &url, "--token-file", &token, "--ca-file", file, "manage.up"];
        master.client("brine-run", &flags)
    };
    trusting(&own).ok();
    let refused = trusting(&other);
    assert!(refused.code == 1 && refused.stderr.contains("it is self-signed"), "{refused:?}");
}
