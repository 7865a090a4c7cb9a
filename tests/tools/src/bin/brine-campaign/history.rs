//! A timestamped record of operations and their results: the checker's only input.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

/// Times are in seconds since the start of the campaign.
#[derive(Clone, Serialize)]
pub(crate) struct HistoryEntry {
    pub(crate) began: f64,
    pub(crate) ended: f64,
    #[serde(flatten)]
    pub(crate) fact: Observation,
}

/// The number of resources with each `MINION/VERSION` stamp.
pub(crate) type Stamps = BTreeMap<String, u64>;

#[derive(Clone, Serialize)]
#[serde(tag = "fact", rename_all = "snake_case")]
pub(crate) enum Observation {
    Fault {
        kind: String,
        of: String,
    },
    /// A daemon exited although no fault had stopped it.
    Died {
        service: String,
    },

    /// An event was sent. `promised` is true if a master acknowledged it or the call reported it as
    /// queued.
    Sent {
        minion: String,
        number: u64,
        promised: bool,
    },
    /// `returned` and `never` are the targets that `brine` reported as having run and not run the
    /// job.
    Job {
        token: String,
        jid: Option<String>,
        returned: Vec<String>,
        never: Vec<String>,
    },
    /// A master accepted a batch or a run.
    Started {
        is_batch: bool,
        token: String,
        jid: String,
        targets: String,
    },
    Written {
        minion: String,
        edition: u64,
        count: u64,
    },
    Registered {
        minion: String,
        edition: u64,
        master: String,
    },
    Counted {
        master: String,
        stamps: Stamps,
    },
    Committed {
        edition: u64,
    },
    /// `pillar` is `None` if the call failed with an error.
    Pillar {
        minion: String,
        pillar: Option<Value>,
    },
    Accepted {
        guest: String,
    },
    /// `reached` lists the masters that applied the deletion. It is empty if the command failed, in
    /// which case the key may or may not be deleted.
    Deleted {
        guest: String,
        reached: Vec<String>,
    },
    Knocked {
        guest: String,
        master: String,
        got_in: bool,
    },

    Healed {
        is_at_rest: bool,
    },
    /// The tokens of the jobs and reactions that a minion has run, read from its runs file.
    Ran {
        minion: String,
        tokens: Vec<String>,
    },
    /// What a master says about a batch or a run at the end of the campaign.
    Ended {
        master: String,
        token: String,
        progress: Progress,
    },
    Held(MasterState),
    /// Resource usage, sampled at even intervals during a soak.
    Level {
        service: String,
        of: &'static str,
        noise: u64,
        samples: Vec<u64>,
    },
}

#[derive(Clone, Serialize)]
pub(crate) struct Progress {
    pub(crate) has_ended: bool,
    pub(crate) shown: String,
    /// A minion, a line of its runs file, and whether the master says that it was written.
    pub(crate) claims: Vec<(String, String, bool)>,
}

/// A master's state at the end of the campaign.
#[derive(Clone, Serialize)]
pub(crate) struct MasterState {
    pub(crate) master: String,
    /// Each minion's event numbers, in log order.
    pub(crate) events: BTreeMap<String, Vec<u64>>,
    /// For each job's token, the minions whose returns this master has.
    pub(crate) returns: BTreeMap<String, BTreeSet<String>>,
    pub(crate) stamps: Stamps,
    pub(crate) keys: BTreeSet<String>,
    pub(crate) digests: Value,
    pub(crate) pillar: Value,
}

pub(crate) struct History {
    start: Instant,
    entries: Mutex<Vec<HistoryEntry>>,
}

impl History {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), entries: Mutex::default() }
    }

    /// Runs `step`, and records its observation with its start and end times. Returns whether there
    /// was one.
    pub(crate) fn time(&self, step: impl FnOnce() -> Option<Observation>) -> bool {
        let began = self.start.elapsed().as_secs_f64();
        let Some(fact) = step() else { return false };
        let ended = self.start.elapsed().as_secs_f64();
        self.entries.lock().expect("no writer panics").push(HistoryEntry { began, ended, fact });
        true
    }

    pub(crate) fn record(&self, fact: Observation) {
        self.time(|| Some(fact));
    }

    pub(crate) fn entries(&self) -> Vec<HistoryEntry> {
        self.entries.lock().expect("no writer panics").clone()
    }
}
