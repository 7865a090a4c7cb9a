//! What was done and seen, with when. It is all that the checker knows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Instant;

use serde::Serialize;
use serde_json::Value;

/// The times are in seconds from the start.
#[derive(Clone, Serialize)]
pub(crate) struct Entry {
    pub(crate) began: f64,
    pub(crate) ended: f64,
    #[serde(flatten)]
    pub(crate) fact: Fact,
}

/// How many resources have each `MINION/EDITION` as their stamp.
pub(crate) type Stamps = BTreeMap<String, u64>;

#[derive(Clone, Serialize)]
#[serde(tag = "fact", rename_all = "snake_case")]
pub(crate) enum Fact {
    Fault {
        kind: String,
        of: String,
    },
    /// A service ended, and no fault had asked it to.
    Died {
        service: String,
    },

    /// It is `promised` if a master has it, or the call said that it is queued.
    Sent {
        minion: String,
        number: u64,
        promised: bool,
    },
    /// `returned` and `never` are what `brine` said of its targets.
    Job {
        token: String,
        jid: Option<String>,
        returned: Vec<String>,
        never: Vec<String>,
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
    /// `None` for an explicit error.
    Pillar {
        minion: String,
        pillar: Option<Value>,
    },
    Accepted {
        guest: String,
    },
    /// `reached` is empty if the command failed, and may or may not have done it.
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
    /// The tokens of the jobs and reactions that a minion has run, by its own file.
    Ran {
        minion: String,
        tokens: Vec<String>,
    },
    Held(Holdings),
    /// Samples that are evenly spread over a soak.
    Level {
        service: String,
        of: &'static str,
        noise: u64,
        samples: Vec<u64>,
    },
}

/// What a master has at the end.
#[derive(Clone, Serialize)]
pub(crate) struct Holdings {
    pub(crate) master: String,
    /// Each minion's numbers, in the order of the log.
    pub(crate) events: BTreeMap<String, Vec<u64>>,
    /// For each job's token, the minions whose returns it has.
    pub(crate) returns: BTreeMap<String, BTreeSet<String>>,
    pub(crate) stamps: Stamps,
    pub(crate) keys: BTreeSet<String>,
    pub(crate) digests: Value,
    pub(crate) pillar: Value,
}

pub(crate) struct History {
    start: Instant,
    entries: Mutex<Vec<Entry>>,
}

impl History {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), entries: Mutex::default() }
    }

    /// Records what `step` has found, if anything, with the time that it took.
    pub(crate) fn time(&self, step: impl FnOnce() -> Option<Fact>) -> bool {
        let began = self.start.elapsed().as_secs_f64();
        let Some(fact) = step() else { return false };
        let ended = self.start.elapsed().as_secs_f64();
        self.entries.lock().expect("no writer panics").push(Entry { began, ended, fact });
        true
    }

    pub(crate) fn note(&self, fact: Fact) {
        self.time(|| Some(fact));
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.entries.lock().expect("no writer panics").clone()
    }
}
