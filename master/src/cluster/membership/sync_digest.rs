//! A digest of this master's keys and inventory heads, which peers compare to find what they are
//! missing.
//!
//! Minions are hashed into 256 buckets, each with a digest of its keys and heads. A follower sends
//! the digests that it has seen and receives the buckets that differ. The same exchange handles a
//! new member, a restart, a healed partition and ordinary updates. No state is kept per follower,
//! so a slow or dead one costs nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use brine_wire::peer::banks::{BankName, Checksum, Checksums};
use brine_wire::peer::messages::{
    ChunkArrival, Decision, Digest, Follow, KeyRecord, ScopeHead, SyncDelta,
};
use brine_wire::{MinionId, ResourceType, Scope, ScopeVersion, codec};
use serde::Serialize;
use tokio::sync::watch;

const BUCKETS: usize = 256;

/// A delta takes no more buckets once it has this many entries. The rest go in the next one.
const MAX_DELTA_ENTRIES: usize = 2000;

/// How many recent chunk arrivals are remembered. A follower that is further behind gets those
/// chunks with the head.
const MAX_ARRIVALS: usize = 4096;

#[derive(Clone, Default)]
pub(crate) struct SyncDigest(watch::Sender<Contents>);

/// Change counters for the keys and for the heads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Revision {
    pub(crate) keys: u64,
    heads: u64,
}

impl SyncDigest {
    pub(crate) fn set_keys(&self, records: impl Iterator<Item = (MinionId, KeyRecord)>) {
        self.0.send_modify(|contents| {
            for (id, record) in records {
                contents.revision.keys += 1;
                let bucket = contents.bucket(&id);
                let replaced = bucket.keys.insert(id.clone(), record);
                replaced
                    .into_iter()
                    .chain([record])
                    .for_each(|record| bucket.toggle(&(&id, record)));
            }
        });
    }

    pub(crate) fn set_heads(&self, heads: impl Iterator<Item = ScopeHead>) {
        self.0.send_modify(|contents| {
            heads.for_each(|head| contents.set_head(&head.scope.clone(), Some(head)))
        });
    }

    pub(crate) fn remove_heads(&self, scopes: &[Scope]) {
        self.0
            .send_modify(|contents| scopes.iter().for_each(|scope| contents.set_head(scope, None)));
    }

    pub(crate) fn record_arrival(&self, arrival: ChunkArrival) {
        self.0.send_modify(|contents| {
            if contents.arrivals.len() == MAX_ARRIVALS {
                contents.arrivals.pop_front();
            }
            contents.arrivals.push_back(arrival);
            contents.last_arrival += 1;
        });
    }

    /// Whether the scope's resource type has the function. `None` if its minion has not listed any.
    pub(crate) fn has_function(&self, scope: &Scope, function: &str) -> Option<bool> {
        let contents = self.0.borrow();
        let head = contents.buckets[bucket_of(&scope.minion)].heads.get(scope)?;
        Some(head.functions.as_ref()?.has(function))
    }

    pub(crate) fn revision(&self) -> Revision {
        self.0.borrow().revision
    }

    pub(crate) fn keys(&self) -> BTreeMap<MinionId, KeyRecord> {
        self.0.borrow().buckets.iter().flat_map(|bucket| bucket.keys.clone()).collect()
    }

    pub(crate) fn key(&self, minion: &MinionId) -> Option<KeyRecord> {
        self.0.borrow().buckets[bucket_of(minion)].keys.get(minion).copied()
    }

    /// The types that any minion has registered, including those with no resources.
    pub(crate) fn types(&self) -> BTreeSet<ResourceType> {
        let (contents, mut types) = (self.0.borrow(), BTreeSet::new());
        for scope in contents.buckets.iter().flat_map(|bucket| bucket.heads.keys()) {
            if !types.contains(&scope.rtype) {
                types.insert(scope.rtype.clone());
            }
        }
        types
    }

    pub(crate) fn version(&self, scope: &Scope) -> Option<ScopeVersion> {
        Some(self.0.borrow().buckets[bucket_of(&scope.minion)].heads.get(scope)?.version)
    }

    pub(crate) fn with_head<T>(
        &self,
        scope: &Scope,
        read: impl FnOnce(&ScopeHead) -> T,
    ) -> Option<T> {
        self.0.borrow().buckets[bucket_of(&scope.minion)].heads.get(scope).map(read)
    }

    pub(crate) fn versions(&self, minion: &MinionId) -> Vec<(Scope, ScopeVersion)> {
        let contents = self.0.borrow();
        let heads = contents.buckets[bucket_of(minion)].heads.values();
        let own = heads.filter(|head| head.scope.minion == *minion);
        own.map(|head| (head.scope.clone(), head.version)).collect()
    }

    /// Waits until this master has the scope at `version` or later, or a key change has made that
    /// version obsolete.
    pub(crate) async fn wait_for_version(&self, scope: &Scope, version: Option<ScopeVersion>) {
        let mut contents = self.0.subscribe();
        let is_obsolete = || {
            self.key(&scope.minion).map(|key| (key.epoch, key.decision))
                > version.map(|it| (it.epoch, Decision::Accepted))
        };
        while self.version(scope) < version && !is_obsolete() && contents.changed().await.is_ok() {}
    }

    /// Like [`wait_for_version`](Self::wait_for_version), for several scopes.
    pub(crate) async fn wait_for_versions(&self, versions: &[(Scope, ScopeVersion)]) {
        for (scope, version) in versions {
            self.wait_for_version(scope, Some(*version)).await;
        }
    }

    /// Per-bucket checksums of the keys and of the two inventory banks, by name.
    pub(crate) fn checksums(&self) -> BTreeMap<String, Checksums> {
        let (mut keys, mut grains, mut resources) =
            (Checksums::new(), Checksums::new(), Checksums::new());
        let minion = ResourceType::minion();
        for (slot, bucket) in (0..=u8::MAX).zip(&self.0.borrow().buckets) {
            for entry in &bucket.keys {
                *keys.entry(slot).or_default() ^= Checksum::of(&[&codec::encode(&entry)]);
            }
            for (scope, head) in &bucket.heads {
                let checksums = if scope.rtype == minion { &mut grains } else { &mut resources };
                *checksums.entry(slot).or_default() ^=
                    Checksum::of(&[&codec::encode(&(scope, head.version))]);
            }
        }
        let banks = [(BankName::Grains, grains), (BankName::ResourceGrains, resources)];
        banks
            .map(|(bank, checksums)| (bank.to_string(), checksums))
            .into_iter()
            .chain([("keys".into(), keys)])
            .collect()
    }

    pub(crate) fn digests(&self) -> Vec<Digest> {
        self.0.borrow().buckets.iter().map(Bucket::digest).collect()
    }

    /// Waits until there are changes that the follower has not seen, and returns them.
    pub(crate) async fn delta(&self, follow: &Follow) -> SyncDelta {
        let mut contents = self.0.subscribe();
        loop {
            if let Some(delta) = contents.borrow_and_update().delta(follow) {
                return delta;
            }
            // `self` is a sender, so the channel stays open.
            let _ = contents.changed().await;
        }
    }
}

struct Contents {
    buckets: Vec<Bucket>,
    arrivals: VecDeque<ChunkArrival>,
    last_arrival: u64,
    revision: Revision,
}

impl Default for Contents {
    fn default() -> Self {
        Self {
            buckets: vec![Bucket::default(); BUCKETS],
            arrivals: VecDeque::new(),
            last_arrival: 0,
            revision: Revision::default(),
        }
    }
}

impl Contents {
    fn bucket(&mut self, minion: &MinionId) -> &mut Bucket {
        &mut self.buckets[bucket_of(minion)]
    }

    fn set_head(&mut self, scope: &Scope, head: Option<ScopeHead>) {
        self.revision.heads += 1;
        let bucket = self.bucket(&scope.minion);
        let replaced = bucket.heads.remove(scope);
        replaced.iter().chain(&head).for_each(|head| bucket.toggle(&(scope, head.version)));
        bucket.heads.extend(head.map(|head| (scope.clone(), head)));
    }

    fn delta(&self, follow: &Follow) -> Option<SyncDelta> {
        let mut delta = SyncDelta { last_arrival: self.last_arrival, ..SyncDelta::default() };
        for (number, (bucket, seen)) in self.buckets.iter().zip(&follow.seen).enumerate() {
            if bucket.digest() != *seen {
                if delta.keys.len() + delta.heads.len() >= MAX_DELTA_ENTRIES {
                    delta.more = true;
                    break;
                }
                delta.buckets.push((number as u16, bucket.digest()));
                delta.keys.extend(bucket.keys.iter().map(|(id, record)| (id.clone(), *record)));
                delta.heads.extend(bucket.heads.values().cloned());
            }
        }
        let Some(last_seen) = follow.last_arrival else { return Some(delta) };
        let unseen =
            usize::try_from(self.last_arrival.saturating_sub(last_seen)).unwrap_or(usize::MAX);
        delta
            .arrivals
            .extend(self.arrivals.range(self.arrivals.len().saturating_sub(unseen)..).cloned());
        (unseen > 0 || !delta.buckets.is_empty()).then_some(delta)
    }
}

/// A minion's key and heads share a bucket, so a follower never receives a head before its key.
fn bucket_of(minion: &MinionId) -> usize {
    blake3::hash(minion.as_str().as_bytes()).as_bytes()[0].into()
}

#[derive(Clone, Default)]
struct Bucket {
    /// The XOR of the entries' hashes. It does not depend on order, and XORing an entry again
    /// removes it.
    sum: [u8; 16],
    keys: BTreeMap<MinionId, KeyRecord>,
    heads: BTreeMap<Scope, ScopeHead>,
}

impl Bucket {
    fn digest(&self) -> Digest {
        Digest(self.sum)
    }

    fn toggle(&mut self, entry: &impl Serialize) {
        let hash = blake3::hash(&codec::encode(entry));
        self.sum.iter_mut().zip(hash.as_bytes()).for_each(|(sum, byte)| *sum ^= byte);
    }
}

#[cfg(test)]
mod tests {
    use brine_wire::{Epoch, Generation, Manifest, ResourceType, ScopeVersion};

    use super::*;

    fn head(minion: usize, generation: u64) -> ScopeHead {
        let scope =
            Scope { minion: format!("m{minion}").parse().unwrap(), rtype: ResourceType::minion() };
        let version = ScopeVersion {
            epoch: Epoch(1),
            generation: Generation(generation),
            manifest: Manifest::default().hash(),
        };
        ScopeHead {
            scope,
            version,
            registered: generation,
            changed: None,
            functions: None,
            per_host: None,
        }
    }

    #[test]
    fn equal_contents_have_equal_digests_whatever_their_history() {
        let (direct, indirect) = (SyncDigest::default(), SyncDigest::default());
        direct.set_heads((0..100).map(|minion| head(minion, 2)));
        indirect.set_heads((0..101).rev().flat_map(|minion| [head(minion, 1), head(minion, 2)]));
        assert_ne!(direct.digests(), indirect.digests());
        indirect.remove_heads(&[head(100, 2).scope]);
        assert_eq!(direct.digests(), indirect.digests());
    }

    #[test]
    fn a_follower_gets_everything_once_in_bounded_deltas_and_then_only_changes() {
        let sync_digest = SyncDigest::default();
        let mut follow = Follow { seen: sync_digest.digests(), last_arrival: Some(0) };
        let mut deltas = || {
            let next = || {
                let delta = sync_digest.0.borrow().delta(&follow)?;
                delta
                    .buckets
                    .iter()
                    .for_each(|&(number, digest)| follow.seen[usize::from(number)] = digest);
                Some(delta.heads)
            };
            std::iter::from_fn(next).collect::<Vec<_>>()
        };
        sync_digest.set_heads((0..5000).map(|minion| head(minion, 1)));
        let first = deltas();
        assert_eq!((first.len(), first.concat().len()), (3, 5000));
        sync_digest.set_heads([head(7, 2)].into_iter());
        let second = deltas().concat();
        assert!(second.contains(&head(7, 2)) && second.len() < 50);
    }
}
