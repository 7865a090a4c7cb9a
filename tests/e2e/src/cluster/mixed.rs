//! Raft between this release and the last one, which uses another version of openraft.

use std::thread;

use brine_harness::wait_for;
use brine_runtime::arguments;
use brine_runtime::ipc::Replies;
use brine_wire::Call;
use redb::{ReadableDatabase, ReadableTableMetadata, TableDefinition};
use serde::Serialize;
use serde::de::IgnoredAny;

use super::*;

/// openraft builds a snapshot after this many entries.
const SNAPSHOT_ENTRIES: usize = 5000;

/// It then purges the log, except for this many entries.
const KEPT_ENTRIES: u64 = 1000;

#[test]
fn a_leader_of_the_last_release_leads_followers_of_this_one() {
    run_mixed_cluster(true);
}

#[test]
fn a_leader_of_this_release_leads_followers_of_the_last_one() {
    run_mixed_cluster(false);
}

fn run_mixed_cluster(is_leader_old: bool) {
    let fleet = Fleet::new();
    let Some(mut masters) = fleet.previous_cluster::<3>(json!({})) else { return };
    let upgraded = if is_leader_old { 1..3 } else { 0..1 };
    for master in &mut masters[upgraded] {
        master.stop();
        master.use_previous_release(false);
        master.start();
    }
    elect_first(&mut masters);
    commit_through_each(&fleet, &masters.each_ref(), "first");

    // An empty node joins after the log is purged, so it needs a snapshot.
    commit_many(&masters[0], SNAPSHOT_ENTRIES + 100);
    wipe(&mut masters[2]);
    masters[2].start();
    wait_until_formed(&masters.each_ref());
    assert_eq!(masters[2].answer(&["plan.list"]), masters[0].answer(&["plan.list"]));
    masters[2].stop();
    assert!(log_length(&masters[2]) < KEPT_ENTRIES, "it has replayed the log");
    masters[2].start();
    wait_until_formed(&masters.each_ref());

    // The followers elect a leader, and the former leader catches up with it.
    masters[0].kill();
    commit_through_each(&fleet, &[&masters[1], &masters[2]], "second");
    masters[0].start();
    elect_first(&mut masters);
    for master in &masters {
        assert_eq!(master.answer(&["plan.show", "second-m3"])["leader"], "second-m3");
        master.wait_for_answer(&["status"], |status| status["problems"] == json!([]));
    }

    // A leader that is removed transfers its leadership first.
    masters[1].answer(&["cluster.remove", masters[0].id()]);
    wait_until_formed(&[&masters[1], &masters[2]]);
    commit_through_each(&fleet, &[&masters[1], &masters[2]], "third");
}

/// Makes the first master the leader, with the vote of a follower whose log is too short to win.
fn elect_first(masters: &mut [Master; 3]) {
    loop {
        wait_until_formed(&masters.each_ref());
        let now = members(&masters[0]);
        let (leader, follower) = match masters.iter().position(|it| now["leader"] == it.id()) {
            Some(0) => return,
            Some(leader) => (leader, 3 - leader),
            None => continue,
        };
        masters[follower].kill();
        set_plan(&masters[0], "election");
        masters[leader].kill();
        masters[follower].start();
        set_plan(&masters[0], "election");
        masters[leader].start();
    }
}

/// Sets a plan whose one unit is the minion of the same name. It retries during an election.
#[track_caller]
fn set_plan(master: &Master, name: &str) {
    let set = ["plan.set", name, "units=1", &format!("tgt={name}")];
    wait_until("a plan to be committed", || master.run(&set).code == 0);
}

/// Commits a plan and a key through each master, and checks that all of them have both.
#[track_caller]
fn commit_through_each(fleet: &Fleet, masters: &[&Master], prefix: &str) {
    for proposer in masters {
        let name = format!("{prefix}-{}", proposer.id());
        set_plan(proposer, &name);
        let _minion = fleet.minion(&name, &[proposer], json!({}));
        for master in masters {
            master.wait_for_answer(&["plan.show", &name], |plan| plan["leader"] == *name);
            wait_until("the key", || listed(master, "minions").to_string().contains(&name));
        }
    }
}

/// Uses the master's socket directly, since starting a program for each entry would take minutes.
fn commit_many(master: &Master, entries: usize) {
    const CLIENTS: usize = 50;

    #[derive(Serialize)]
    enum Request {
        Run { call: Call, wants_json: bool },
    }

    let call = arguments::parse("plan.set", &["filler", "units=1", "tgt=none"].map(String::from));
    let request = Request::Run { call, wants_json: true };
    let sockets = master.dir().join("run/brine/master");
    let commit = || Replies::<IgnoredAny>::request("brine-master", &sockets, &request)?.only_item();
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                for _ in 0..entries.div_ceil(CLIENTS) {
                    wait_for("an entry to be committed", || commit().ok());
                }
            });
        }
    });
}

/// The number of entries in the Raft log of a stopped master.
fn log_length(master: &Master) -> u64 {
    let database = redb::Database::open(master.data_dir().join("consensus.redb")).unwrap();
    let log = TableDefinition::<u64, &[u8]>::new("log");
    database.begin_read().unwrap().open_table(log).unwrap().len().unwrap()
}
