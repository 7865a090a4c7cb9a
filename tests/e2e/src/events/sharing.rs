//! A full log evicts the events of the sender that uses the most space.

use brine_harness::{Fleet, Master, Minion, SmallDisk, previous_release, wait_until};
use serde_json::json;

use super::storm::send_by_daemon;
use super::{logged, send};

const SMALL_LOG: u64 = 300_000;

/// Sends the events `app/flood/0` and so on through the daemon, each of about `bytes` bytes.
pub(crate) fn flood(minion: &Minion, count: usize, bytes: usize) {
    for n in 0..count {
        send_by_daemon(minion, &[format!("app/flood/{n}"), format!("text={}", "x".repeat(bytes))]);
    }
}

fn has_event(master: &Master, tag: &str) -> bool {
    logged(master).iter().any(|it| it == tag)
}

#[test]
fn a_flood_evicts_the_flooders_oldest_events_and_readers_are_told_how_many() {
    let fleet = Fleet::new();
    let mut master = fleet.master("m1", json!({"event_log_max_bytes": SMALL_LOG}));
    let [quiet, loud] = ["quiet", "loud"].map(|id| fleet.minion(id, &[&master], json!({})));
    send(&quiet, "before", &[]).ok();
    flood(&loud, 20, 40_000);
    send(&quiet, "between", &[]).ok();
    master.restart();
    flood(&loud, 30, 40_000);
    wait_until("the last event", || has_event(&master, "flood/29"));

    let tags = logged(&master);
    assert_eq!(tags[..2], ["before", "between"]);
    assert_eq!(tags[2..], Vec::from_iter((23..30).map(|n| format!("flood/{n}"))));
    assert_eq!(master.events("salt/key").len(), 2);
    let all = master.run(&["state.event", "since=0", "follow=False", "quiet=True"]).ok();
    let counts = all.stderr.lines().filter_map(|line| line.split_once(" events have left the log"));
    let missed: u64 =
        counts.map(|(text, _)| text.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
    let held = master.events("*");
    assert!(missed >= 43, "{all:?}");
    assert_eq!(held.last().unwrap().1["seq"], missed + held.len() as u64);
    assert_eq!(master.run(&["state.event", "follow=False", "quiet=True"]).ok().stderr, "");
}

#[test]
fn the_returns_of_jobs_and_of_a_schedule_count_against_the_minion_that_returned() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({"event_log_max_bytes": SMALL_LOG}));
    let quiet = fleet.minion("quiet", &[&master], json!({}));
    send(&quiet, "only", &[]).ok();
    master.job(&["quiet", "test.echo", "only"]);
    let large = "head -c 50000 /dev/zero | tr '\\0' x";
    let mut loud = fleet.minion("loud", &[&master], json!({}));
    (0..8).for_each(|_| drop(master.job(&["loud", "cmd.run", large])));
    let job = json!({"function": "cmd.run", "args": [large], "seconds": 1});
    let schedule = serde_json::Map::from_iter((0..8).map(|n| (format!("job{n}"), job.clone())));
    loud.configure(json!({"schedule": schedule}));
    loud.restart();
    wait_until("scheduled returns to replace the others", || {
        master.events("salt/job/*/ret/loud").iter().all(|(_, it)| it["schedule"].is_string())
    });

    assert_eq!(logged(&master), ["only"]);
    assert_eq!(master.events("salt/job/*/ret/quiet").len(), 1);
    assert_eq!(master.events("salt/job/*/new").len(), 9);
}

#[test]
fn a_flood_under_default_settings_does_not_fill_a_small_disk() {
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({}));
    let Some(_disk) = SmallDisk::under(&master) else { return };
    master.start();
    let [quiet, loud] = ["quiet", "loud"].map(|id| fleet.minion(id, &[&master], json!({})));
    send(&quiet, "only", &[]).ok();
    flood(&loud, 50, 600_000);
    wait_until("the last event", || master.events("app/flood/49").len() == 1);

    assert_eq!(master.events("app/only").len(), 1);
    assert_eq!(master.job(&["quiet", "test.ping"]), json!({"quiet": true}));
    assert_eq!(master.answer(&["status"])["process"]["writes_failed"], 0);
}

#[test]
fn the_events_that_the_last_release_logged_count_against_their_senders_too() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let mut master = fleet.prepare_master("m1", json!({"event_log_max_bytes": SMALL_LOG}));
    master.use_previous_release(true);
    master.start();
    let [quiet, loud] = ["quiet", "loud"].map(|id| fleet.minion(id, &[&master], json!({})));
    send(&quiet, "only", &[]).ok();
    flood(&loud, 6, 40_000);
    master.stop();
    master.use_previous_release(false);
    master.start();
    assert_eq!(logged(&master).len(), 7);

    flood(&loud, 20, 40_000);
    wait_until("the last event", || has_event(&master, "flood/19"));
    assert_eq!(logged(&master)[..2], ["only", "flood/13"]);
}
