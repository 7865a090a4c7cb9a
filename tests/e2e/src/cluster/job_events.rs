//! Each member logs each event of a job once, whichever member started the job.

use std::fs;

use brine_harness::{previous_release, wait_for};

use super::*;
use crate::events::sharing::flood;
use crate::events::{back_up, send};

/// Runs `test.echo`, and returns the job's id.
fn echo(master: &Master, minion: &str, text: &str) -> String {
    master.job(&[minion, "test.echo", text]);
    let is_its = |(_, body): &(String, Value)| body["return"] == text;
    let (_, body) = wait_for("its event", || master.events("salt/job/*").into_iter().find(is_its));
    body["jid"].as_str().unwrap().to_owned()
}

/// Waits for the job's two events, and returns them without the fields that each log adds.
#[track_caller]
fn events_of(master: &Master, jid: &str) -> Vec<(String, Value)> {
    let glob = format!("salt/job/{jid}/*");
    wait_until(&format!("{glob} at {}", master.id()), || master.events(&glob).len() >= 2);
    let mut events = master.events(&glob);
    for (_, body) in &mut events {
        body.as_object_mut().unwrap().retain(|field, _| field != "seq" && field != "_stamp");
    }
    assert_eq!(events.len(), 2, "{events:?}");
    events
}

#[test]
fn every_member_logs_the_events_of_jobs_and_scheduled_runs_once_also_one_that_was_away() {
    let fleet = Fleet::new();
    let [mut m1, m2, mut m3] = fleet.cluster(json!({}));
    m3.kill();
    let once = json!({"function": "test.echo", "args": ["timed"], "days": 1, "run_on_start": true});
    let settings = json!({"dummy_resource_count": 3, "schedule": {"once": once}});
    let web = fleet.minion("web", &[&m2], settings);
    m1.wait_for_count(json!({"dummy": 3}));
    wait_for_ping(&m1, &web);
    m1.job(&["-C", "T@dummy", "test.ping"]);
    let first = echo(&m1, "web", "first");
    m1.restart();
    wait_for_ping(&m1, &web);
    let jobs = [first, echo(&m1, "web", "second"), echo(&m2, "web", "third")];
    m3.start();

    for master in [&m1, &m2, &m3] {
        jobs.iter().for_each(|jid| assert_eq!(events_of(master, jid), events_of(&m2, jid)));
        let scheduled =
            || master.events("salt/job/*").iter().filter(|it| it.1["schedule"] == "once").count();
        wait_until("the scheduled run", || scheduled() > 0);
        assert_eq!((scheduled(), master.events("brine/job/*/resources/web").len()), (1, 1));
        assert!(master.events("*/gap").is_empty());
    }
}

#[test]
fn a_chain_of_rules_on_returns_runs_each_step_once_with_one_job_of_each_member() {
    let fleet = Fleet::new();
    let runs = fleet.write("runs", "");
    let rule = format!(
        "{{% if data['return'] in ['x', 'xx', 'xxx'] %}}
next:
  local.cmd.run:
    - tgt: web
    - args:
      - cmd: echo {{{{ data['return'] }}}}x | tee -a {}
{{% endif %}}",
        runs.display()
    );
    let masters: [_; 3] =
        fleet.cluster(json!({"reactor": {"salt/job/*/ret/web": fleet.write("rule.sls", rule)}}));
    let _web = fleet.minion("web", &masters.each_ref(), json!({}));
    masters[0].job(&["web", "test.echo", "x"]);

    for master in &masters {
        let last =
            || master.events("salt/job/*").iter().filter(|it| it.1["return"] == "xxxx").count();
        wait_until("the last step's returns", || last() >= 3);
        master.wait_for_answer(&["status"], |now| now["events"]["reactor_lag"] == 0);
        let rule = master.answer(&["reactor.list"])[0].take();
        assert_eq!([&rule["events"], &rule["reactions"]], [4, 3]);
    }
    assert_eq!(fs::read_to_string(runs).unwrap(), "xx\nxxx\nxxxx\n");
}

#[test]
fn a_restored_member_gets_back_the_events_of_its_own_jobs_and_its_new_ones_reach_the_others() {
    let fleet = Fleet::new();
    let [mut m1, m2, m3] = fleet.cluster(json!({}));
    let web = fleet.minion("web", &[&m1, &m2], json!({}));
    let kept = echo(&m1, "web", "kept");
    let restore = back_up(&fleet, &mut m1);
    wait_until_formed(&[&m1, &m2, &m3]);
    wait_for_ping(&m1, &web);
    let lost = echo(&m1, "web", "lost");
    events_of(&m2, &lost);
    restore(&mut m1);
    // A backup has no lock file, which is how a master detects a restore.
    fs::remove_file(m1.data_dir().join("lock")).unwrap();
    m1.start();
    wait_until_formed(&[&m1, &m2, &m3]);
    wait_for_ping(&m1, &web);
    let jobs = [kept, lost, echo(&m1, "web", "new")];

    for master in [&m1, &m2, &m3] {
        jobs.iter().rev().for_each(|jid| drop(events_of(master, jid)));
        assert!(master.events("brine/log/gap").is_empty());
    }
}

#[test]
fn a_member_that_was_down_during_a_flood_gets_other_senders_events_and_a_report_of_the_rest() {
    let fleet = Fleet::new();
    let [m1, m2, mut m3] = fleet.cluster(json!({"event_log_max_bytes": 300_000}));
    let [quiet, mut loud] = ["quiet", "loud"].map(|id| fleet.minion(id, &[&m1], json!({})));
    wait_until("both starts", || m3.events("salt/minion/*/start").len() == 2);
    m3.kill();
    send(&quiet, "only", &[]).ok();
    let early = echo(&m1, "quiet", "early");
    let large = "head -c 50000 /dev/zero | tr '\\0' x";
    (0..4).for_each(|_| drop(m1.job(&["loud", "cmd.run", large])));
    flood(&loud, 20, 40_000);
    loud.kill();
    let late = echo(&m1, "quiet", "late");
    assert!(m1.events("salt/job/*/ret/loud").is_empty());
    events_of(&m2, &late);
    m3.start();

    [&late, &early].iter().for_each(|jid| drop(events_of(&m3, jid)));
    assert_eq!(m3.events("app/only").len(), 1);
    let missed = |tag| m3.events(tag).iter().map(|it| it.1["count"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(missed("brine/log/gap"), 4);
    assert_eq!(missed("brine/outbox/loud/gap") + m3.events("app/flood/*").len() as u64, 20);
}

#[test]
fn a_member_of_the_last_release_copies_the_events_of_an_upgraded_members_jobs() {
    let Some(_) = previous_release() else { return };
    let fleet = Fleet::new();
    let mut masters: [_; 3] = fleet.prepare_cluster(json!({}));
    for master in &mut masters {
        master.use_previous_release(true);
        master.start();
    }
    wait_until_formed(&masters.each_ref());
    let web = fleet.minion("web", &[&masters[2]], json!({}));
    for master in &mut masters[..2] {
        master.stop();
        master.use_previous_release(false);
        master.start();
    }
    wait_for_ping(&masters[0], &web);
    let jid = echo(&masters[0], "web", "mixed");
    send(&web, "after", &[]).ok();
    for master in &masters {
        wait_until("the minion's event", || master.events("app/after").len() == 1);
        assert_eq!(events_of(master, &jid), events_of(&masters[0], &jid));
    }
}
