//! Connections between minions, masters and clients, and basic operations over them.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use brine_harness::{Fleet, Master, program, require, spawn_tied, wait_until};
use serde_json::json;

use crate::inventories::{from_file, relayed};

#[track_caller]
pub(crate) fn wait_for_ping(master: &Master, id: &str) {
    wait_until("an answer to a ping", || master.brine(&[id, "test.ping"]).code == 0);
}

#[test]
fn a_minion_retries_until_its_master_is_up_and_reconnects_after_a_restart() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let mut minion = fleet.prepare_minion("web", &[&master], json!({}));
    minion.start();
    assert!(minion.wait_for_log("refused").contains(&master.address().to_string()));
    master.brine(&["web", "test.ping"]).fails(1, "brine-master is not running");
    for _ in 0..3 {
        master.restart();
        wait_for_ping(&master, "web");
    }
}

#[test]
fn heartbeats_flow_on_an_idle_link_and_both_ends_close_a_silent_one() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let (mut minion, relay) = relayed(&fleet, "web", &master, json!({"heartbeat_interval": 0.4}));
    minion.start();
    wait_for_ping(&master, "web");
    for _ in 0..3 {
        let (up, down) = (relay.bytes_up(), relay.bytes_down());
        wait_until("heartbeats", || relay.bytes_up() > up && relay.bytes_down() > down);
    }

    master.pause();
    minion.wait_for_log("did not answer in time");
    master.resume();
    wait_for_ping(&master, "web");

    let logged = master.log().len();
    minion.pause();
    wait_until("the master to give up", || master.log()[logged..].contains("did not answer"));
    minion.resume();
    wait_for_ping(&master, "web");
}

#[test]
fn a_minion_reaches_its_master_over_ipv6() {
    let port = TcpListener::bind("[::1]:0").unwrap().local_addr().unwrap().port();
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"interface": "::1", "ret_port": port}));
    let _bracketed = fleet.minion("a", &[&master], json!({}));
    let _bare = fleet.minion("b", &[&master], json!({"master": "::1", "master_port": port}));
    assert_eq!(master.job(&["*", "test.ping"]), json!({"a": true, "b": true}));
}

#[test]
fn a_masters_name_is_resolved_again_for_each_attempt() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let nowhere = Fleet::new().free_address().ip();
    let hosts = fleet.write("hosts", format!("{nowhere} moved.test\n"));
    // The minion runs in its own mount namespace, where this file is /etc/hosts.
    let with_hosts = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["-rm", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
        unshare.arg(&hosts).stdin(Stdio::null());
        unshare
    };
    let trial = with_hosts().arg("true").output();
    require!(trial.is_ok_and(|it| it.status.success()), "user and mount namespaces");
    let name = format!("moved.test:{}", master.address().port());
    let minion = fleet.prepare_minion("web", &[], json!({"master": name}));
    let mut command = with_hosts();
    command.arg(program("brine-minion")).arg("-c").arg(minion.dir());
    command.stderr(fs::File::create(minion.log_path()).unwrap());
    let mut process = spawn_tied(command);

    minion.wait_for_log("refused");
    fs::write(&hosts, format!("{} moved.test\n", master.address().ip())).unwrap();
    wait_for_ping(&master, "web");
    process.kill().unwrap();
    process.wait().unwrap();
}

#[test]
fn clients_use_a_socket_that_only_its_user_can_open_also_under_a_long_root_dir() {
    let fleet = Fleet::new();
    let root = fleet.dir().join("long".repeat(50)).join("longer".repeat(30));
    let master = fleet.master("m1", json!({"root_dir": root}));
    let minion = fleet.minion("web", &[&master], json!({"root_dir": root}));
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));
    assert_eq!(minion.answer(&["saltutil.refresh_resources"]), true);

    let mode = |path: &str| root.join(path).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode("run/brine/master/control.sock"), 0o600);
    for dir in ["run/brine", "etc/brine/pki", "var/lib/brine"] {
        assert_eq!(["master", "minion"].map(|role| mode(&format!("{dir}/{role}"))), [0o700; 2]);
    }
    master.client("brine-master", &[]).fails(1, "another brine-master is using");
}

#[test]
fn minions_and_resources_are_targeted_alike_and_run_the_first_functions() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let file = fleet.write("vms.csv", "id,role\nvm-1,web\nvm-2,db\n");
    let _edge = fleet.minion("edge", &[&master], from_file(&file));
    let _web = fleet.minion("web", &[&master], json!({"grains": {"role": "web"}}));
    master.wait_for_count(json!({"vm": 2}));

    for (target, ids) in [
        (&["*e*"][..], &["edge", "web"][..]),
        (&["-L", "vm-2,web"], &["vm-2", "web"]),
        (&["-G", "role:web"], &["vm-1", "web"]),
        (&["-C", "T@vm and not G@role:web"], &["vm-2"]),
    ] {
        assert_eq!(master.preview(target), ids);
        let pings = ids.iter().map(|id| (id.to_string(), json!(true)));
        assert_eq!(
            master.job(&[target, &["test.ping"]].concat()),
            json!(serde_json::Map::from_iter(pings))
        );
    }
    assert_eq!(master.job(&["web", "test.echo", "hello"]), json!({"web": "hello"}));
    assert_eq!(master.job(&["web", "cmd.run", "echo $((6 * 7))"]), json!({"web": "42"}));
    assert_eq!(master.job(&["vm-2", "grains.get", "role"]), json!({"vm-2": "db"}));
    let grains = master.job(&["web", "grains.items"])["web"].take();
    assert_eq!([&grains["id"], &grains["kernel"], &grains["role"]], ["web", "Linux", "web"]);
    for name in ["os", "os_family", "cpuarch", "num_cpus", "mem_total", "fqdn", "ipv4"] {
        assert!(!grains[name].is_null(), "no {name} in {grains}");
    }
}

#[test]
fn a_call_signs_on_to_every_master_and_leaves_one_copy_of_its_event_on_each() {
    let fleet = Fleet::new();
    let masters = ["m1", "m2", "m3"].map(|id| fleet.master(id, json!({})));
    let minion = fleet.prepare_minion("web", &masters.each_ref(), json!({}));
    minion.call(&["event.send", "app/deployed", "{version: 7}"]).ok();
    for master in &masters {
        let [(_, event)] = master.events("app/*").try_into().unwrap();
        assert_eq!((&event["id"], &event["data"]["version"]), (&json!("web"), &json!(7)));
    }
}
