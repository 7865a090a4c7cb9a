//! Limits how many requests of one kind each account has under way.

use std::collections::BTreeMap;
use std::sync::Mutex;

use brine_runtime::ipc::OverLimit;
use brine_runtime::locked::Locked;

pub(super) struct Slots {
    per_account: usize,
    /// A plural, for the error.
    noun: &'static str,
    taken: Mutex<BTreeMap<String, usize>>,
}

/// Counts against its account until it is dropped.
pub(super) struct Slot(&'static Slots, String);

impl Slots {
    pub(super) const fn new(per_account: usize, noun: &'static str) -> Self {
        Self { per_account, noun, taken: Mutex::new(BTreeMap::new()) }
    }

    pub(super) fn take(&'static self, account: String) -> Result<Slot, OverLimit> {
        let mut taken = self.taken.locked();
        let count = taken.entry(account.clone()).or_default();
        if *count >= self.per_account {
            let noun = self.noun;
            return Err(OverLimit(format!(
                "this user already has {count} {noun}, which is the limit"
            )));
        }
        *count += 1;
        Ok(Slot(self, account))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.taken.locked().retain(|account, count| {
            *count -= usize::from(*account == self.1);
            *count > 0
        });
    }
}
