//! Decides which entries leave the log.
//!
//! A scope loses its versions from the lowest up, and always keeps its latest, even an empty one: it
//! must outrank entries that arrive late. The lowest one left becomes a *base*, which is a state to
//! compare with and no longer a change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use brine_wire::peer::history::{Base, Entry, EntryId};
use brine_wire::{MinionId, Scope, ScopeVersion};

use crate::log::raise_floor;
use crate::{Log, Update};

/// What an entry counts as, which also bounds the memory that entries take, and each chunk of its
/// manifest.
const ENTRY_BYTES: u64 = 4096;
const CHUNK_REF_BYTES: u64 = 56;

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// In microseconds.
    pub age: u64,
    /// For the versions that have been replaced.
    pub bytes: u64,
}

pub struct Trim {
    pub update: Update,
    /// When the next change becomes too old.
    pub next_expiry: Option<u64>,
    /// What the replaced versions take afterwards.
    pub bytes: u64,
}

/// The entries of one version, which leave together.
struct Group<'a> {
    ids: &'a [EntryId],
    first: &'a Entry,
    /// What its removal frees.
    bytes: u64,
}

struct ScopePlan<'a> {
    groups: Vec<Group<'a>>,
    /// How many of the groups to remove.
    removed: usize,
}

impl Log {
    /// `kept` lists the chunks that only a scope's history uses, each as the highest version that
    /// needs it and its size.
    pub fn trim(
        &self,
        now: u64,
        retention: Retention,
        kept: &dyn Fn(&Scope) -> Vec<(ScopeVersion, u64)>,
    ) -> Trim {
        let cutoff = now.saturating_sub(retention.age);
        let plans = self.scopes.iter().map(|(scope, ids)| self.plan(ids, kept(scope), cutoff));
        let mut plans = Vec::from_iter(plans);
        let bytes = fit(&mut plans, retention.bytes);

        let mut update = self.no_update();
        for plan in &plans {
            self.carry_out(plan, (cutoff, now), &mut update);
        }
        let times = self.entries().map(|entry| entry.time).filter(|&time| time >= cutoff);
        Trim {
            update,
            next_expiry: times.min().map(|time| time.saturating_add(retention.age)),
            bytes,
        }
    }

    /// Removes what was replaced before `cutoff`.
    fn plan<'a>(
        &'a self,
        ids: &'a [EntryId],
        kept: Vec<(ScopeVersion, u64)>,
        cutoff: u64,
    ) -> ScopePlan<'a> {
        let same_version = ids.chunk_by(|a, b| self.entries[a].version == self.entries[b].version);
        let mut groups = Vec::from_iter(same_version.map(|ids| {
            let first = &self.entries[&ids[0]];
            let each = ENTRY_BYTES + CHUNK_REF_BYTES * u64::from(first.chunks);
            Group { ids, first, bytes: each * ids.len() as u64 }
        }));
        for (last, bytes) in kept {
            let at = groups.partition_point(|group| group.first.version <= last);
            groups[at.saturating_sub(1)].bytes += bytes;
        }
        let removed = groups.iter().rposition(|group| group.first.time < cutoff).unwrap_or(0);
        ScopePlan { groups, removed }
    }

    fn carry_out(&self, plan: &ScopePlan<'_>, (cutoff, now): (u64, u64), update: &mut Update) {
        let (removed, left) = plan.groups.split_at(plan.removed);
        for &id in removed.iter().flat_map(|group| group.ids) {
            update.removed.push(id);
            update.extent.trimmed.advance(id);
        }
        // Where two members wrote without knowing of each other, one that has the higher version
        // and has yet to copy the lower could not tell that it is missing. The same goes for two
        // entries of one version.
        for pair in plan.groups[..=plan.removed].windows(2) {
            if let ids @ [_, _, ..] = pair[0].ids {
                ids.iter().for_each(|id| raise_floor(&mut update.extent, &self.entries[id]));
            }
            let higher = pair[1].ids.iter().map(|id| &self.entries[id]);
            for fork in higher.filter(|it| it.previous < Some(pair[0].first.version)) {
                raise_floor(&mut update.extent, pair[0].first);
                raise_floor(&mut update.extent, fork);
            }
        }
        let last_removed = removed.last().map(|group| group.first.version);
        for entry in left[0].ids.iter().map(|id| &self.entries[id]) {
            if last_removed.is_some() || (entry.base.is_none() && entry.time < cutoff) {
                let (previous, base) = (entry.previous.max(last_removed), Some(Base::Trimmed(now)));
                update.rewritten.push(Entry { previous, base, ..entry.clone() });
            }
        }
    }
}

/// Removes more until the replaced versions fit in `limit`: each time the oldest change of the
/// minion that uses most. Returns what is left.
fn fit(plans: &mut [ScopePlan<'_>], limit: u64) -> u64 {
    #[derive(Default)]
    struct Account {
        bytes: u64,
        /// For each of its scopes that can lose a version: when that was replaced, and the plan.
        next: BinaryHeap<Reverse<(u64, usize)>>,
    }
    let replaced_at = |plan: &ScopePlan<'_>| Some(plan.groups.get(plan.removed + 1)?.first.time);

    let mut accounts = BTreeMap::<MinionId, Account>::new();
    for (index, plan) in plans.iter().enumerate() {
        let Some(time) = replaced_at(plan) else { continue };
        let replaced = &plan.groups[plan.removed..plan.groups.len() - 1];
        let account = accounts.entry(replaced[0].first.scope.minion.clone()).or_default();
        account.bytes += replaced.iter().map(|group| group.bytes).sum::<u64>();
        account.next.push(Reverse((time, index)));
    }
    let mut accounts = Vec::from_iter(accounts.into_values());
    let mut total: u64 = accounts.iter().map(|account| account.bytes).sum();
    let mut largest = BinaryHeap::from_iter(accounts.iter().map(|it| it.bytes).zip(0_usize..));
    while total > limit
        && let Some((_, at)) = largest.pop()
    {
        let account = &mut accounts[at];
        let Some(Reverse((_, index))) = account.next.pop() else { continue };
        let plan = &mut plans[index];
        let freed = plan.groups[plan.removed].bytes;
        plan.removed += 1;
        account.next.extend(replaced_at(plan).map(|time| Reverse((time, index))));
        (account.bytes, total) = (account.bytes - freed, total - freed);
        largest.push((account.bytes, at));
    }
    total
}
