//! Installation, daemon lifecycle, monitoring, backups and upgrades.

mod backup;
mod daemons;
mod damage;
mod doctor;
mod fixture;
mod formats;
mod full_disk;
mod manual;
mod metrics;
mod packages;
mod restore;
mod running_damage;
mod sharing;
mod status;
mod upgrade;

use std::io::{Read, Write};
use std::net::TcpStream;

use brine_harness::*;
use serde_json::{Value, json};

/// Makes an HTTP request, and returns the status code and the body.
fn http(master: &Master, request: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(master.setting("http_listen").as_str().unwrap()).unwrap();
    write!(stream, "{request} HTTP/1.1\r\nHost: brine\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

/// Settings with a source of `count` VMs, every other one in Oslo.
fn vms(fleet: &Fleet, count: usize) -> Value {
    let record =
        |n: usize| format!("{}\n", json!({"id": format!("vm{n}"), "oslo": n.is_multiple_of(2)}));
    let file = fleet.write("vms.jsonl", String::from_iter((0..count).map(record)));
    json!({"resource_sources": {"vm": {"file": file}}})
}

/// The `n` field of each event whose tag matches `glob`.
fn numbers(master: &Master, glob: &str) -> Vec<u64> {
    master.events(glob).iter().map(|(_, body)| body["data"]["n"].as_u64().unwrap()).collect()
}
