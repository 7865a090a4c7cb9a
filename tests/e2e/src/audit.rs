//! The audit log.

use brine_harness::{Api, Fleet, Master, SmallDisk, wait_for, wait_until};
use serde_json::{Value, json};

fn entries(master: &Master, filters: &[&str]) -> Vec<Value> {
    serde_json::from_value(master.answer(&[&["audit.list"], filters].concat())).unwrap()
}

/// The texts of one field, joined by spaces.
fn column(entries: &[Value], field: &str) -> String {
    Vec::from_iter(entries.iter().map(|entry| entry[field].as_str().unwrap_or("-"))).join(" ")
}

fn problems(master: &Master) -> String {
    master.run(&["--out=json", "status"]).json()["problems"].to_string()
}

#[test]
fn jobs_runners_and_key_changes_are_recorded_without_secrets_and_survive_a_restore() {
    let fleet = Fleet::new();
    let rule = "ping: {local.test.version: [tgt: web]}\nup: {runner.manage.up: []}";
    let rule = fleet.write("rule.sls", rule);
    let mut master = fleet.master("m1", json!({"reactor": [{"app/*": [rule]}]}));
    let mut minion = fleet.minion("web", &[&master], json!({}));
    master.job(&["web", "test.echo", "=1+1\u{1b}[2J"]);
    minion.answer(&["event.send", "app/x"]);
    let ran = wait_for("the reaction", || master.events("salt/run/*/ret").pop()).1;
    let reactions = wait_for("both", || {
        Some(entries(&master, &["user=Reactor"])).filter(|entries| entries.len() == 2)
    });
    for entry in &reactions {
        assert_eq!((&entry["via"], &entry["from"]), (&json!("reactor"), &json!(rule)));
        let job = master.answer(&["jobs.list_job", entry["jid"].as_str().unwrap()]);
        assert!(job["Function"].as_str().unwrap().ends_with(entry["fun"].as_str().unwrap()));
    }
    assert!(reactions.iter().any(|entry| entry["jid"] == ran["jid"]));
    let [echo] = &entries(&master, &["fun=test.e*", "since=1h"])[..] else { panic!() };
    let job = master.answer(&["jobs.list_job", echo["jid"].as_str().unwrap()]);
    assert_eq!((&echo["user"], &echo["arg"]), (&job["User"], &job["Arguments"]));
    assert_eq!(json!([echo["via"], echo["tgt"], echo["allowed"]]), json!(["socket", "web", true]));
    assert!(entries(&master, &["until=1h"]).is_empty());
    master.run(&["audit.list", "since=soon"]).fails(2, "neither an age");

    // With the minion stopped, none of these runs.
    minion.stop();
    let (long, file) = ("x".repeat(100_000), fleet.write("file", "s3cret"));
    let calls: [&[&str]; 11] = [
        &["test.arg", "kept", "password=s3cret", "db={a: [{Api_Key: s3cret, b: kept}]}"],
        &["state.apply", "kept", "pillar={any: s3cret}"],
        &["shadow.set_password", "kept", "s3cret"],
        &["test.echo,shadow.gen_password", "kept", ",", "s3cret"],
        &["git.clone", "kept", "https://me:s3cret@example.org/a?sig=s3cret"],
        &["cmd.run", "x DB_PASS='a s3cret' --token s3cret -u me:s3cret kept", "stdin=s3cret"],
        &["cmd.run", "kept -d '{\"password\":\"s3cret\"}' -H 'Authorization: Basic s3cret'"],
        &["environ.setval", "kept_token", "s3cret"],
        &["mine.send", "shadow.gen_password", "s3cret", "x=kept"],
        &["file.write", "kept", "s3cret"],
        &["test.arg", &long, "kept"],
    ];
    for call in calls {
        master.brine(&[&["--async", "web"], call].concat()).ok();
        let entry = entries(&master, &["fun=[!a]*", "limit=1"])[0].to_string();
        assert!(entry.contains(call[0]) && entry.contains("kept"), "{entry}");
        assert!(!entry.contains("s3cret") && entry.len() < 9000, "{entry}");
    }
    master.client("brine-cp", &["-t1", "web", file.to_str().unwrap(), "/nowhere"]);
    let copies = json!(entries(&master, &["fun=cp.*"])).to_string();
    assert!(copies.contains("/nowhere") && !copies.contains("czNjcmV0"), "{copies}");
    for format in ["format=table", "format=csv", "format=jsonl"] {
        let text = master.run(&["audit.list", format]).ok().stdout;
        assert!(text.contains("test.echo") && !text.contains('\u{1b}'), "{text}");
    }

    let backup = master.answer(&["backup.create"])["path"].as_str().unwrap().to_owned();
    master.key(&["-y", "-d", "web"]).ok();
    master.kill();
    master.client("brine-master", &["--restore", &backup]).ok();
    master.start();
    let keys = entries(&master, &["fun=key.*"]);
    let shown = ["fun", "via", "tgt"].map(|field| column(&keys, field));
    assert_eq!(shown, ["key.accept key.delete", "auto_accept socket", "web web"]);
    assert_eq!(entries(&master, &["fun=backup.create"]).len(), 1);
}

#[test]
fn floods_remove_no_action_and_a_limited_user_sees_only_their_own_entries() {
    let fleet = Fleet::new();
    let users = json!({"junior": [{"web": ["test.ping"]}, "@runner"]});
    let mut master = fleet.api_master("m1", users, json!({"audit_max_bytes": 65536}));
    let _minion = fleet.minion("web", &[&master], json!({}));
    master.job(&["web", "test.echo", "early"]);
    let (stranger, junior) = (Api::of(&master), Api::of(&master).login("junior"));
    let job = |fun: &str| junior.call(json!({"client": "local_async", "tgt": "web", "fun": fun}));
    let list = || junior.call(json!({"client": "runner", "fun": "audit.list"})).returned();
    job("test.ping").ok();
    assert_eq!(job("cmd.run").status, 401);
    let own: Vec<Value> = serde_json::from_value(list()).unwrap();
    assert_eq!(column(&own, "fun"), "auth.login test.ping cmd.run audit.list");
    assert_eq!(column(&own, "from"), ["127.0.0.1"; 4].join(" "));
    assert_eq!(column(&entries(&master, &["allowed=False"]), "user"), "junior");

    for number in 0..150 {
        assert_eq!(stranger.with_token(&format!("{number:064x}")).get("/jobs").status, 401);
        assert_eq!(job("cmd.run").status, 401);
        list();
    }
    let attempts = entries(&master, &["fun=auth.token"]);
    let count: u64 = attempts.iter().map(|entry| entry["count"].as_u64().unwrap()).sum();
    assert!(count == 150 && attempts.len() < 75, "{attempts:?}");
    assert!(entries(&master, &["fun=cmd.run"]).len() < 150);
    assert_eq!(column(&entries(&master, &["fun=test.*"]), "fun"), "test.echo test.ping");
    assert!(!problems(&master).contains("audit"));

    (0..150).for_each(|_| drop(job("test.ping").ok()));
    assert!(entries(&master, &["fun=test.ping"]).len() < 150);
    assert_eq!(entries(&master, &["fun=test.echo"]).len(), 1);
    assert!(problems(&master).contains("actions of file:junior are removed early"));

    master.configure(json!({"keep_audit_seconds": 1}));
    master.restart();
    master.wait_for_answer(&["audit.list", "fun=test.*"], |entries| *entries == json!([]));
}

#[test]
fn every_member_has_every_entry_also_after_an_outage_a_reset_or_an_upgrade() {
    let fleet = Fleet::new();
    let Some([mut m1, mut m2, mut m3]) = fleet.previous_cluster(json!({})) else { return };
    for master in [&mut m1, &mut m2] {
        master.use_previous_release(false);
        master.restart();
    }
    let _minion = fleet.minion("web", &[&m1], json!({}));
    let wait_for_echoes = |master: &Master, count: usize| {
        let has_all = |entries: &Value| entries.as_array().unwrap().len() == count;
        master.wait_for_answer(&["audit.list", "fun=test.echo"], has_all)
    };
    m1.job(&["web", "test.echo", "1"]);
    wait_for_echoes(&m2, 1);
    assert!(m2.run(&["audit.list"]).ok().stderr.contains("m3 may be missing"));
    m3.stop();
    m2.brine(&["--async", "web", "test.echo", "2"]).ok();
    let both = wait_for_echoes(&m1, 2);
    assert_eq!(column(both.as_array().unwrap(), "master"), "m1 m2");

    // The first entry reaches m3 without the member that wrote it.
    m1.kill();
    m3.use_previous_release(false);
    m3.start();
    assert_eq!(wait_for_echoes(&m3, 2), both);
    m1.client("brine-master", &["--reset", "audit"]).ok();
    m1.start();
    assert_eq!(wait_for_echoes(&m1, 2), both);
    m1.brine(&["--async", "web", "test.echo", "3"]).ok();
    wait_for_echoes(&m2, 3);
}

#[test]
fn on_a_full_disk_nothing_runs_unrecorded_and_root_can_still_delete_a_key() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let Some(disk) = SmallDisk::under(&master) else { return };
    master.start();
    let _minion = fleet.minion("web", &[&master], json!({}));
    drop(fleet.minion("db", &[&master], json!({})));
    disk.fill();
    // The database has some free pages at first.
    let padding = "x".repeat(6000);
    wait_for("the audit log to fail", || {
        let outcome = master.run(&["plan.delete", &padding]);
        outcome.stderr.contains("the audit log cannot be written").then_some(())
    });
    let marker = fleet.dir().join("ran");
    let touch = format!("touch {} # {padding}", marker.display());
    master.brine(&["web", "cmd.run", &touch]).fails(1, "the audit log cannot be written");
    wait_until("an entry to wait for the disk", || {
        master.run(&["backup.create", &padding]).fails(1, "absolute");
        problems(&master).contains("entries are only in memory")
    });
    master.key(&["-y", "-d", "db"]).ok();

    disk.free_space();
    assert_eq!(column(&entries(&master, &["fun=key.delete"]), "tgt"), "db");
    master.job(&["web", "test.ping"]);
    assert!(!marker.exists());
}
