//! The byte limit on all inventories, and how minions share it.
//!
//! A scope is charged the larger of its committed inventory and its window, so one that does not
//! grow can always be replaced. Committed inventories are never dropped to free space. Instead each
//! *account* (one minion's resources, or its own grains) must leave space for smaller accounts, and
//! the windows of larger ones are evicted for it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brine_wire::minion::register::Refusal;
use brine_wire::{Generation, MinionId, Scope};

use super::writer::RegistryWriter;
use crate::data_dir::disk;

/// How long a measurement may be reused to admit chunks. A refusal always measures again.
const MAX_MEASUREMENT_AGE: Duration = Duration::from_millis(500);

/// The limit, and how much of it is used.
#[derive(Debug, Default, Clone, Copy)]
struct Budget {
    limit: u64,
    total: u64,
    /// The part of `total` used by small accounts.
    small_total: u64,
}

impl Budget {
    fn is_small(&self, size: u64) -> bool {
        size <= self.limit / 32
    }

    /// Whether an account may grow by `growth` to `size`. Each must leave a third of its size free.
    /// An eighth of the limit is reserved for small accounts, even if the others exceed the
    /// remainder.
    fn allows(&self, size: u64, growth: u64) -> bool {
        let reserve = self.limit / 8;
        self.total + growth + size / 3 <= self.limit - reserve
            || (self.is_small(size) && self.small_total + growth <= reserve)
    }

    fn add(&mut self, size: u64, growth: u64) {
        self.total += growth;
        if self.is_small(size) {
            self.small_total += growth;
        }
    }
}

pub(super) struct Quota {
    pub(super) dir: PathBuf,
    max_bytes: u64,
    budget: Budget,
    measured: Option<Instant>,
    /// The registrations that were refused for lack of space, with the size that each had reached.
    refused: HashMap<Scope, (Generation, u64)>,
}

impl Quota {
    pub(super) fn new(dir: &Path, max_bytes: u64) -> Self {
        let (budget, measured, refused) = Default::default();
        Self { dir: dir.to_owned(), max_bytes, budget, measured, refused }
    }

    /// Describes the effective limit and how to raise it.
    fn describe(&self) -> String {
        let Self { max_bytes, budget: Budget { limit, .. }, .. } = self;
        match limit < max_bytes {
            true => format!(
                "inventories may take {} MiB of this master's disk, which has no room for \
                 inventory_max_bytes; give it more disk",
                limit >> 20
            ),
            false => format!("inventories may take {max_bytes} bytes; raise inventory_max_bytes"),
        }
    }
}

impl RegistryWriter {
    /// Reserves space for a minion's chunk in the scope's window. On failure, drops the window.
    pub(super) fn charge(&mut self, scope: &Scope, bytes: u64) -> Result<(), Refusal> {
        if self.admit(scope, bytes) { Ok(()) } else { Err(self.refuse_for_space(scope, bytes)) }
    }

    /// Refuses the retry of a registration at its first call, until there is space for the size
    /// that it reached before. The minion keeps retrying, and should not resend everything each
    /// time.
    pub(super) fn check_retry(&mut self, scope: &Scope, call: Generation) -> Result<(), Refusal> {
        let refused =
            self.quota.refused.remove(scope).filter(|(generation, _)| *generation == call);
        match refused {
            Some((_, bytes)) if !self.admit(scope, bytes) => {
                self.quota.refused.insert(scope.clone(), (call, bytes));
                Err(self.no_space())
            }
            _ => Ok(()),
        }
    }

    /// Reserves `bytes` for the scope's window, evicting larger accounts' windows if needed.
    /// Returns false if they do not fit.
    pub(super) fn admit(&mut self, scope: &Scope, bytes: u64) -> bool {
        if self.quota.measured.is_none_or(|then| then.elapsed() > MAX_MEASUREMENT_AGE) {
            self.measure();
        }
        let mut is_exact = false;
        loop {
            let (size, growth) = self.projected_size(scope, bytes);
            if growth == 0 || self.quota.budget.allows(size, growth) {
                self.quota.budget.add(size, growth);
                return true;
            }
            if !std::mem::replace(&mut is_exact, true) {
                self.scopes.window(scope).into_iter().for_each(|window| window.drop_previous());
            } else if !self.evict_larger_than(size, scope) {
                return false;
            }
            self.measure();
        }
    }

    /// Returns the size of the scope's account if its window grew by `bytes`, and the account's
    /// growth.
    pub(super) fn projected_size(&self, scope: &Scope, bytes: u64) -> (u64, u64) {
        let (mut size, mut growth) = (0, bytes);
        for (rtype, state) in self.scopes.of_minion(&scope.minion) {
            if rtype.is_minion() == scope.rtype.is_minion() {
                size += state.bytes();
            }
            if *rtype == scope.rtype {
                growth = (state.window_bytes() + bytes).saturating_sub(state.bytes());
            }
        }
        (size + growth, growth)
    }

    /// Describes the refused registrations, for `status`.
    pub(super) fn quota_problem(&self) -> Option<String> {
        let (count, first) = (self.quota.refused.len(), self.quota.refused.keys().min()?);
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        Some(format!("there is no room for {first}{others}: {}", self.quota.describe()))
    }

    /// Forgets the refusals of scopes that have since been registered or removed.
    pub(super) fn prune_refusals(&mut self) {
        let scopes = &mut self.scopes;
        self.quota
            .refused
            .retain(|scope, _| scopes.get(scope).is_some_and(|it| it.error.is_some()));
    }

    fn measure(&mut self) {
        self.scopes.iter_mut().for_each(|(_, _, state)| state.measure());
        let sizes = self.account_sizes();
        let total = sizes.iter().map(|account| account.size).sum();
        let limit = disk::limit(&self.quota.dir, self.quota.max_bytes, total);
        let mut budget = Budget { limit, ..Budget::default() };
        sizes.iter().for_each(|account| budget.add(account.size, account.size));
        (self.quota.budget, self.quota.measured) = (budget, Some(Instant::now()));
    }

    fn account_sizes(&self) -> Vec<Account<'_>> {
        let mut accounts = Vec::new();
        for minion in self.scopes.minions() {
            let mut both = [false, true].map(|is_grains| Account { minion, is_grains, size: 0 });
            for (rtype, state) in self.scopes.of_minion(minion) {
                both[usize::from(rtype.is_minion())].size += state.bytes();
            }
            accounts.extend(both);
        }
        accounts
    }

    /// Drops a growing window of the largest account that has one, if that account is larger than
    /// `size`. Never drops a window that is copying a peer's committed inventory.
    fn evict_larger_than(&mut self, size: u64, requester: &Scope) -> bool {
        let mut accounts = self.account_sizes();
        accounts.retain(|account| account.size > size);
        accounts.sort_by_key(|account| std::cmp::Reverse(account.size));
        let victim = accounts.iter().find_map(|&Account { minion, is_grains, .. }| {
            let growing = self.scopes.of_minion(minion).filter(|(rtype, state)| {
                rtype.is_minion() == is_grains && state.window_bytes() > state.committed_bytes
            });
            growing
                .map(|(rtype, _)| Scope { minion: minion.clone(), rtype: rtype.clone() })
                .find(|scope| scope != requester && !self.copies.is_copying(scope))
        });
        let Some(victim) = victim else { return false };
        // A window that is fed only by a peer has no minion to notify.
        let offered = self.scopes.window(&victim).filter(|window| window.offered_records() > 0);
        match (offered.map(|window| window.since), self.scopes.epoch(&victim.minion)) {
            (Some(since), Some(epoch)) => {
                let why = self.refuse_for_space(&victim, 0).to_string();
                self.record_failure(&victim, epoch, why, since);
            }
            _ => self.scopes.get(&victim).into_iter().for_each(|it| it.window = None),
        }
        true
    }

    fn refuse_for_space(&mut self, scope: &Scope, bytes: u64) -> Refusal {
        if let Some(window) = self.scopes.get(scope).and_then(|it| it.window.take()) {
            self.quota.refused.insert(scope.clone(), (window.generation(), window.bytes() + bytes));
        }
        self.no_space()
    }

    fn no_space(&self) -> Refusal {
        let limit = self.quota.describe();
        Refusal::Unavailable(format!(
            "it exceeds the minion's share of the master's inventory quota: {limit}"
        ))
    }
}

struct Account<'a> {
    minion: &'a MinionId,
    is_grains: bool,
    size: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Grows a new account as far as allowed, up to `max`, and returns its size.
    fn grow(budget: &mut Budget, max: u64) -> u64 {
        let size = (1..=max).take_while(|&size| budget.allows(size, size)).last().unwrap_or(0);
        budget.add(size, size);
        size
    }

    #[test]
    fn large_accounts_leave_space_for_small_ones_and_all_stay_within_the_limit() {
        let mut budget = Budget { limit: 3200, ..Budget::default() };
        assert_eq!([3200, 3200, 100].map(|max| grow(&mut budget, max)), [2100, 525, 100]);
        while grow(&mut budget, 3200) > 0 {}
        assert!(budget.total <= 3200, "{budget:?}");
    }

    #[test]
    fn a_small_account_fits_beside_one_that_is_over_a_lowered_limit() {
        let mut budget = Budget { limit: 3200, total: 9000, small_total: 0 };
        assert_eq!(grow(&mut budget, 3200), 100);
    }
}
