//! Where each target stands. A resume forgets a step's own records, so these belong to the run.

use std::collections::BTreeMap;

use anyhow::Result;
use brine_wire::value::{from_value, to_value};
use serde::{Deserialize, Serialize};

use crate::journal::{ActionKey, Target};
use crate::step::Step;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Pending,
    /// Its hook `before` is running.
    Draining,
    Applying,
    Checking,
    /// Its hook `after` is running.
    Restoring,
    Done,
    RolledBack,
    Failed,
    /// It is a resource whose type lacks the function.
    Skipped,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Standing {
    pub(super) phase: Phase,
    /// The change may have run on it, and has not been rolled back.
    pub(super) is_touched: bool,
    /// The change has succeeded on it, and nothing has failed or been rolled back since.
    pub(super) is_applied: bool,
    /// It may be drained or unhealthy.
    pub(super) is_out: bool,
    /// Its hook `before` has succeeded, and `after` has not started.
    pub(super) is_drained: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) label: String,
    pub(super) standing: Standing,
    /// Given as the change starts, after which the rollout's target may no longer select it.
    pub(super) target: Option<Target>,
}

/// A list of records that only grows.
pub(super) struct Ledger<'a> {
    step: &'a Step,
    tag: String,
    length: usize,
}

impl<'a> Ledger<'a> {
    /// Also returns, by label, how the step's earlier rounds have left the targets.
    pub(super) fn open(step: &'a Step, tag: &str) -> Result<(Self, BTreeMap<String, Entry>)> {
        let mut ledger = Self { step, tag: tag.into(), length: 0 };
        let read = |number| step.journal().recorded(&ledger.key(number));
        let length = step.remember("ledger", || Ok((0..).map_while(read).count()))?;
        let mut latest = BTreeMap::<String, Entry>::new();
        for record in (0..length).filter_map(read) {
            for mut entry in from_value::<Vec<Entry>>(record)? {
                let earlier = latest.remove(&entry.label).and_then(|it| it.target);
                entry.target = entry.target.or(earlier);
                latest.insert(entry.label.clone(), entry);
            }
        }
        ledger.length = length;
        Ok((ledger, latest))
    }

    /// Every round appends before it acts, so this differs from round to round.
    pub(super) fn length(&self) -> usize {
        self.length
    }

    pub(super) fn append(&mut self, entries: Vec<Entry>) -> Result<()> {
        let key = self.key(self.length);
        if self.step.journal().recorded(&key).is_none() {
            self.step.journal().record(&key, to_value(entries)?)?;
        }
        self.length += 1;
        Ok(())
    }

    fn key(&self, number: usize) -> ActionKey {
        ActionKey {
            step: String::new(),
            attempt: 0,
            place: format!("rollout/{}/{number}", self.tag),
        }
    }
}
