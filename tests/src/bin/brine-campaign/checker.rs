//! Judges a history against Brine's promises. It runs nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use crate::history::{Entry, Fact, Holdings, Stamps};
use crate::work::PILLAR_KEYS;

const LOST: &str = "nothing acknowledged is lost";
const EVENT_ONCE: &str = "each event is logged once and in order";
const JOB_ONCE: &str = "no job or reaction runs twice, or after it was given up";
const INVENTORY_WHOLE: &str = "no inventory is torn";
const PILLAR_WHOLE: &str = "no pillar is torn or empty";
const KEY_OUT: &str = "no deleted key gets in";
const AGREE: &str = "all masters agree after healing";
const ALIVE: &str = "no service ends by itself";
const LEVEL: &str = "memory, descriptors, threads and disk level off";

/// The last quarter of a soak may be this much above the second, beside the noise.
const GROWTH: f64 = 1.2;

/// How many breaches of one promise are printed.
const SHOWN: usize = 5;

#[derive(Default)]
pub(crate) struct Verdict {
    faults: BTreeMap<String, usize>,
    /// For each promise, how often it was put to the test, and the breaches.
    promises: BTreeMap<&'static str, (usize, Vec<String>)>,
    levels: Vec<String>,
}

/// In a soak the masters drop old events and jobs, so those are not looked for.
pub(crate) fn judge(history: &[Entry], is_soak: bool) -> Verdict {
    let mut verdict = Verdict::default();
    let promises = [LOST, EVENT_ONCE, JOB_ONCE, INVENTORY_WHOLE, PILLAR_WHOLE, KEY_OUT, AGREE];
    verdict.promises = promises
        .into_iter()
        .chain(is_soak.then_some(LEVEL))
        .map(|it| (it, Default::default()))
        .collect();
    let held = Vec::from_iter(history.iter().filter_map(|entry| match &entry.fact {
        Fact::Held(holdings) => Some(holdings),
        _ => None,
    }));
    verdict.inventories(history);
    verdict.keys(history, &held);
    verdict.runs(history);
    verdict.holdings(history, &held, is_soak);
    for entry in history {
        match &entry.fact {
            Fact::Fault { kind, .. } => *verdict.faults.entry(kind.clone()).or_default() += 1,
            Fact::Died { service } => {
                verdict.check(ALIVE, false, || format!("{service}, at {:.1} s", entry.began))
            }
            Fact::Pillar { minion, pillar: Some(pillar) } => {
                let is_whole = pillar["a"].is_u64()
                    && PILLAR_KEYS.iter().all(|key| pillar[key] == pillar["a"]);
                verdict.check(PILLAR_WHOLE, is_whole, || format!("{minion} got {pillar}"));
            }
            Fact::Healed { is_at_rest } => {
                verdict.check(AGREE, *is_at_rest, || "the fleet did not come to rest".into())
            }
            Fact::Level { service, of, noise, samples } => {
                verdict.level(service, of, *noise, samples)
            }
            _ => {}
        }
    }
    verdict
}

/// What every master must have in the end.
pub(crate) fn last_editions(history: &[Entry]) -> Stamps {
    let written = history.iter().filter_map(|entry| match &entry.fact {
        Fact::Written { minion, edition, count } => {
            Some((minion, (format!("{minion}/{edition}"), *count)))
        }
        _ => None,
    });
    BTreeMap::from_iter(written).into_values().collect()
}

impl Verdict {
    /// A promise that was never put to the test does not count as kept.
    pub(crate) fn is_clean(&self) -> bool {
        self.promises.values().all(|(checks, breaches)| *checks > 0 && breaches.is_empty())
    }

    fn check(&mut self, promise: &'static str, holds: bool, breach: impl FnOnce() -> String) {
        let (checks, breaches) = self.promises.entry(promise).or_default();
        *checks += 1;
        breaches.extend((!holds).then(breach));
    }

    /// Entries are in the order of their ends.
    fn inventories(&mut self, history: &[Entry]) {
        let (mut sizes, mut acknowledged) = (Stamps::new(), BTreeMap::<_, Vec<(f64, u64)>>::new());
        for Entry { began, ended, fact } in history {
            match fact {
                Fact::Written { minion, edition, count } => {
                    sizes.insert(format!("{minion}/{edition}"), *count);
                }
                Fact::Registered { minion, edition, master } => {
                    acknowledged.entry((master, minion)).or_default().push((*ended, *edition));
                }
                Fact::Counted { master, stamps } => {
                    let seen =
                        Vec::from_iter(stamps.keys().filter_map(|stamp| stamp.split_once('/')));
                    let editions = BTreeMap::from_iter(
                        seen.iter().map(|(minion, it)| (*minion, it.parse().ok())),
                    );
                    let is_whole = editions.len() == seen.len()
                        && stamps.iter().all(|(it, count)| sizes.get(it) == Some(count));
                    self.check(INVENTORY_WHOLE, is_whole, || {
                        format!("{master} had {stamps:?} at {began:.1} s")
                    });
                    for ((_, minion), all) in
                        acknowledged.iter().filter(|((at, _), _)| *at == master)
                    {
                        let owed =
                            all.iter().rfind(|(at, _)| at < began).map(|(_, edition)| *edition);
                        if owed.is_none() {
                            continue;
                        }
                        let found = editions.get(minion.as_str()).copied().flatten();
                        self.check(LOST, found >= owed, || {
                            format!("{master} had edition {found:?} of {minion} at {began:.1} s, after {owed:?}")
                        });
                    }
                }
                _ => {}
            }
        }
    }

    fn keys(&mut self, history: &[Entry], held: &[&Holdings]) {
        let (mut standing, mut out_since) = (BTreeMap::new(), BTreeMap::new());
        // Only a guest that has once got in shows anything by staying out.
        let mut have_been_in = BTreeSet::new();
        for Entry { began, ended, fact } in history {
            match fact {
                Fact::Accepted { guest } => _ = standing.insert(guest, Some(true)),
                Fact::Deleted { guest, reached } => {
                    standing.insert(guest, (!reached.is_empty()).then_some(false));
                    out_since.extend(reached.iter().map(|master| ((guest, master), ended)));
                }
                Fact::Knocked { guest, master, got_in } => {
                    have_been_in.extend(got_in.then_some(guest));
                    if have_been_in.contains(guest)
                        && out_since.get(&(guest, master)).is_some_and(|it| *it < began)
                    {
                        self.check(KEY_OUT, !got_in, || {
                            format!("{guest} got in at {master} at {began:.1} s")
                        });
                    }
                }
                _ => {}
            }
        }
        for (guest, is_in) in standing.into_iter().filter_map(|(guest, it)| Some((guest, it?))) {
            for Holdings { master, keys, .. } in held {
                let (promise, how) = if is_in { (LOST, "lacks") } else { (AGREE, "has") };
                self.check(promise, keys.contains(guest) == is_in, || {
                    format!("{master} {how} the key of {guest}")
                });
            }
        }
    }

    fn runs(&mut self, history: &[Entry]) {
        let mut ran = BTreeSet::new();
        for entry in history {
            let Fact::Ran { minion, tokens } = &entry.fact else { continue };
            for token in tokens {
                self.check(JOB_ONCE, ran.insert((minion, token)), || {
                    format!("{minion} ran {token} twice")
                });
            }
        }
        // A minion that is killed as a reaction starts never runs it, so a few may be missing.
        let promised = history
            .iter()
            .filter(|it| matches!(it.fact, Fact::Sent { promised: true, .. }))
            .count();
        let reacted = ran.iter().filter(|(_, token)| token.starts_with("event")).count();
        if promised > 0 {
            self.check(LOST, reacted * 10 >= promised * 9, || {
                format!("{promised} events caused {reacted} reactions")
            });
        }
        for entry in history {
            let Fact::Job { token, returned, never, .. } = &entry.fact else { continue };
            for (minion, has_run) in
                returned.iter().map(|it| (it, true)).chain(never.iter().map(|it| (it, false)))
            {
                let breach = || format!("brine was wrong about whether {minion} ran {token}");
                self.check(JOB_ONCE, ran.contains(&(minion, token)) == has_run, breach);
            }
        }
    }

    fn holdings(&mut self, history: &[Entry], held: &[&Holdings], is_soak: bool) {
        let wanted = last_editions(history);
        let edition = history.iter().rev().find_map(|entry| match entry.fact {
            Fact::Committed { edition } => Some(edition),
            _ => None,
        });
        for own @ Holdings { master, events, returns, stamps, .. } in held {
            let first = held[0];
            for (what, is_same) in [
                ("inventories", *stamps == wanted),
                ("keys", own.keys == first.keys),
                ("pillars", own.pillar["a"] == edition.unwrap_or(0)),
                (
                    "digests",
                    own.digests == first.digests
                        && own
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
                    Fact::Sent { minion, number, promised: true } => {
                        let is_logged = events.get(minion).is_some_and(|all| all.contains(number));
                        self.check(LOST, is_logged, || {
                            format!("{master} lacks event {number} of {minion}")
                        });
                    }
                    Fact::Job { token, jid: Some(_), returned, .. } if !returned.is_empty() => {
                        let has =
                            |minion| returns.get(token).is_some_and(|all| all.contains(minion));
                        self.check(LOST, returned.iter().all(has), || {
                            format!("{master} lacks a return of {token}")
                        });
                    }
                    _ => {}
                }
            }
        }
    }

    fn level(&mut self, service: &str, of: &str, noise: u64, samples: &[u64]) {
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
            format!("{service}, {of}: {}", Vec::from_iter(medians.iter().map(show)).join(", "));
        self.check(
            LEVEL,
            (1.0..=medians[1] as f64 * GROWTH + noise as f64).contains(&(medians[3] as f64)),
            || line.clone(),
        );
        self.levels.push(line);
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} faults: {:?}", self.faults.values().sum::<usize>(), self.faults)?;
        self.levels.iter().try_for_each(|line| writeln!(f, "The medians by quarter of {line}"))?;
        for (promise, (checks, breaches)) in &self.promises {
            match (checks, breaches.len()) {
                (0, _) => writeln!(f, "UNTRIED: {promise}")?,
                (_, 0) => writeln!(f, "kept: {promise}, in {checks} checks")?,
                (_, count) => writeln!(f, "BROKEN: {promise}, in {count} of {checks} checks")?,
            }
            breaches.iter().take(SHOWN).try_for_each(|breach| writeln!(f, "    {breach}"))?;
        }
        Ok(())
    }
}
