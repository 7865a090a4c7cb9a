//! Keys that are accepted and deleted without `brine-key -a` and `-d`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use brine_harness::{Fleet, Outcome, wait_until};
use serde_json::json;

use crate::keys::{lists, pending_minion};
use crate::sessions::wait_for_ping;

#[test]
fn a_preseeded_key_is_accepted_once_and_replaces_the_old_one() {
    let fleet = Fleet::new();
    let [m1, m2] = fleet.cluster(json!({"auto_accept": false}));
    let (keys, seeds) = (fleet.dir().join("keys"), m1.pki_dir().join("minions"));
    let generate = |name| m1.key(&["--gen-keys", name, "--gen-keys-dir", keys.to_str().unwrap()]);
    let seed = |name, id| fs::copy(keys.join(format!("{name}.pub")), seeds.join(id)).unwrap();
    generate("first").ok();
    generate("second").ok();
    generate("first").fails(1, "already exists");
    generate("../up").fails(2, "not a file name");

    let mut minion = fleet.prepare_minion("web", &[&m1], json!({}));
    fs::create_dir_all(minion.pki_dir()).unwrap();
    for name in ["first", "second"] {
        seed(name, "web");
        fs::copy(keys.join(format!("{name}.pem")), minion.pki_dir().join("minion.pem")).unwrap();
        minion.start();
        wait_for_ping(&m2, "web");
        minion.stop();
    }

    seed("first", "db");
    fs::write(seeds.join("salts"), "-----BEGIN PUBLIC KEY-----\n").unwrap();
    assert!(m1.key(&["-L"]).ok().stderr.contains("\"salts\" is not accepted"));
    assert_eq!(lists(&m1), json!([["db", "web"], [], [], []]));
    m1.key(&["-y", "-d", "db"]).ok();
    m1.key(&["-y", "-r", "web", "--include-accepted"]).ok();
    seed("first", "web");
    assert_eq!(lists(&m1), json!([[], [], ["web"], []]));
    assert!(seeds.join("salts").exists());
}

#[test]
fn the_autosign_file_admits_whole_ids_and_is_read_again_when_it_changes() {
    let fleet = Fleet::new();
    let write = |text: &str, mode| {
        let path = fleet.write("autosign", text);
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    };
    let file = write("\u{feff}a.example\r\n# late\r\n\r\n  *.lab \r\ndb\\d|cache", 0o644);
    let master = fleet.master("m1", json!({"auto_accept": false, "autosign_file": file}));
    let _admitted = ["a.example", "x.lab", "db1"].map(|id| fleet.minion(id, &[&master], json!({})));
    let _waiting = ["a-example", "db12", "late"].map(|id| pending_minion(&fleet, id, &master));

    for (text, mode, error) in [("late", 0o666, "others can write"), ("\nlate(", 0o644, "line 2")] {
        write(text, mode);
        master.client("brine-master", &["--check-config"]).fails(1, error);
    }
    write("late", 0o644);
    wait_for_ping(&master, "late");
    assert_eq!(lists(&master)[1], json!(["a-example", "db12"]));
}

#[test]
fn manage_down_deletes_only_the_keys_of_minions_that_no_member_reaches() {
    let fleet = Fleet::new();
    let [m1, mut m2] = fleet.cluster(json!({}));
    let _up = fleet.minion("web1", &[&m2], json!({}));
    for id in ["web*", "db"] {
        let mut minion = fleet.minion(id, &[&m1], json!({}));
        m1.wait_for_answer(&["cache.grains"], |all| all[id].get("kernel").is_some());
        minion.stop();
    }
    m1.wait_for_answer(&["manage.down"], |down| *down == json!(["db", "web*"]));
    m1.wait_for_answer(&["manage.up"], |up| *up == json!(["web1"]));

    // A minion that reconnects while the runner waits keeps its key.
    let mut late = fleet.minion("late", &[&m2], json!({}));
    late.stop();
    let mut runner = m1.command("brine-run");
    runner.args(["--out=json", "manage.down", "late", "removekeys=True", "timeout=60"]);
    let runner = runner.stdout(Stdio::piped()).spawn().unwrap();
    m1.wait_for_answer(&["manage.down", "late"], |down| *down == json!(["late"]));
    late.start();
    assert_eq!(Outcome::from(runner.wait_with_output().unwrap()).ok().json(), json!([]));
    wait_for_ping(&m1, "late");

    assert_eq!(
        m1.answer(&["manage.down", "w*", "removekeys=True", "timeout=0.5"]),
        json!(["web*"])
    );
    wait_until("the deletion", || lists(&m2)[0] == json!(["db", "late", "web1"]));

    // A minion that has never connected keeps its key.
    let keys = fleet.dir().join("keys");
    m1.key(&["--gen-keys", "new", "--gen-keys-dir", keys.to_str().unwrap()]).ok();
    fs::copy(keys.join("new.pub"), m1.pki_dir().join("minions/new")).unwrap();
    m1.key(&["-L"]).ok();
    m1.wait_for_answer(&["manage.down", "new", "removekeys=True", "timeout=0.1"], |down| {
        *down == json!(["new"])
    });

    m2.stop();
    m1.run(&["manage.down", "removekeys=True"]).fails(1, "no key was deleted");
    assert_eq!(lists(&m1)[0], json!(["db", "late", "new", "web1"]));
}
