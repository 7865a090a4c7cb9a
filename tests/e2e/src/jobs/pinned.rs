//! A run's jobs use the commits that it began with.

use brine_harness::{Repository, previous_release};

use super::*;

const RUN: &str = "
pushed: {salt.wait_for_event: [{id_list: [new]}]}
new: {salt.state: [{tgt: new}, {sls: [app]}]}
old: {salt.state: [{tgt: old}, {sls: [app]}]}
ping: {salt.function: [{name: test.ping}, {tgt: '*'}]}
";

#[test]
fn a_step_uses_its_runs_commits_on_any_member_after_a_push_and_an_old_minion_fails() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let (states, pillar) = (Repository::new(&fleet, "states"), Repository::new(&fleet, "pillar"));
    let notes = fleet.write("notes", "");
    let push = |version: u32| {
        let command =
            format!("echo {{{{ grains.id }}}} {version} {{{{ pillar.n }}}} >>{}", notes.display());
        states.commit(&[
            ("app.sls", format!("note: {{cmd.run: [{{name: '{command}'}}]}}")),
            ("run.sls", RUN.into()),
        ]);
        pillar.commit(&[
            ("top.sls", "base: {'*': [n]}".to_owned()),
            ("n.sls", format!("n: {version}")),
        ]);
    };
    push(1);
    let [m1, m2] = fleet.cluster::<2>(json!({
        "fileserver_backend": ["gitfs"], "gitfs_remotes": [states.url()], "gitfs_base": "main",
        "pillar_roots": {}, "ext_pillar": [{"git": [format!("main {}", pillar.url())]}], "git_pillar_base": "main",
    }));
    let new = fleet.minion("new", &[&m2], json!({}));
    let mut old = fleet.prepare_minion("old", &[&m1], json!({}));
    old.use_previous_release(true);
    old.start();
    wait_until("the minions", || m1.brine(&["-L", "new,old", "test.ping"]).code == 0);
    wait_until("the old minion", || m1.brine(&["old", "test.ping"]).code == 0);
    let started = m1.answer(&["--async", "state.orchestrate", "run"]);

    push(2);
    m1.run(&["fileserver.update"]).ok();
    m1.run(&["git_pillar.update"]).ok();
    m1.job(&["new", "state.apply", "app"]);
    new.call(&["event.send", "pushed"]).ok();
    let jid = started["jid"].as_str().unwrap();
    let ended = m1.run(&["--out=json", "state.orchestrate_watch", jid]);
    assert!(ended.stdout.contains("upgrade this minion and the masters"), "{ended:?}");
    let steps = m1.answer(&["state.orchestrate_status", jid])["steps"].take();
    let statuses =
        Value::from_iter(steps.as_array().unwrap().iter().map(|it| it["status"].clone()));
    assert_eq!(statuses, json!(["succeeded", "succeeded", "failed", "succeeded"]), "{steps}");
    assert_eq!(std::fs::read_to_string(&notes).unwrap(), "new 2 2\nnew 1 1\n");
    m1.job(&["-C", "new and I@n:2", "test.ping"]);
}
