//! Starting, reloading, stopping and logging.

use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use super::*;

#[test]
fn systemd_is_notified_that_a_daemon_is_ready_alive_and_stopping() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let mut minion = fleet.prepare_minion("web", &[&master], json!({}));
    for daemon in [&mut *master, &mut *minion] {
        let path = daemon.dir().join("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        daemon.set_env("NOTIFY_SOCKET", path.to_str().unwrap());
        daemon.set_env("WATCHDOG_USEC", "300000");
        let hear = |start: &str| {
            let mut message = [0; 500];
            while !socket.recv(&mut message).map(|_| message.starts_with(start.as_bytes())).unwrap()
            {
            }
        };
        daemon.spawn();
        ["READY=1", "WATCHDOG=1", "WATCHDOG=1"].into_iter().for_each(hear);
        std::thread::scope(|scope| {
            scope.spawn(|| hear("STOPPING=1"));
            assert_eq!(daemon.stop(), Some(0));
        });
    }
}

#[test]
fn a_master_reloads_nodegroups_rules_and_its_log_or_keeps_them_all() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({"nodegroups": {"all": "nobody"}}));
    let minion = fleet.minion("web", &[&master], json!({}));
    let rule =
        fleet.write("rule.sls", "a:\n  local.test.echo:\n    - tgt: web\n    - arg: [hello]\n");
    master.configure(json!({
        "nodegroups": {"all": "w*"}, "reactor": [{"app/*": [rule]}], "log_level": "debug",
        "keep_jobs_seconds": 5000,
    }));
    assert_eq!(master.preview(&["-N", "all"]), [""; 0]);
    assert!(master.reload().ends_with("are reloaded"));
    master.wait_for_log("need a restart: keep_jobs_seconds");
    assert_eq!(master.preview(&["-N", "all"]), ["web"]);
    minion.answer(&["event.send", "app/x"]);
    wait_until("the reaction", || master.events("salt/job/*/ret/web").len() == 1);
    TcpStream::connect(master.address()).unwrap().write_all(b"GET /").unwrap();
    master.wait_for_log(" debug: ");

    for (wrong, why) in [
        (json!({"nodegroups": {"all": "x* and ("}}), "nodegroups"),
        (json!({"nodegroups": {"all": "x*"}, "reactor": 5}), "reactor"),
    ] {
        master.configure(wrong);
        master.client("brine-master", &["--check-config"]).fails(1, why);
        let outcome = master.reload();
        assert!(outcome.contains("the old ones stay") && outcome.contains(why), "{outcome}");
        assert_eq!(master.preview(&["-N", "all"]), ["web"]);
    }
    assert_eq!(
        master.answer(&["status"])["problems"],
        json!(["the last reload failed; see the log"])
    );
    master.configure(json!({"reactor": null}));
    master.client("brine-master", &["--check-config"]).fails(0, "are good");
    master.reload();
    assert_eq!(master.answer(&["reactor.list"]), json!([]));
    master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
}

#[test]
fn a_minion_reloads_its_sources_without_losing_its_session() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], json!({"dummy_resource_count": 2}));
    master.wait_for_count(json!({"dummy": 2}));
    minion.configure(vms(&fleet, 3));
    minion.reload();
    master.wait_for_count(json!({"dummy": 2, "vm": 3}));
    assert_eq!(master.job(&["vm1", "test.ping"]), json!({"vm1": true}));

    minion
        .configure(json!({"dummy_resource_count": null, "resource_sources": {"vm": {"fil": "x"}}}));
    assert!(minion.reload().contains("the old ones stay"));
    assert_eq!(master.job(&["-C", "T@vm or T@dummy", "test.ping"]).as_object().unwrap().len(), 5);

    let other = fleet.write("other.csv", "id\nx\n");
    minion.configure(json!({"resource_sources": {"vm": {"file": other}}}));
    minion.reload();
    master.wait_for_count(json!({"vm": 1}));
    assert_eq!(master.job(&["x", "test.ping"]), json!({"x": true}));
    assert_eq!(master.events("salt/auth").len(), 1);
}

#[test]
fn a_startup_failure_is_reported_with_its_remedy() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let minion = fleet.minion("web", &[&master], json!({}));
    master.client("brine-master", &[]).fails(1, "stop it, or give this one its own root_dir");
    minion.client("brine-minion", &[]).fails(1, "another brine-minion is using");
    assert_eq!(master.job(&["web", "test.ping"]), json!({"web": true}));

    let taken = fleet.free_address();
    let _other = TcpListener::bind(taken).unwrap();
    for (setting, value) in [("ret_port", json!(taken.port())), ("http_listen", json!(taken))] {
        let second = fleet.prepare_master("m2", json!({setting: value}));
        second.client("brine-master", &[]).fails(1, "ss -ltnp").fails(1, setting);
    }

    let idle = fleet.prepare_master("m3", json!({}));
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 64 && exec "$0" -c "$1""#]).arg(program("brine-master"));
    Outcome::of(limited.arg(idle.dir())).fails(1, "is 64").fails(1, "raise LimitNOFILE");
}

#[test]
fn sigterm_lets_a_short_job_end_and_reports_a_long_one() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let mut minion = fleet.minion("web", &[&master], json!({}));
    let begin = |name: &str, until: &str| {
        let mark = fleet.dir().join(name);
        let command =
            format!("touch {}; until {until}; do sleep 0.05; done; echo done", mark.display());
        let said = master.brine(&["--async", "web", "cmd.run", &command]).ok().stdout;
        wait_until("the job to begin", || mark.exists());
        said.split_whitespace().last().unwrap().to_owned()
    };
    let short = begin("short", &format!("grep -q stopping {}", minion.log_path().display()));
    let long = begin("long", &format!("[ ! -e {}/long ]", fleet.dir().display()));
    assert_eq!(minion.stop(), Some(0));
    minion.start();
    let returned =
        |jid| master.wait_for_answer(&["jobs.lookup_jid", jid], |it| it["web"].is_string());
    assert_eq!(returned(&short), json!({"web": "done"}));
    assert!(returned(&long).to_string().contains("was stopped before the job had ended"));
}

#[test]
fn a_log_is_quiet_when_healthy_and_summarizes_a_flood() {
    let fleet = Fleet::new();
    let pillar = fleet.dir().join("pillar");
    write_tree(&pillar, [("top.sls", "base: {'*': [a]}"), ("a.sls", "a: 1")]);
    let settings = json!({"log_format": "json", "pillar_roots": {"base": [&pillar]}});
    let mut master = fleet.master("m1", settings);
    let minion = fleet.minion("web", &[&master], json!({}));
    master.job(&["web", "saltutil.refresh_pillar"]);
    let before = (master.log(), minion.log());
    for function in ["test.ping", "pillar.items", "grains.items"] {
        master.job(&["web", function]);
        minion.answer(&["event.send", "app/x"]);
    }
    assert_eq!((master.log(), minion.log()), before);

    for n in 0..40 {
        fs::write(pillar.join("a.sls"), format!("a: {{{{ nothing{n} }}}}")).unwrap();
        assert_ne!(minion.call(&["pillar.items"]).code, 0);
    }
    master.stop();
    let lines =
        master.log().lines().map(|it| serde_json::from_str(it).unwrap()).collect::<Vec<Value>>();
    let about = |line: &&Value| line["message"].as_str().unwrap().contains("nothing");
    let counts =
        Vec::from_iter(lines.iter().filter(about).map(|it| it["count"].as_u64().unwrap_or(1)));
    assert_eq!(counts.iter().sum::<u64>(), 40, "{lines:#?}");
    assert!(counts.len() < 40, "{lines:#?}");
}
