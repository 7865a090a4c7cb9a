//! Waits for the fleet to converge after the last fault, and records its final state.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brine_harness::Master;
use serde_json::Value;

use crate::checker::last_versions;
use crate::history::{MasterState, Observation};
use crate::runs::run_status;
use crate::testbed::{EVENT_TAG, Testbed, runs_file};
use crate::workload::{Client, Workload};

/// Returns whether the fleet converged in time.
pub(crate) fn wait(workload: &Workload, timeout: Duration) -> bool {
    let (began, wanted) = (Instant::now(), last_versions(&workload.history.entries()));
    let is_drained = |minion: &Client| {
        let status = minion.answer("brine-call", &["status.masters"]).unwrap_or_default();
        let mut links = status["local"].as_object().into_iter().flatten();
        links.clone().any(|(_, it)| it["connected"] == true)
            && links.all(|(_, it)| it["backlog"]["events"] == 0)
    };
    let is_in_sync = |master: &Client| {
        master.stamps().as_ref() == Some(&wanted)
            && digests(master) == digests(&workload.masters[0])
    };
    let is_idle = |master: &Client| {
        let status = master.answer("brine-run", &["status"]).unwrap_or_default();
        status["jobs"]["open"] == 0 && status["events"]["reactor_lag"] == 0
    };
    let mut runs = workload.runs();
    while began.elapsed() < timeout {
        runs.retain(|jid| run_status(&workload.masters[0], jid)["status"] == "running");
        if runs.is_empty()
            && workload.minions.iter().all(is_drained)
            && workload.masters.iter().all(is_idle)
            && workload.masters.iter().all(is_in_sync)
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

pub(crate) fn record(testbed: &mut Testbed, workload: &Workload, is_soak: bool) {
    testbed.restart_dead(&workload.history);
    let digests = settled_digests(&workload.masters);
    for ((master, client), digests) in testbed.masters.iter().zip(&workload.masters).zip(digests) {
        client.run("brine-run", &["git_pillar.update"]);
        let mut events = BTreeMap::<_, Vec<_>>::new();
        for (_, body) in master.events(EVENT_TAG) {
            let minion = body["id"].as_str().unwrap_or_default().to_owned();
            events.entry(minion).or_default().extend(body["data"]["n"].as_u64());
        }
        let keys = master.key(&["--out=json", "-L"]).ok().json()["minions"].take();
        let jobs = workload.history.entries().into_iter().filter_map(|entry| match entry.fact {
            Observation::Job { token, jid: Some(jid), .. } if !is_soak => {
                Some((returned(master, &jid, &token), token))
            }
            _ => None,
        });
        workload.history.record(Observation::Held(MasterState {
            master: client.id.clone(),
            events,
            returns: jobs.map(|(minions, token)| (token, minions.into_iter().collect())).collect(),
            stamps: client.stamps().unwrap_or_default(),
            keys: serde_json::from_value(keys).expect("it is a list of ids"),
            digests,
            pillar: client.answer("brine-run", &["pillar.show_pillar", "web0"]).unwrap_or_default(),
        }));
    }
    if !is_soak {
        workload.record_progress();
    }
    for minion in &testbed.minions {
        let runs = std::fs::read_to_string(runs_file(minion)).unwrap_or_default();
        let tokens = runs.lines().map(str::to_owned).collect();
        workload.history.record(Observation::Ran { minion: minion.id().into(), tokens });
    }
}

fn returned(master: &Master, jid: &str, token: &str) -> Vec<String> {
    let returns = master.run(&["--out=json", "jobs.lookup_jid", jid]).stdout.parse::<Value>();
    let returns = returns.unwrap_or_default();
    let matching = returns.as_object().into_iter().flatten().filter(|(_, it)| *it == token);
    matching.map(|(minion, _)| minion.clone()).collect()
}

/// Each master's digests. The queries of [`wait`] are jobs, so this gives them time to replicate.
fn settled_digests(masters: &[Client]) -> Vec<Value> {
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        let all = Vec::from_iter(masters.iter().map(digests));
        if all.iter().all(|it| *it == all[0]) || Instant::now() >= deadline {
            return all;
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

fn digests(master: &Client) -> Value {
    let status = master.answer("brine-run", &["cluster.status"]).unwrap_or_default();
    let banks = status["banks"].as_object().into_iter().flatten();
    banks.map(|(name, bank)| (name.clone(), bank["digest"].clone())).collect()
}
