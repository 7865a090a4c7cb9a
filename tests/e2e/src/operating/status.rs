//! `/healthz`, `/readyz`, `/metrics` and `brine-run status`.

use std::fs::File;
use std::process::Command;

use super::*;

fn metric(master: &Master, name: &str) -> Option<f64> {
    let page = http(master, "GET /metrics").1;
    page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn watched_cluster(fleet: &Fleet, settings: Value) -> [Master; 2] {
    let mut masters = fleet.prepare_cluster(settings);
    masters.iter_mut().for_each(|it| it.configure(json!({"http_listen": fleet.free_address()})));
    masters
}

#[test]
fn health_needs_no_cluster_and_readiness_no_quorum() {
    let fleet = Fleet::new();
    let [mut m1, mut m2] = watched_cluster(&fleet, json!({}));
    m1.start();
    assert_eq!(http(&m1, "GET /healthz"), (200, "ok\n".into()));
    assert_eq!(http(&m1, "GET /readyz").0, 503);
    assert!(m1.run(&["status"]).ok().stdout.contains("NOT READY"));
    m2.start();
    wait_until("a quorum", || metric(&m1, "brine_cluster_quorum") == Some(1.0));

    m2.kill();
    wait_until("its loss", || metric(&m1, "brine_cluster_quorum") == Some(0.0));
    assert_eq!(metric(&m1, r#"brine_cluster_peer_up{peer="m2"}"#), Some(0.0));
    assert!(m1.run(&["status"]).ok().stdout.contains("m2 is unreachable"));
    let _idle = Vec::from_iter(
        (0..100).map(|_| TcpStream::connect(m1.setting("http_listen").as_str().unwrap())),
    );
    let requests =
        ["GET /healthz", "HEAD /readyz?x", "GET /", "POST /metrics", "no request at all"];
    assert_eq!(requests.map(|it| http(&m1, it).0), [200, 200, 404, 405, 400]);
}

#[test]
fn metrics_and_status_count_activity_and_promtool_accepts_the_metrics() {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pil\"lar");
    let commit = repository.commit(&[("top.sls", "base: {}")]);
    let remote = format!("main {}", repository.url());
    let [mut m1, mut m2] = watched_cluster(&fleet, json!({"ext_pillar": [{"git": [remote]}]}));
    m1.start();
    m2.start();
    let minion = fleet.minion("web", &[&m1], vms(&fleet, 7));
    m1.wait_for_count(json!({"vm": 7}));
    m1.answer(&["git_pillar.update"]);
    m1.job(&["-C", "T@vm", "test.ping"]);
    m1.brine(&["web", "cmd.run", "false"]).fails(1, "web");
    let logged = metric(&m1, "brine_events_logged_total").unwrap();
    minion.answer(&["event.send", "app/x"]);
    assert!(metric(&m1, "brine_events_logged_total").unwrap() > logged);

    for (name, value) in [
        ("brine_sessions", 1),
        (r#"brine_keys{state="accepted"}"#, 1),
        ("brine_resources", 7),
        (r#"brine_registrations_total{outcome="committed"}"#, 2),
        ("brine_jobs_started_total", 2),
        ("brine_jobs_open", 0),
        (r#"brine_job_returns_total{outcome="succeeded"}"#, 7),
        (r#"brine_job_returns_total{outcome="failed"}"#, 1),
        (r#"brine_replication_lag_events{peer="m2"}"#, 0),
    ] {
        wait_until(&format!("{name} to be {value}"), || metric(&m1, name) == Some(value.into()));
    }
    assert!(metric(&m1, "brine_query_duration_seconds_count") >= Some(2.0));
    let (page, screen) = (http(&m1, "GET /metrics").1, m1.run(&["status"]).ok().stdout);
    assert!(
        page.contains(r#"brine_git_age_seconds{purpose="pillar",remote="main file:"#),
        "{page}"
    );
    for part in ["m1, ready", "1 connected here, 1 accepted", "7 vm", "1 failed", &commit[..10]] {
        assert!(screen.contains(part) && screen.lines().count() < 24, "{part}: {screen}");
    }

    let page = File::open(fleet.write("metrics", page)).unwrap();
    let output = Command::new("promtool").args(["check", "metrics"]).stdin(page).output();
    require!(output.is_ok(), "promtool, for its last check");
    Outcome::from(output.unwrap()).ok();
}
