//! Formats the status as one screen of text.

use std::time::Duration;

use brine_runtime::table::Columns;
use indicatif::{HumanBytes, HumanCount as Count, HumanDuration};

use super::{JobStats, MasterStatus, MinionStats};
use crate::query::fleet::abbreviated_list;

/// The limit on rows under one label.
const MAX_ROWS: usize = 8;

impl MasterStatus {
    pub(crate) fn screen(&self) -> String {
        let Self { id, version, resources, queries, events, process, .. } = self;
        let MinionStats { accepted, pending, sessions, .. } = self.minions;
        let JobStats { started, open, succeeded, failed } = self.jobs;
        let state = if self.ready { "ready" } else { "NOT READY" };
        let types =
            resources.by_type.iter().map(|(rtype, count)| format!("{} {rtype}", Count(*count)));
        let types = Some(abbreviated_list(types)).filter(|types| !types.is_empty());
        let mean = queries.seconds * 1e3 / queries.count.max(1) as f64;
        let reactor =
            events.reactor_lag.map(|lag| format!(", {} wait for the reactor", Count(lag)));
        let bytes = |bytes: Option<u64>| bytes.map_or("?".into(), |it| HumanBytes(it).to_string());
        let sections = [
            (
                "master",
                vec![format!(
                    "{id}, {state}; Brine {version}, up for {}",
                    human_duration(self.uptime)
                )],
            ),
            ("cluster", self.cluster_rows()),
            (
                "minions",
                vec![format!("{sessions} connected here, {accepted} accepted, {pending} pending")],
            ),
            ("resources", vec![types.unwrap_or_else(|| "none".into())]),
            (
                "registrations",
                vec![format!(
                    "{} committed, {} failed, {} under way",
                    Count(resources.registrations),
                    Count(resources.registrations_failed),
                    resources.registering
                )],
            ),
            ("queries", vec![format!("{}, in {mean:.1} ms on average", Count(queries.count))]),
            (
                "jobs",
                vec![format!(
                    "{} started, {open} open; {} returns succeeded, {} failed",
                    Count(started),
                    Count(succeeded),
                    Count(failed)
                )],
            ),
            (
                "events",
                vec![format!("{} logged{}", Count(events.logged), reactor.unwrap_or_default())],
            ),
            ("git", self.git_rows()),
            ("api", self.api_rows()),
            (
                "host",
                vec![format!(
                    "{} resident, {} of disk free",
                    bytes(process.resident_bytes),
                    bytes(process.disk_free_bytes)
                )],
            ),
            (
                "problems",
                if self.problems.is_empty() { vec!["none".into()] } else { self.problems.clone() },
            ),
        ];
        let rows = sections.into_iter().flat_map(|(label, mut texts)| {
            if texts.len() > MAX_ROWS {
                let rest = texts.drain(MAX_ROWS - 1..).count();
                texts.push(format!("and {rest} more; see --out=json"));
            }
            let labels = [label].into_iter().chain(std::iter::repeat(""));
            labels.zip(texts).map(|(label, text)| vec![label.to_owned(), text])
        });
        Columns::default().write(&Vec::from_iter(rows))
    }

    fn cluster_rows(&self) -> Vec<String> {
        let head = match (self.cluster.planned, &self.cluster.leader) {
            (1, _) => "this master alone".into(),
            (planned, Some(leader)) => format!("{planned} planned, led by {leader}"),
            (planned, None) => format!("{planned} planned, with no leader"),
        };
        let peers = self.cluster.peers.iter().map(|(id, peer)| {
            match (peer.connected, peer.event_lag.unwrap_or(0), peer.lag.values().sum::<usize>()) {
                (false, ..) => format!("{id} is unreachable"),
                (_, 0, 0) => format!("{id} is up to date"),
                (_, events, slots) => {
                    format!("{id} is behind by {} events and {slots} slots", Count(events))
                }
            }
        });
        [head].into_iter().chain(peers).collect()
    }

    fn api_rows(&self) -> Vec<String> {
        let Some(api) = &self.api else { return Vec::new() };
        let fingerprint = api.fingerprint.iter().map(|digits| format!("SHA-256 {digits}"));
        [api.url.clone()].into_iter().chain(fingerprint).collect()
    }

    fn git_rows(&self) -> Vec<String> {
        let remotes =
            self.git.iter().flat_map(|(purpose, all)| all.iter().map(move |it| (purpose, it)));
        let rows = remotes.map(|(purpose, (name, remote))| match (&remote.commit, remote.age) {
            (Some(commit), Some(age)) => {
                format!(
                    "{purpose} from {name}: {commit:.10}, confirmed {} ago",
                    human_duration(age)
                )
            }
            _ => format!("{purpose} from {name}: no commit"),
        });
        rows.collect()
    }
}

fn human_duration(seconds: u64) -> HumanDuration {
    HumanDuration(Duration::from_secs(seconds))
}
