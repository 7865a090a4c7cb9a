//! Many events at once, while masters are killed and links are cut.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use brine_harness::{Fleet, Minion, Relay, wait_until};
use brine_runtime::arguments;
use brine_runtime::ipc::Replies;
use serde_json::{Value, json};

const EVENTS: usize = 10_000;

/// Senders that start a `brine-call` for each event, and how many each sends.
const CALLERS: usize = 8;
const EVENTS_PER_CALLER: usize = 50;

/// Senders that send each event through the daemon, as a job does.
const DAEMON_SENDERS: usize = 48;
const EVENTS_PER_DAEMON_SENDER: usize = (EVENTS - CALLERS * EVENTS_PER_CALLER) / DAEMON_SENDERS;

const FAULTS: usize = 18;

#[test]
fn ten_thousand_events_reach_three_masters_once_and_in_order_through_kills_and_cuts() {
    let fleet = Fleet::new();
    let mut masters = ["m1", "m2", "m3"].map(|id| fleet.master(id, json!({})));
    let relays = masters.each_ref().map(|it| Relay::new(fleet.free_address(), it.address()));
    let settings = json!({"master": relays.each_ref().map(Relay::address)});
    let minion = fleet.minion("a", &masters.each_ref(), settings);

    let sent = AtomicUsize::new(0);
    thread::scope(|scope| {
        for sender in 0..CALLERS + DAEMON_SENDERS {
            let (minion, sent) = (&minion, &sent);
            scope.spawn(move || {
                let (count, send): (_, fn(&Minion, &[String])) = match sender < CALLERS {
                    true => (EVENTS_PER_CALLER, send_by_call),
                    false => (EVENTS_PER_DAEMON_SENDER, send_by_daemon),
                };
                for number in 0..count {
                    send(minion, &[format!("app/{sender}"), format!("number={number}")]);
                    sent.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        // Each fault lasts until the next, so that some events are sent during it.
        let reach = |step| {
            let mark = step * EVENTS / (FAULTS + 2);
            wait_until("more events to be sent", || sent.load(Ordering::Relaxed) >= mark);
        };
        reach(1);
        for fault in 0..FAULTS {
            let (master, relay) = (&mut masters[fault % 3], &relays[fault % 3]);
            match fault % 2 {
                0 => master.kill(),
                // The master receives batches, but their acknowledgements are lost when the link is
                // cut.
                _ => relay.hold_down_after(0),
            }
            reach(fault + 2);
            relay.cut();
            if fault % 2 == 0 {
                master.start();
            }
            relay.heal();
        }
    });

    wait_until("the service to deliver its backlog", || {
        let links = minion.answer(&["status.masters"]);
        links.as_object().unwrap().values().all(|link| link["backlog"]["events"] == 0)
    });
    let logs = masters.each_ref().map(|master| {
        let events = master.events("app/*").into_iter();
        Vec::from_iter(events.map(|(tag, mut body)| (tag, body["data"]["number"].take())))
    });
    assert_eq!(logs.each_ref().map(Vec::len), [EVENTS; 3]);
    assert!(logs[0] == logs[1] && logs[0] == logs[2], "the logs differ in their order");
    let mut next = [0; CALLERS + DAEMON_SENDERS];
    for (tag, number) in &logs[0] {
        let next = &mut next[tag["app/".len()..].parse::<usize>().unwrap()];
        assert_eq!(*number, *next, "of {tag}");
        *next += 1;
    }
}

fn send_by_call(minion: &Minion, words: &[String]) {
    let outcome = minion.call(&["--timeout=0.3", "event.send", &words[0], &words[1]]);
    if outcome.code != 0 {
        outcome.fails(1, "it is queued");
    }
}

/// Uses the daemon's socket directly, since starting a program for each event would take minutes.
pub(crate) fn send_by_daemon(minion: &Minion, words: &[String]) {
    let (sockets, call) =
        (minion.dir().join("run/brine/minion"), arguments::parse("event.send", words));
    let answer: Value =
        Replies::request("brine-minion", &sockets, &call).unwrap().only_item().unwrap();
    assert!(answer["value"] == true || answer.to_string().contains("it is queued"), "{answer}");
}
