//! A query's limits, and clients that go away or stop reading.

use std::process::{Child, Stdio};

use brine_harness::{Fleet, Master, Outcome, spawn_tied, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use super::{csv, query};

const NUMBERS: &str = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)";

/// The niceness of each thread that runs a query.
fn running(master: &Master) -> Vec<i32> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", master.pid())).unwrap();
    let niceness = threads.filter_map(|thread| {
        let stat = std::fs::read_to_string(thread.ok()?.path().join("stat")).ok()?;
        stat.split_once("(sql) ")?.1.split(' ').nth(16)?.parse().ok()
    });
    niceness.collect()
}

/// Starts a client whose output nobody reads, and waits until its query runs at a lower priority.
fn start(master: &Master, program: &str, arguments: &[&str]) -> Child {
    wait_until("earlier queries to end", || running(master).is_empty());
    let mut command = master.command(program);
    command.args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
    let client = spawn_tied(command);
    wait_until("the query to run", || matches!(running(master)[..], [1..=19]));
    client
}

#[test]
fn a_query_delays_no_job_and_stops_with_its_client() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"query_timeout": 3600, "query_max_concurrent": 1}));
    let _minion = fleet.minion("web", &[&master], json!({}));
    let endless = format!("{NUMBERS} SELECT max(i) FROM n");
    for (program, arguments) in [
        ("brine-run", &["resource.query", &endless][..]),
        ("brine", &["-Q", &endless, "test.ping"]),
    ] {
        let mut client = start(&master, program, arguments);
        assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
        if program == "brine-run" {
            assert_eq!(master.job(&["-Q", "SELECT 'web'", "test.ping"]), json!({"web": true}));
        }
        kill(Pid::from_raw(client.id() as i32), Signal::SIGINT).unwrap();
        assert!(!client.wait().unwrap().success());
        wait_until("the query to stop", || running(&master).is_empty());
    }
    assert_eq!(csv(&master, "SELECT id FROM minion"), "id\nweb\n");
}

#[test]
fn time_memory_and_a_client_that_does_not_read_are_limited() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({"query_timeout": 2}));
    query(&master, &format!("{NUMBERS} SELECT max(i) FROM n"))
        .fails(1, "2 s; see the setting query_timeout");
    let rows = format!("{NUMBERS} SELECT printf('%20000d', i) FROM n");
    let stalled = start(&master, "brine-run", &["--out=json", "resource.query", &rows]);
    wait_until("the query to stop", || running(&master).is_empty());
    Outcome::from(stalled.wait_with_output().unwrap()).fails(1, "its rows were not read");

    master.configure(json!({"query_timeout": null, "query_max_bytes": 16 << 20}));
    master.restart();
    query(&master, &format!("{rows} ORDER BY 1")).fails(1, "query_max_bytes");
    assert_eq!(csv(&master, &format!("{rows} LIMIT 1500")).lines().count(), 1501);
}
