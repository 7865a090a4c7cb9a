//! Reference counts of the groups in use on this master. A pinned group stays here whoever owns it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use super::replica::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PinPurpose {
    Reading,
    /// Also keeps the group from expiring on other masters.
    Writing,
}

type PinKey = (Vec<u8>, PinPurpose);

#[derive(Debug, Clone, Default)]
pub(super) struct Pins(Arc<Mutex<BTreeMap<PinKey, usize>>>);

/// Keeps its group from being handed off or expired on this master, until dropped.
#[derive(Debug)]
#[must_use]
pub(crate) struct Pin(Pins, PinKey);

impl Pins {
    pub(super) fn add(&self, group: &[u8], purpose: PinPurpose) -> Pin {
        *lock(&self.0).entry((group.into(), purpose)).or_default() += 1;
        Pin(self.clone(), (group.into(), purpose))
    }

    pub(super) fn is_pinned(&self, group: &[u8]) -> bool {
        self.is_pinned_for(group, PinPurpose::Reading)
            || self.is_pinned_for(group, PinPurpose::Writing)
    }

    pub(super) fn is_pinned_for(&self, group: &[u8], purpose: PinPurpose) -> bool {
        lock(&self.0).contains_key(&(group.into(), purpose))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(&self.0.0).entry(self.1.clone()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
