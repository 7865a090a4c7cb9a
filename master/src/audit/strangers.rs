//! Aggregates the attempts of strangers, so that any number of them causes few entries.

use std::collections::HashMap;

use super::entry::{Actor, Entry};

/// How many different attempts, and then how many further addresses, an interval tells apart.
const MAX_KINDS: usize = 64;

/// The attempts of one interval. The first of a kind is logged at once, and its repeats as one
/// entry with their count.
#[derive(Default)]
pub(super) struct Strangers(HashMap<(Actor, String, Option<String>), Entry>);

impl Strangers {
    /// Returns the entry to log now, or else counts the attempt.
    pub(super) fn add(&mut self, mut entry: Entry) -> Option<Entry> {
        let kind = |it: &Entry| (it.actor.clone(), it.fun.clone(), it.refusal.clone());
        if self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind(&entry)) {
            let Actor { via, from, .. } = entry.actor;
            entry = Entry {
                actor: Actor { via, from, ..Actor::default() },
                kind: super::Kind::Request.name().into(),
                fun: "*".into(),
                refusal: Some("too many different attempts to list".into()),
                count: 1,
                ..Entry::default()
            };
            if self.0.len() >= 2 * MAX_KINDS && !self.0.contains_key(&kind(&entry)) {
                entry.actor.from = None;
            }
        }
        if let Some(repeats) = self.0.get_mut(&kind(&entry)) {
            repeats.count += 1;
            return None;
        }
        self.0.insert(kind(&entry), Entry { count: 0, ..entry.clone() });
        Some(entry)
    }

    /// The repeats that have been counted since the last call.
    pub(super) fn take_repeats(&mut self) -> Vec<Entry> {
        let repeated = self.0.values_mut().filter(|entry| entry.count > 0);
        repeated.map(|it| Entry { count: std::mem::take(&mut it.count), ..it.clone() }).collect()
    }

    pub(super) fn start_interval(&mut self) {
        self.0.clear();
    }
}
