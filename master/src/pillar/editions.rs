//! The pillar's files as of one moment, shared by all who were waiting at that moment.
//!
//! A request is never served from files that were read before it came, so an edit that precedes a
//! refresh is in it. When a fleet refreshes at once, those who queue share one reading and one
//! compilation of the templates.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use brine_common::locked::Locked;
use brine_common::pillar::{PillarError, Roots, Source};

/// The most different complaints that are logged about one edition.
const COMPLAINTS: usize = 20;

pub(super) struct Editions {
    pub(super) roots: Roots,
    latest: Mutex<Option<Arc<Edition>>>,
}

pub(super) struct Edition {
    opened: Instant,
    pub(super) sources: Result<Vec<Source>, PillarError>,
    complaints: Mutex<HashSet<String>>,
}

impl Editions {
    pub(super) fn new(roots: Roots) -> Self {
        Self { roots, latest: Mutex::default() }
    }

    /// It uses the disk.
    pub(super) fn since(&self, asked: Instant) -> Arc<Edition> {
        let mut latest = self.latest.locked();
        if let Some(edition) = latest.as_ref().filter(|edition| edition.opened > asked) {
            return edition.clone();
        }
        let opened = Instant::now();
        let sources = self.roots.open().map(|roots| vec![roots]);
        latest.insert(Arc::new(Edition { opened, sources, complaints: Mutex::default() })).clone()
    }
}

impl Edition {
    /// Whether a complaint should be logged, so that one fault is not logged for a whole fleet.
    pub(super) fn is_news(&self, complaint: &str) -> bool {
        let mut made = self.complaints.locked();
        made.len() < COMPLAINTS && made.insert(complaint.to_owned())
    }
}
