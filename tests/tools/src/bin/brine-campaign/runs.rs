//! Batches and orchestration runs, which other members take over, and how they ended.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::history::{Observation, Progress};
use crate::workload::{Client, Workload};

impl Workload {
    /// `sls` is `steps`, or `endless` for a run that never ends.
    pub(crate) fn start_run(&self, master: &Client, sls: &str, targets: &str, number: u64) {
        let token = format!("run{number}");
        let pillar = format!("pillar={}", json!({"token": token, "targets": targets}));
        self.history.time(|| {
            let started =
                master.answer("brine-run", &["--async", "state.orchestrate", sls, &pillar])?;
            let (jid, targets) = (started["jid"].as_str()?.into(), targets.into());
            Some(Observation::Started { is_batch: false, token, jid, targets })
        });
    }

    pub(crate) fn start_batch(&self, master: &Client, targets: &str) {
        let token = format!("batch{}", self.next_number());
        let command = format!("sleep 0.4; echo {token} >> $RUNS");
        self.history.time(|| {
            let flags = ["--async", "-t2", "-b1", "-L", targets, "cmd.run", &command];
            let output = master.run("brine", &flags);
            let mut words = output.stdout.split(|it: char| !it.is_ascii_digit());
            let jid = words.find(|word| word.len() == 20)?.into();
            Some(Observation::Started { is_batch: true, token, jid, targets: targets.into() })
        });
    }

    /// The jids of the runs that were started.
    pub(crate) fn runs(&self) -> Vec<String> {
        let runs = self.history.entries().into_iter().filter_map(|entry| match entry.fact {
            Observation::Started { is_batch: false, jid, .. } => Some(jid),
            _ => None,
        });
        runs.collect()
    }

    /// Records what one of the masters says about each batch and run.
    pub(crate) fn record_progress(&self) {
        for (entry, master) in self.history.entries().into_iter().zip(self.masters.iter().cycle()) {
            let Observation::Started { is_batch, token, jid, targets } = entry.fact else {
                continue;
            };
            let progress = match is_batch {
                true => batch_progress(master, &jid, &token),
                false => run_progress(master, &jid, &token, &targets),
            };
            self.history.record(Observation::Ended { master: master.id.clone(), token, progress });
        }
    }
}

pub(crate) fn run_status(master: &Client, jid: &str) -> Value {
    let output = master.run("brine-run", &["state.orchestrate_status", jid]);
    output.stdout.parse().unwrap_or_default()
}

fn batch_progress(master: &Client, jid: &str, token: &str) -> Progress {
    let job = master.answer("brine-run", &["jobs.list_job", jid]).unwrap_or_default();
    let states: BTreeMap<String, String> =
        serde_json::from_value(job["States"].clone()).unwrap_or_default();
    let is_open = |state: &String| ["running", "waiting"].contains(&state.as_str());
    let claims = states.iter().filter_map(|(minion, state)| {
        let has_run = match state.as_str() {
            // A minion with a full disk returns an error instead.
            "returned" if job["Result"][minion]["success"] == true => true,
            "expired" | "not connected" => false,
            _ => return None,
        };
        Some((minion.clone(), token.to_owned(), has_run))
    });
    Progress {
        has_ended: !states.is_empty() && !states.values().any(is_open),
        shown: job["States"].to_string(),
        claims: claims.collect(),
    }
}

fn run_progress(master: &Client, jid: &str, token: &str, targets: &str) -> Progress {
    let (run, mut claims) = (run_status(master, jid), Vec::new());
    for step in run["steps"].as_array().into_iter().flatten() {
        let has_run = match step["status"].as_str() {
            Some("succeeded") => true,
            Some("pending" | "skipped") => false,
            _ => continue,
        };
        let line = format!("{token}-{}", step["id"].as_str().unwrap_or_default());
        claims.extend(targets.split(',').map(|minion| (minion.to_owned(), line.clone(), has_run)));
    }
    let has_ended = run["status"] == "succeeded" || run["status"] == "failed";
    Progress { has_ended, shown: run["status"].to_string(), claims }
}
