//! A bounded map whose entries expire.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use brine_runtime::locked::Locked;
use tokio::time::Instant;

use crate::digest::Digest;

const MAX_ENTRIES: usize = 8192;

pub(crate) struct Recent<T>(Mutex<HashMap<Digest, (Instant, T)>>);

impl<T: Clone> Recent<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::default())
    }

    pub(crate) fn get(&self, key: &Digest) -> Option<T> {
        let entries = self.0.locked();
        let (expiry, value) = entries.get(key)?;
        (Instant::now() < *expiry).then(|| value.clone())
    }

    /// If the map is full, the half that expires first is dropped.
    pub(crate) fn insert(&self, key: Digest, value: T, lifetime: Duration) {
        let (mut entries, now) = (self.0.locked(), Instant::now());
        if entries.len() == entries.capacity() {
            entries.retain(|_, (expiry, _)| now < *expiry);
        }
        if entries.len() >= MAX_ENTRIES {
            let mut expiries = Vec::from_iter(entries.values().map(|(expiry, _)| *expiry));
            let median = *expiries.select_nth_unstable(MAX_ENTRIES / 2).1;
            entries.retain(|_, (expiry, _)| median < *expiry);
        }
        entries.insert(key, (now + lifetime, value));
    }
}
