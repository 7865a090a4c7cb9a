//! Every member logs its own event about an inventory or a git remote, but one change causes one
//! reaction.

use std::fs;

use brine_harness::{Repository, previous_release, wait_for};

use super::*;

/// Settings with which each matching event starts a job on the minion `edge` that appends the last
/// part of the tag to the file `runs`.
fn recording_settings(fleet: &Fleet, glob: &str) -> Value {
    let (runs, word) = (fleet.write("runs", ""), "{{ tag.split('/')[-1] }}");
    let command = format!("echo {word} >> {}", runs.display());
    let rule =
        format!("note:\n  local.cmd.run:\n    - tgt: edge\n    - args:\n      - cmd: {command}\n");
    json!({"reactor": [{glob: [fleet.write("rule.sls", rule)]}]})
}

/// Waits until each master has logged its given number of events and received the returns of its
/// reactions. Returns the runs so far.
#[track_caller]
fn runs_after(fleet: &Fleet, glob: &str, masters: &[(&Master, usize)]) -> String {
    for (master, count) in masters {
        let newest = wait_for("the events", || master.events(glob).into_iter().nth(count - 1)).1;
        assert!(newest["reaction_key"].is_string(), "{newest}");
        master.wait_for_answer(&["reactor.list"], |list| list[0]["reactions"].as_u64() >= Some(1));
        master.wait_for_answer(&["status"], |status| status["events"]["reactor_lag"] == 0);
        master.wait_for_answer(&["jobs.active"], |active| *active == json!({}));
    }
    fs::read_to_string(fleet.dir().join("runs")).unwrap().trim().replace('\n', " ")
}

#[track_caller]
fn last_key(master: &Master, glob: &str, count: usize) -> Value {
    wait_for("the events", || master.events(glob).into_iter().nth(count - 1)).1["reaction_key"]
        .take()
}

#[test]
fn a_change_of_an_inventory_or_its_failure_is_one_reaction_however_each_member_learns_of_it() {
    let (fleet, glob) = (Fleet::new(), "brine/resource/*");
    let (mesh, [m1, m2, m3]) = relayed_cluster(&fleet, recording_settings(&fleet, glob));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let mut minion = fleet.minion("edge", &[&m1, &m2, &m3], from_file(&file));
    let runs = |count| runs_after(&fleet, glob, &[(&m1, count), (&m2, count), (&m3, count)]);
    assert_eq!(runs(1), "registered");

    fleet.write("vms.jsonl", "{oops\n");
    wait_until("the failure", || m1.events(glob).len() == 2);
    assert_eq!(runs(2), "registered failed");

    // The partitioned member learns of the change from the minion.
    mesh.isolate(&m3);
    fleet.write("vms.jsonl", vms(0..10, "blue"));
    let keys = [&m1, &m2, &m3].map(|master| last_key(master, glob, 3));
    assert!(keys[0] == keys[1] && keys[1] == keys[2], "{keys:?}");
    mesh.heal();
    wait_until_formed(&[&m1, &m2, &m3]);
    fleet.write("vms.jsonl", vms(0..10, "red"));
    assert_eq!(runs(4), "registered failed registered registered");

    minion.configure(json!({"resource_sources": {}}));
    minion.restart();
    assert_eq!(runs(5), "registered failed registered registered registered");
}

#[test]
fn a_member_that_was_away_does_not_react_again_to_a_change_that_was_read_again_since() {
    let (fleet, glob) = (Fleet::new(), "brine/resource/*");
    let [m1, m2, mut m3] = fleet.cluster(recording_settings(&fleet, glob));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let mut minion = fleet.minion("edge", &[&m1], from_file(&file));
    assert_eq!(runs_after(&fleet, glob, &[(&m1, 1), (&m2, 1), (&m3, 1)]), "registered");
    m3.stop();
    fleet.write("vms.jsonl", vms(0..10, "blue"));
    assert_eq!(runs_after(&fleet, glob, &[(&m1, 2), (&m2, 2)]), "registered registered");
    minion.restart();
    wait_until("a second reading", || m1.run(&["resource.refresh", "edge"]).code == 0);
    m3.start();
    assert_eq!(runs_after(&fleet, glob, &[(&m3, 2)]), "registered registered");
}

#[test]
fn a_push_or_an_outage_of_a_git_remote_is_one_reaction() {
    let (fleet, glob) = (Fleet::new(), "brine/git/*");
    let repository = Repository::new(&fleet, "states");
    let first = repository.commit(&[("a.sls", "1")]);
    let mut settings = recording_settings(&fleet, glob);
    settings["fileserver_backend"] = json!(["gitfs"]);
    settings["gitfs_remotes"] = json!([{repository.url(): [{"base": "main"}]}]);
    settings["gitfs_update_interval"] = 3600.into();
    let [m1, m2, mut m3] = fleet.cluster(settings);
    let keys = [&m1, &m2, &m3].map(|master| last_key(master, glob, 1));
    assert!(keys[0] == keys[1] && keys[1] == keys[2], "{keys:?}");
    let _minion = fleet.minion("edge", &[&m1], json!({}));
    let runs = |m3: &Master, count| {
        let all = runs_after(&fleet, glob, &[(&m1, count), (&m2, count), (m3, count)]);
        // The first fetch may have come before there was a minion to react on.
        Vec::from_iter(all.rsplit(' ').take(count - 1).map(str::to_owned)).join(" ")
            + if all.split(' ').count() > count { " and more" } else { "" }
    };

    repository.commit(&[("a.sls", "2")]);
    m1.answer(&["fileserver.update"]);
    assert_eq!(runs(&m3, 2), "update");

    // Reverting is a change too, and a member that was down sees it later than the others.
    m3.stop();
    repository.git(&["reset", "--quiet", "--hard", &first]);
    m1.answer(&["fileserver.update"]);
    let key = last_key(&m1, glob, 3);
    assert_ne!(key, keys[0]);
    m3.start();
    assert_eq!(last_key(&m3, glob, 3), key);
    assert_eq!(runs(&m3, 3), "update update");

    let away = fleet.dir().join("away");
    fs::rename(repository.path(), &away).unwrap();
    wait_until_formed(&[&m1, &m2, &m3]);
    m1.run(&["fileserver.update"]).fails(1, "cannot update");
    assert_eq!(runs(&m3, 4), "error update update");
    fs::rename(away, repository.path()).unwrap();
    m1.answer(&["fileserver.update"]);
    assert_eq!(runs(&m3, 5), "update error update update");
}

#[test]
fn members_of_two_releases_each_log_the_changes() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "states");
    repository.commit(&[("a.sls", "1")]);
    let remotes = json!([{repository.url(): [{"base": "main"}]}]);
    let mut masters: [_; 2] =
        fleet.prepare_cluster(json!({"fileserver_backend": ["gitfs"], "gitfs_remotes": remotes}));
    masters[0].use_previous_release(true);
    masters.iter_mut().for_each(|master| master.start());
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let _minions = [("a", &masters[0]), ("b", &masters[1])]
        .map(|(id, master)| fleet.minion(id, &[master], from_file(&file)));
    repository.commit(&[("a.sls", "2")]);
    masters[1].answer(&["fileserver.update"]);
    for glob in ["brine/git/update", "brine/resource/*/registered"] {
        assert_eq!(last_key(&masters[0], glob, 2), Value::Null);
        assert!(last_key(&masters[1], glob, 2).is_string());
    }
}

#[test]
fn a_member_that_joins_logs_the_inventories_that_it_copies_as_history() {
    let (fleet, glob) = (Fleet::new(), "brine/resource/*");
    let [m1, m2, mut m3] = fleet.cluster(json!({}));
    let file = fleet.write("vms.jsonl", vms(0..10, "red"));
    let _minion = fleet.minion("edge", &[&m1], from_file(&file));
    last_key(&m2, glob, 1);
    wipe(&mut m3);
    m3.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    fleet.write("vms.jsonl", vms(0..10, "blue"));
    last_key(&m3, glob, 2);
    let is_history = m3.events(glob).into_iter().map(|(_, body)| body["history"] == true);
    assert_eq!(Vec::from_iter(is_history), [true, false]);
}
