//! The records of all tokens, and the rules for merging them. Members that have seen the same
//! records hold the same ones, in whatever order they arrived.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use brine_runtime::clock::Timestamp;
use brine_wire::codec;
use brine_wire::peer::tokens::{TokenBatch, TokenHash, TokenRecord};

use super::{Grant, Token};

/// How many sessions of one account are kept, ended ones included. The one that expires first is
/// dropped. It needs no tombstone, since the others outlive it and would displace it again.
pub(super) const MAX_SESSIONS: usize = 1000;

/// The size of one batch, which may be exceeded by one record.
const BATCH_BYTES: usize = 1 << 20;
const RECORD_OVERHEAD: usize = 512;

#[derive(Default)]
pub(super) struct Table {
    entries: HashMap<TokenHash, Entry>,
    /// The order in which the entries last changed, for peers to follow.
    by_sequence: BTreeMap<u64, TokenHash>,
    last_sequence: u64,
    by_expiry: BTreeSet<(u64, TokenHash)>,
    /// Each account's part of `by_expiry`.
    sessions: HashMap<String, BTreeSet<(u64, TokenHash)>>,
    /// The entries that were changed or removed, and are not yet so on disk.
    pub(super) unsaved: HashSet<TokenHash>,
}

struct Entry {
    record: TokenRecord,
    /// `None` if it is revoked, or if a later release wrote what this one cannot read.
    grant: Option<Arc<Grant>>,
    sequence: u64,
}

impl Table {
    /// Adopts the records that are new or revoke a known one, and drops those that have expired.
    pub(super) fn merge(&mut self, records: Vec<TokenRecord>, now: Timestamp) {
        for record in records {
            let is_news = |known: &Entry| known.record.grant.is_some() && record.grant.is_none();
            if self.entries.get(&record.hash).is_none_or(is_news) {
                self.insert(record);
            }
        }
        while let Some(&(_, hash)) = self.by_expiry.first().filter(|first| first.0 <= now.0) {
            self.remove(hash);
        }
    }

    pub(super) fn record(&self, hash: TokenHash) -> Option<&TokenRecord> {
        self.entries.get(&hash).map(|entry| &entry.record)
    }

    /// The token, unless it is unknown, revoked or expired.
    pub(super) fn valid(&self, hash: TokenHash, now: Timestamp) -> Option<Token> {
        let entry = self.entries.get(&hash).filter(|entry| entry.record.expires > now.0)?;
        Some(Token { hash, grant: entry.grant.clone()?, expires: Timestamp(entry.record.expires) })
    }

    pub(super) fn all_valid(&self, now: Timestamp) -> impl Iterator<Item = Token> {
        self.by_expiry.iter().filter_map(move |&(_, hash)| self.valid(hash, now))
    }

    /// How many programs' tokens an account has, revoked ones included.
    pub(super) fn created_by(&self, account: &str) -> usize {
        self.entries.values().filter(|it| it.record.created_by.as_deref() == Some(account)).count()
    }

    pub(super) fn has_changes_after(&self, sequence: u64) -> bool {
        self.by_sequence.last_key_value().is_some_and(|(last, _)| *last > sequence)
    }

    pub(super) fn batch_after(&self, sequence: u64) -> TokenBatch {
        let (mut records, mut through, mut bytes) = (Vec::new(), sequence, 0);
        for (&next, hash) in self.by_sequence.range(sequence.saturating_add(1)..) {
            if bytes >= BATCH_BYTES {
                break;
            }
            let record = self.entries[hash].record.clone();
            bytes += RECORD_OVERHEAD + record.grant.as_ref().map_or(0, |grant| grant.len());
            records.push(record);
            through = next;
        }
        TokenBatch { records, through, more: self.has_changes_after(through) }
    }

    fn insert(&mut self, record: TokenRecord) {
        let (hash, position) = (record.hash, (record.expires, record.hash));
        self.remove(hash);
        self.last_sequence += 1;
        self.by_sequence.insert(self.last_sequence, hash);
        self.by_expiry.insert(position);
        let displaced = record.session_of.clone().and_then(|account| {
            let sessions = self.sessions.entry(account).or_default();
            sessions.insert(position);
            sessions.first().copied().filter(|_| sessions.len() > MAX_SESSIONS)
        });
        let grant = record.grant.as_ref().and_then(|bytes| codec::decode::<Grant>(bytes).ok());
        let entry = Entry { record, grant: grant.map(Arc::new), sequence: self.last_sequence };
        self.entries.insert(hash, entry);
        if let Some((_, hash)) = displaced {
            self.remove(hash);
        }
    }

    fn remove(&mut self, hash: TokenHash) {
        self.unsaved.insert(hash);
        let Some(Entry { record, sequence, .. }) = self.entries.remove(&hash) else { return };
        self.by_sequence.remove(&sequence);
        self.by_expiry.remove(&(record.expires, hash));
        if let Some(account) = &record.session_of
            && let Some(sessions) = self.sessions.get_mut(account)
        {
            sessions.remove(&(record.expires, hash));
            if sessions.is_empty() {
                self.sessions.remove(account);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_order_of_arrival_revives_a_revoked_or_displaced_session() {
        let record = |number: usize, is_revoked: bool| TokenRecord {
            hash: TokenHash::of(&number.to_string()),
            session_of: Some("file:alice".into()),
            created_by: None,
            expires: 1 + number as u64,
            grant: (!is_revoked).then(|| vec![0].into()),
        };
        let count = MAX_SESSIONS + 50;
        let created = (0..count).map(|number| record(number, false));
        let revoked = (0..count).step_by(2).map(|number| record(number, true));
        let mut records = Vec::from_iter(created.clone().chain(revoked).chain(created));
        let expected = Vec::from_iter((50..count).map(|number| record(number, number % 2 == 0)));
        for seed in 0..5 {
            fastrand::Rng::with_seed(seed).shuffle(&mut records);
            let mut table = Table::default();
            table.merge(records.clone(), Timestamp(0));
            let mut kept = table.batch_after(0).records;
            kept.sort_by_key(|record| record.expires);
            assert_eq!(kept, expected);
            table.merge(Vec::new(), Timestamp(count as u64));
            assert!(table.entries.is_empty() && table.sessions.is_empty());
        }
    }
}
