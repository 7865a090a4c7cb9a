//! Another member takes a run over.

use brine_harness::Mesh;

use super::*;

#[test]
fn a_run_is_taken_over_from_a_member_that_is_killed_in_a_step() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut settings = steps.settings();
    settings["cluster_cache_routing"] = json!({"jobs": "ring"});
    let [mut m1, m2, m3] = fleet.cluster(settings);
    let _minions = ["a", "b"].map(|id| steps.minion(id, &[&m1, &m2, &m3]));
    let batch = steps.step("s2", json!({"batch": 1}));
    steps.write(
        "deploy",
        &[("s1", steps.step("s1", json!({}))), ("s2", batch), ("s3", steps.step("s3", json!({})))],
    );
    ["hold-s2", "broken-s3-a"].iter().for_each(|flag| steps.set(flag));
    let jid = &start(&m1, "deploy");
    steps.wait_for("s2-a");
    assert_eq!(m3.answer(&["state.orchestrate_pause", jid])["master"], "m1");

    m1.kill();
    let watcher = spawn_client(&m3, &["state.orchestrate_watch", jid]);
    steps.clear("hold-s2");
    let run = m2.wait_for_answer(&["state.orchestrate_status", jid], |run| run["steps_ended"] == 2);
    assert!(run["status"] == "paused" && run["master"] != "m1", "{run}");
    m2.answer(&["state.orchestrate_resume", jid]);
    assert_eq!(finish(watcher).code, 1);

    m1.start();
    wait_for_status(&m1, jid, "failed");
    steps.clear("broken-s3-a");
    m1.wait_for_answer(&["status"], |status| status["cluster"]["has_quorum"] == true);
    assert_eq!(m1.answer(&["state.orchestrate_resume", jid])["master"], "m1");
    wait_for_status(&m2, jid, "succeeded");
    assert_eq!(steps.notes(), "s1-a s1-b s2-a s2-b s3-a s3-a s3-b");
    assert_eq!(m3.answer(&["state.orchestrate_list"])[0]["jid"], *jid);
}

#[test]
fn an_owner_that_is_cut_off_starts_nothing_and_yields_when_it_is_back() {
    let fleet = Fleet::new();
    let steps = Steps::new(&fleet);
    let mut masters: [Master; 3] = fleet.prepare_cluster(steps.settings());
    let mesh = Mesh::start(&fleet, &mut masters);
    let [m1, m2, m3] = &masters;
    // The minion reaches both sides.
    let _minion = steps.minion("a", &[m1, m2, m3]);
    steps.write_plain("deploy", &["s1", "s2", "s3"]);
    ["hold-s1", "hold-s2"].iter().for_each(|flag| steps.set(flag));
    let client = spawn_client(m1, &["state.orchestrate", "deploy"]);
    steps.wait_for("s1-a");
    let jid = &latest_jid(m1);

    mesh.isolate(m1);
    steps.clear("hold-s1");
    m1.wait_for_log(&format!("run {jid} waits"));
    m1.run(&["state.orchestrate", "deploy"]).fails(1, "a run needs a quorum");
    steps.wait_for("s2-a");
    assert_ne!(m2.answer(&["state.orchestrate_status", jid])["master"], "m1");
    let problems = m1.answer(&["status"])["problems"].to_string();
    assert!(problems.contains(&format!("run {jid} waits")), "{problems}");

    mesh.heal();
    m1.wait_for_log(&format!("has left run {jid}"));
    steps.clear("hold-s2");
    finish(client).ok();
    assert_eq!(steps.notes(), "s1-a s2-a s3-a");
    for master in &masters {
        assert_eq!(
            statuses(&wait_for_status(master, jid, "succeeded")),
            "succeeded succeeded succeeded"
        );
    }
}
