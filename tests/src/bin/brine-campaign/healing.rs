//! Lets the fleet settle once all is mended, and records what it then holds.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brine_tests::harness::Master;
use serde_json::Value;

use crate::checker::last_editions;
use crate::history::{Fact, Holdings};
use crate::stage::{Stage, runs_file};
use crate::work::{Desk, EVENT_TAG, Work};

/// Whether it has come to rest in time.
pub(crate) fn wait(work: &Work, patience: Duration) -> bool {
    let (began, wanted) = (Instant::now(), last_editions(&work.history.entries()));
    let is_drained = |minion: &Desk| {
        let status = minion.answer("brine-call", &["status.masters"]).unwrap_or_default();
        let mut links = status["local"].as_object().into_iter().flatten();
        links.clone().any(|(_, it)| it["connected"] == true)
            && links.all(|(_, it)| it["backlog"]["events"] == 0)
    };
    let is_in_step = |master: &Desk| {
        master.stamps().as_ref() == Some(&wanted) && digests(master) == digests(&work.masters[0])
    };
    let is_idle = |master: &Desk| {
        let status = master.answer("brine-run", &["status"]).unwrap_or_default();
        status["jobs"]["open"] == 0 && status["events"]["reactor_lag"] == 0
    };
    while began.elapsed() < patience {
        if work.minions.iter().all(is_drained)
            && work.masters.iter().all(is_idle)
            && work.masters.iter().all(is_in_step)
        {
            println!(
                "The fleet agreed {:.1} s after the last fault.",
                began.elapsed().as_secs_f64()
            );
            return true;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    false
}

pub(crate) fn record(stage: &mut Stage, work: &Work, is_soak: bool) {
    stage.revive(&work.history);
    let digests = Vec::from_iter(work.masters.iter().map(digests));
    for ((master, desk), digests) in stage.masters.iter().zip(&work.masters).zip(digests) {
        desk.run("brine-run", &["git_pillar.update"]);
        let mut events = BTreeMap::<_, Vec<_>>::new();
        for (_, body) in master.events(EVENT_TAG) {
            let minion = body["id"].as_str().unwrap_or_default().to_owned();
            events.entry(minion).or_default().extend(body["data"]["n"].as_u64());
        }
        let keys = master.key(&["--out=json", "-L"]).ok().json()["minions"].take();
        let jobs = work.history.entries().into_iter().filter_map(|entry| match entry.fact {
            Fact::Job { token, jid: Some(jid), .. } if !is_soak => {
                Some((returned(master, &jid, &token), token))
            }
            _ => None,
        });
        work.history.note(Fact::Held(Holdings {
            master: desk.id.clone(),
            events,
            returns: jobs.map(|(minions, token)| (token, minions.into_iter().collect())).collect(),
            stamps: desk.stamps().unwrap_or_default(),
            keys: serde_json::from_value(keys).expect("it is a list of ids"),
            digests,
            pillar: desk.answer("brine-run", &["pillar.show_pillar", "web0"]).unwrap_or_default(),
        }));
    }
    for minion in &stage.minions {
        let runs = std::fs::read_to_string(runs_file(minion)).unwrap_or_default();
        let tokens = runs.lines().map(str::to_owned).collect();
        work.history.note(Fact::Ran { minion: minion.id().into(), tokens });
    }
}

fn returned(master: &Master, jid: &str, token: &str) -> Vec<String> {
    let returns = master.run(&["--out=json", "jobs.lookup_jid", jid]).stdout.parse::<Value>();
    let returns = returns.unwrap_or_default();
    let own = returns.as_object().into_iter().flatten().filter(|(_, it)| *it == token);
    own.map(|(minion, _)| minion.clone()).collect()
}

fn digests(master: &Desk) -> Value {
    let status = master.answer("brine-run", &["cluster.status"]).unwrap_or_default();
    let banks = status["banks"].as_object().into_iter().flatten();
    banks.map(|(name, bank)| (name.clone(), bank["digest"].clone())).collect()
}
