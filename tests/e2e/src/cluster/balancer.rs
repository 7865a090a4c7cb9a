//! Minions that know their cluster only by the address of a real HAProxy.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use brine_harness::{Fleet, Server, require, wait_for_equal_digests};
use serde_json::json;

use super::events::wait_until_released;
use super::*;
use crate::events::{logged, send};
use crate::inventories::status;

const HAPROXY: &str = "/usr/sbin/haproxy";
const IDLE_SECONDS: u64 = 5;

/// Starts HAProxy. It does not retry a failed connection on another master, so the minions must.
fn start_haproxy(fleet: &Fleet, masters: &[Master]) -> Server {
    let address = fleet.free_address();
    let server = |it: &Master| format!("  server {} {} check inter 1s\n", it.id(), it.address());
    let config = format!(
        "global\n  maxconn 100\n\
             listen brine\n  bind {address}\n  mode tcp\n  balance roundrobin\n  retries 0\n  \
             timeout connect 5s\n  timeout client {IDLE_SECONDS}s\n  timeout server {IDLE_SECONDS}s\n{}",
        String::from_iter(masters.iter().map(server))
    );
    let mut command = Command::new(HAPROXY);
    command.args(["-db", "-q", "-f"]).arg(fleet.write("haproxy.cfg", config));
    Server::start(command, address)
}

/// Sets its flag when dropped, so that a failing test also stops the threads.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Sends events from each minion in turn until `is_over` is set. Returns how many each sent.
fn keep_sending(minions: &[Minion], is_over: &AtomicBool) -> usize {
    let mut count = 0;
    while !is_over.load(Ordering::Relaxed) {
        for minion in minions {
            assert_eq!(send(minion, &format!("{}/{count}", minion.id()), &[]).ok().stderr, "");
        }
        count += 1;
    }
    count
}

/// Starts a job that appends its name to the file `runs`, and exits once a file with that name
/// exists.
fn start_job(fleet: &Fleet, master: &Master, name: &str) -> String {
    let script = format!("echo {name} >> runs; until [ -e {name} ]; do sleep 0.05; done");
    let cwd = format!("cwd={}", fleet.dir().display());
    let started = master.brine(&["--queue=600", "-t600", "--async", "*", "cmd.run", &script, &cwd]);
    started.ok().stdout.split_whitespace().last().unwrap().to_owned()
}

fn link(minion: &Minion, haproxy: &Server) -> Value {
    minion.answer(&["status.masters"])[haproxy.address.to_string()].take()
}

#[test]
fn minions_behind_haproxy_lose_and_repeat_nothing_while_the_masters_restart_in_turn() {
    require!(Path::new(HAPROXY).exists(), "HAProxy");
    let fleet = Fleet::new();
    let mut masters = fleet.cluster::<3>(json!({}));
    let haproxy = start_haproxy(&fleet, &masters);
    let settings =
        json!({"master": haproxy.address, "heartbeat_interval": 2, "dummy_resource_count": 100});
    let minions = ["a", "b", "c"].map(|id| fleet.minion(id, &[], settings.clone()));
    // Heartbeats keep an idle session open.
    for minion in &minions {
        wait_until("an old session", || {
            link(minion, &haproxy)["age"].as_u64() > Some(IDLE_SECONDS)
        });
    }

    let (is_over, mut expected_runs) = (AtomicBool::new(false), Vec::new());
    let count = thread::scope(|scope| {
        let (finish, sender) =
            (StopOnDrop(&is_over), scope.spawn(|| keep_sending(&minions, &is_over)));
        for round in 0..6 {
            masters.rotate_left(1);
            let [restarting, asker, _] = &mut masters;
            let names = ["before", "during"].map(|when| format!("{when}-{round}"));
            let before = start_job(&fleet, asker, &names[0]);
            match round {
                0..3 => assert_eq!(restarting.stop(), Some(0)),
                _ => restarting.kill(),
            }
            let during = start_job(&fleet, asker, &names[1]);
            for (jid, name) in [before, during].into_iter().zip(names) {
                fleet.write(&name, "");
                asker.wait_for_answer(&["jobs.list_job", &jid], |job| {
                    minions.iter().all(|minion| job["States"][minion.id()] == "returned")
                });
                expected_runs.extend(vec![name; minions.len()]);
            }
            restarting.start();
            wait_until_formed(&masters.each_ref());
        }
        drop(finish);
        sender.join().unwrap()
    });

    let runs = fs::read_to_string(fleet.dir().join("runs")).unwrap();
    let mut runs = Vec::from_iter(runs.lines());
    runs.sort_unstable();
    expected_runs.sort();
    assert_eq!(runs, expected_runs);
    wait_for_equal_digests(&masters.each_ref());
    for minion in &minions {
        wait_until_released(minion);
        let (id, log) = (minion.id(), minion.log());
        assert!(log.contains("lost the master"), "{log}");
        assert!(!log.contains("warning") && !log.contains("error"), "{log}");
        for master in &masters {
            assert_eq!(status(master, id, "dummy")["count"], 100);
            let mut tags = logged(master);
            tags.retain(|tag| tag.starts_with(id));
            assert_eq!(tags, Vec::from_iter((0..count).map(|n| format!("{id}/{n}"))));
            assert_eq!(master.events(&format!("salt/minion/{id}/start")).len(), 1);
        }
    }
}
