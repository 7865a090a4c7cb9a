//! Checks a recorded history against Brine's guarantees. It runs no commands.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use crate::history::{HistoryEntry, MasterState, Observation, Stamps};
use crate::testbed::PILLAR_KEYS;

const NOTHING_LOST: &str = "nothing acknowledged is lost";
const EVENT_ONCE: &str = "each event is logged once and in order";
const JOB_ONCE: &str = "no job or reaction runs twice, or after it was given up";
const STEP_ONCE: &str = "no step or batch runs twice on a target, or other than as reported";
const RUNS_END: &str = "every run and batch ends";
const INVENTORY_WHOLE: &str = "no inventory is torn";
const PILLAR_WHOLE: &str = "no pillar is torn or empty";
const DELETED_KEY_REFUSED: &str = "no deleted key gets in";
const AGREE: &str = "all masters agree after healing";
const ALIVE: &str = "no daemon ends by itself";
const USAGE_BOUNDED: &str = "memory, descriptors, threads and disk level off";

/// In a soak, the last quarter's median may exceed the second's by this factor, plus the noise
/// allowance.
const GROWTH: f64 = 1.2;

/// How many violations of one guarantee are printed.
const MAX_SHOWN: usize = 5;

#[derive(Default)]
pub(crate) struct Report {
    faults: BTreeMap<String, usize>,
    /// For each guarantee, the number of checks and the violations found.
    guarantees: BTreeMap<&'static str, (usize, Vec<String>)>,
    usage_lines: Vec<String>,
}

/// In a soak the masters drop old events and jobs, so their presence is not checked.
pub(crate) fn check_history(history: &[HistoryEntry], is_soak: bool) -> Report {
    let mut report = Report::default();
    let guarantees = [
        NOTHING_LOST,
        EVENT_ONCE,
        JOB_ONCE,
        STEP_ONCE,
        INVENTORY_WHOLE,
        PILLAR_WHOLE,
        DELETED_KEY_REFUSED,
        AGREE,
    ];
    report.guarantees = guarantees
        .into_iter()
        .chain([if is_soak { USAGE_BOUNDED } else { RUNS_END }])
        .map(|it| (it, Default::default()))
        .collect();
    let states = Vec::from_iter(history.iter().filter_map(|entry| match &entry.fact {
        Observation::Held(state) => Some(state),
        _ => None,
    }));
    report.check_inventories(history);
    report.check_keys(history, &states);
    report.check_runs(history);
    report.check_final_state(history, &states, is_soak);
    for entry in history {
        match &entry.fact {
            Observation::Fault { kind, .. } => *report.faults.entry(kind.clone()).or_default() += 1,
            Observation::Died { service: daemon } => {
                report.check(ALIVE, false, || format!("{daemon}, at {:.1} s", entry.began))
            }
            Observation::Pillar { minion, pillar: Some(pillar) } => {
                let is_consistent = pillar["a"].is_u64()
                    && PILLAR_KEYS.iter().all(|key| pillar[key] == pillar["a"]);
                report.check(PILLAR_WHOLE, is_consistent, || format!("{minion} got {pillar}"));
            }
            Observation::Healed { is_at_rest } => {
                report.check(AGREE, *is_at_rest, || "the fleet did not settle".into())
            }
            Observation::Level { service: daemon, of, noise, samples } => {
                report.check_usage(daemon, of, *noise, samples)
            }
            _ => {}
        }
    }
    report
}

/// The last inventory version that each minion wrote, which every master must end up with.
pub(crate) fn last_versions(history: &[HistoryEntry]) -> Stamps {
    let written = history.iter().filter_map(|entry| match &entry.fact {
        Observation::Written { minion, edition: version, count } => {
            Some((minion, (format!("{minion}/{version}"), *count)))
        }
        _ => None,
    });
    BTreeMap::from_iter(written).into_values().collect()
}

impl Report {
    /// A guarantee that was never checked counts as a failure.
    pub(crate) fn is_clean(&self) -> bool {
        self.guarantees.values().all(|(checks, violations)| *checks > 0 && violations.is_empty())
    }

    fn check(&mut self, guarantee: &'static str, holds: bool, violation: impl FnOnce() -> String) {
        let (checks, violations) = self.guarantees.entry(guarantee).or_default();
        *checks += 1;
        violations.extend((!holds).then(violation));
    }

    /// Relies on the history being sorted by end time.
    fn check_inventories(&mut self, history: &[HistoryEntry]) {
        let (mut sizes, mut acknowledged) = (Stamps::new(), BTreeMap::<_, Vec<(f64, u64)>>::new());
        for HistoryEntry { began, ended, fact } in history {
            match fact {
                Observation::Written { minion, edition: version, count } => {
                    sizes.insert(format!("{minion}/{version}"), *count);
                }
                Observation::Registered { minion, edition: version, master } => {
                    acknowledged.entry((master, minion)).or_default().push((*ended, *version));
                }
                Observation::Counted { master, stamps } => {
                    let seen =
                        Vec::from_iter(stamps.keys().filter_map(|stamp| stamp.split_once('/')));
                    let versions = BTreeMap::from_iter(
                        seen.iter().map(|(minion, it)| (*minion, it.parse().ok())),
                    );
                    let is_consistent = versions.len() == seen.len()
                        && stamps.iter().all(|(it, count)| sizes.get(it) == Some(count));
                    self.check(INVENTORY_WHOLE, is_consistent, || {
                        format!("{master} had {stamps:?} at {began:.1} s")
                    });
                    for ((_, minion), all) in
                        acknowledged.iter().filter(|((at, _), _)| *at == master)
                    {
                        let required =
                            all.iter().rfind(|(at, _)| at < began).map(|(_, version)| *version);
                        if required.is_none() {
                            continue;
                        }
                        let found = versions.get(minion.as_str()).copied().flatten();
                        self.check(NOTHING_LOST, found >= required, || {
                            format!("{master} had version {found:?} of {minion} at {began:.1} s, after {required:?}")
                        });
                    }
                }
                _ => {}
            }
        }
    }

    fn check_keys(&mut self, history: &[HistoryEntry], states: &[&MasterState]) {
        let (mut key_status, mut deleted_since) = (BTreeMap::new(), BTreeMap::new());
        // A refusal only proves something for a guest that has signed on successfully before.
        let mut signed_on = BTreeSet::new();
        for HistoryEntry { began, ended, fact } in history {
            match fact {
                Observation::Accepted { guest } => _ = key_status.insert(guest, Some(true)),
                Observation::Deleted { guest, reached } => {
                    key_status.insert(guest, (!reached.is_empty()).then_some(false));
                    deleted_since.extend(reached.iter().map(|master| ((guest, master), ended)));
                }
                Observation::Knocked { guest, master, got_in } => {
                    signed_on.extend(got_in.then_some(guest));
                    if signed_on.contains(guest)
                        && deleted_since.get(&(guest, master)).is_some_and(|it| *it < began)
                    {
                        self.check(DELETED_KEY_REFUSED, !got_in, || {
                            format!("{guest} got in at {master} at {began:.1} s")
                        });
                    }
                }
                _ => {}
            }
        }
        for (guest, is_accepted) in
            key_status.into_iter().filter_map(|(guest, it)| Some((guest, it?)))
        {
            for MasterState { master, keys, .. } in states {
                let (guarantee, how) =
                    if is_accepted { (NOTHING_LOST, "is missing") } else { (AGREE, "has") };
                self.check(guarantee, keys.contains(guest) == is_accepted, || {
                    format!("{master} {how} the key of {guest}")
                });
            }
        }
    }

    fn check_runs(&mut self, history: &[HistoryEntry]) {
        let mut ran = BTreeSet::new();
        for entry in history {
            let Observation::Ran { minion, tokens } = &entry.fact else { continue };
            for token in tokens {
                let is_step = token.starts_with("run") || token.starts_with("batch");
                self.check(
                    if is_step { STEP_ONCE } else { JOB_ONCE },
                    ran.insert((minion, token)),
                    || format!("{minion} ran {token} twice"),
                );
            }
        }
        for entry in history {
            let Observation::Ended { master, token, progress } = &entry.fact else { continue };
            self.check(RUNS_END, progress.has_ended, || {
                format!("{master} shows {token} as {}", progress.shown)
            });
            for (minion, line, has_run) in &progress.claims {
                let violation = || format!("{master} was wrong about whether {minion} ran {line}");
                self.check(STEP_ONCE, ran.contains(&(minion, line)) == *has_run, violation);
            }
        }
        // A minion that is killed just as a reaction starts never runs it, so a few may be missing.
        let promised = history
            .iter()
            .filter(|it| matches!(it.fact, Observation::Sent { promised: true, .. }))
            .count();
        let reacted = ran.iter().filter(|(_, token)| token.starts_with("event")).count();
        if promised > 0 {
            self.check(NOTHING_LOST, reacted * 10 >= promised * 9, || {
                format!("{promised} events caused {reacted} reactions")
            });
        }
        for entry in history {
            let Observation::Job { token, returned, never, .. } = &entry.fact else { continue };
            for (minion, has_run) in
                returned.iter().map(|it| (it, true)).chain(never.iter().map(|it| (it, false)))
            {
                let violation = || format!("brine was wrong about whether {minion} ran {token}");
                self.check(JOB_ONCE, ran.contains(&(minion, token)) == has_run, violation);
            }
        }
    }

    fn check_final_state(
        &mut self,
        history: &[HistoryEntry],
        states: &[&MasterState],
        is_soak: bool,
    ) {
        let wanted = last_versions(history);
        let version = history.iter().rev().find_map(|entry| match entry.fact {
            Observation::Committed { edition: version } => Some(version),
            _ => None,
        });
        for state @ MasterState { master, events, returns, stamps, .. } in states {
            let first = states[0];
            for (what, is_same) in [
                ("inventories", *stamps == wanted),
                ("keys", state.keys == first.keys),
                ("pillars", state.pillar["a"] == version.unwrap_or(0)),
                (
                    "digests",
                    state.digests == first.digests
                        && state
                            .digests
                            .as_object()
                            .is_some_and(|it| !it.is_empty() && it.values().all(Value::is_string)),
                ),
                ("events", is_soak || *events == first.events),
                ("returns", is_soak || *returns == first.returns),
            ] {
                self.check(AGREE, is_same, || format!("{master} has other {what}"));
            }
            for (minion, numbers) in events {
                for pair in numbers.windows(2) {
                    self.check(EVENT_ONCE, pair[0] < pair[1], || {
                        format!("{master} has {pair:?} of {minion}")
                    });
                }
            }
            for entry in history.iter().filter(|_| !is_soak) {
                match &entry.fact {
                    Observation::Sent { minion, number, promised: true } => {
                        let is_logged = events.get(minion).is_some_and(|all| all.contains(number));
                        self.check(NOTHING_LOST, is_logged, || {
                            format!("{master} is missing event {number} of {minion}")
                        });
                    }
                    Observation::Job { token, jid: Some(_), returned, .. }
                        if !returned.is_empty() =>
                    {
                        let has =
                            |minion| returns.get(token).is_some_and(|all| all.contains(minion));
                        self.check(NOTHING_LOST, returned.iter().all(has), || {
                            format!("{master} is missing a return of {token}")
                        });
                    }
                    _ => {}
                }
            }
        }
    }

    fn check_usage(&mut self, daemon: &str, of: &str, noise: u64, samples: &[u64]) {
        let medians = Vec::from_iter(samples.chunks(samples.len() / 4).map(|quarter| {
            let mut sorted = quarter.to_vec();
            sorted.sort_unstable();
            sorted[sorted.len() / 2]
        }));
        let show = |value: &u64| match noise >> 20 {
            0 => value.to_string(),
            _ => format!("{:.1} MiB", *value as f64 / f64::from(1 << 20)),
        };
        let line =
            format!("{daemon}, {of}: {}", Vec::from_iter(medians.iter().map(show)).join(", "));
        self.check(
            USAGE_BOUNDED,
            (1.0..=medians[1] as f64 * GROWTH + noise as f64).contains(&(medians[3] as f64)),
            || line.clone(),
        );
        self.usage_lines.push(line);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} faults: {:?}", self.faults.values().sum::<usize>(), self.faults)?;
        self.usage_lines
            .iter()
            .try_for_each(|line| writeln!(f, "The medians by quarter of {line}"))?;
        for (guarantee, (checks, violations)) in &self.guarantees {
            match (checks, violations.len()) {
                (0, _) => writeln!(f, "UNTRIED: {guarantee}")?,
                (_, 0) => writeln!(f, "kept: {guarantee}, in {checks} checks")?,
                (_, count) => writeln!(f, "BROKEN: {guarantee}, in {count} of {checks} checks")?,
            }
            violations
                .iter()
                .take(MAX_SHOWN)
                .try_for_each(|violation| writeln!(f, "    {violation}"))?;
        }
        Ok(())
    }
}
