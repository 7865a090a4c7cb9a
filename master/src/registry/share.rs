//! This master's share of the inventories that are spread over a ring.
//!
//! The index has all that this master can answer for: what it holds of each current inventory, and
//! for a while what it has let go. So a query must name the chunks that it reads, from the atlas.
//! The index changes first and the atlas after it, and a query takes them in the other order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use brine_wire::banks::BankName;
use brine_wire::peer_link::Arrival;
use brine_wire::shards::{Custody, Held};
use brine_wire::{ChunkHash, ChunkRef, Manifest, Scope};
use tokio::sync::{Notify, mpsc, watch};

use super::manifests::Edition;
use super::registrar::Registrar;
use crate::chunks::StoredChunk;
use crate::index::Inventory;
use crate::shards::{Atlas, Audit, Chores, Placement, Shard};

/// A chunk that is let go stays until no query has named it for this long. A master that is a
/// little behind still gets its answer, and so does a listing that is under way.
const LINGER: Duration = Duration::from_secs(5);

/// A chunk counts as lost for this long after it was last reported so.
const MOURNING: Duration = Duration::from_secs(30);

/// What an edition has beside its chunks, if those are only a share of it.
#[derive(Clone)]
pub(super) struct Spread {
    pub(super) manifest: Arc<Manifest>,
    listed: HashSet<ChunkRef>,
    /// What no master has, as far as this one knows.
    lost: HashSet<ChunkHash>,
}

impl Spread {
    pub(super) fn new(manifest: Manifest) -> Self {
        let listed = manifest.0.iter().copied().collect();
        Self { manifest: manifest.into(), listed, lost: HashSet::new() }
    }

    pub(super) fn lists(&self, chunk: ChunkRef) -> bool {
        self.listed.contains(&chunk)
    }

    /// Whether the cluster has the chunk, so that the minion need not send it.
    pub(super) fn vouches_for(&self, chunk: ChunkRef) -> bool {
        self.lists(chunk) && !self.lost.contains(&chunk.hash)
    }

    pub(super) fn has_losses(&self) -> bool {
        !self.lost.is_empty()
    }

    pub(super) fn lists_a_chunk_twice(&self) -> bool {
        self.listed.len() < self.manifest.0.len()
    }
}

pub(super) struct Share {
    pub(super) placement: Placement,
    pub(super) atlas: watch::Sender<Arc<Atlas>>,
    pub(super) new_chores: Arc<Notify>,
    /// Each waits with its minion's call, which counts against that connection's bound.
    pub(super) audits: mpsc::UnboundedSender<Audit>,
    /// Only for the scopes that have any.
    chores: BTreeMap<Scope, Chore>,
    leaving: BTreeMap<Scope, Vec<Arc<StoredChunk>>>,
    /// When each scope last had a loss reported.
    mourning: BTreeMap<Scope, Instant>,
}

#[derive(Default)]
struct Chore {
    lacking: Vec<Arrival>,
    surplus: Vec<Arrival>,
}

impl Share {
    pub(super) fn new(placement: Placement, audits: mpsc::UnboundedSender<Audit>) -> Self {
        let atlas = Atlas { placement: placement.clone(), manifests: BTreeMap::new() };
        let (new_chores, chores, leaving, mourning) = Default::default();
        let atlas = watch::Sender::new(atlas.into());
        Self { placement, atlas, new_chores, audits, chores, leaving, mourning }
    }

    /// Lets the chunks of `before` that the edition does not hold linger, and returns all that the
    /// index is to have of its scope.
    pub(super) fn succeed(&mut self, edition: &Edition, before: &Inventory) -> (Scope, Inventory) {
        let scope = edition.scope().clone();
        let mut leaving = self.leaving.remove(&scope).unwrap_or_default();
        if !self.placement.spreads(&scope) {
            return edition.for_index();
        }
        let held = edition.held();
        let is_leaving = |chunk: &Arc<StoredChunk>| !held.contains(&chunk.name().hash);
        leaving.retain(is_leaving);
        leaving.extend(before.iter().filter(|it| is_leaving(it)).inspect(|it| it.touch()).cloned());
        let shown = edition.inventory.iter().chain(&leaving).cloned().collect();
        if !leaving.is_empty() {
            self.leaving.insert(scope.clone(), leaving);
        }
        (scope, shown)
    }

    /// Enters an edition that the index has in the atlas, and works out its chores.
    pub(super) fn enter(&mut self, edition: &Edition) {
        let scope = edition.scope();
        let manifest = edition.spread.as_ref().map(|spread| &spread.manifest);
        self.chart(scope, manifest.filter(|manifest| !manifest.0.is_empty()));
        self.chores.remove(scope);
        let Some(manifest) = manifest else { return };
        let (mut chore, version) = (Chore::default(), edition.head.version);
        let damaged = edition.inventory.iter().filter(|chunk| chunk.is_damaged());
        let damaged: HashSet<_> = damaged.map(|chunk| chunk.name().hash).collect();
        let held = edition.held();
        for &chunk in &manifest.0 {
            let list = match self.placement.owns(Shard { scope, chunk }) {
                true if !held.contains(&chunk.hash) || damaged.contains(&chunk.hash) => {
                    &mut chore.lacking
                }
                false if held.contains(&chunk.hash) => &mut chore.surplus,
                _ => continue,
            };
            let (epoch, generation) = (version.epoch, version.generation);
            list.push(Arrival { scope: scope.clone(), epoch, generation, chunk });
        }
        if !chore.lacking.is_empty() || !chore.surplus.is_empty() {
            self.chores.insert(scope.clone(), chore);
            self.new_chores.notify_one();
        }
    }

    pub(super) fn forget(&mut self, scope: &Scope) {
        self.chart(scope, None);
        self.chores.remove(scope);
        self.leaving.remove(scope);
    }

    pub(super) fn chores(&self) -> Chores {
        let all = |list: fn(&Chore) -> &Vec<Arrival>| self.chores.values().flat_map(list).cloned();
        Chores {
            placement: self.placement.clone(),
            lacking: all(|chore| &chore.lacking).collect(),
            surplus: all(|chore| &chore.surplus).collect(),
        }
    }

    fn chart(&self, scope: &Scope, manifest: Option<&Arc<Manifest>>) {
        if self.atlas.borrow().manifests.get(scope).map(Arc::as_ptr) != manifest.map(Arc::as_ptr) {
            self.atlas.send_modify(|atlas| {
                let manifests = &mut Arc::make_mut(atlas).manifests;
                match manifest {
                    Some(manifest) => manifests.insert(scope.clone(), manifest.clone()),
                    None => manifests.remove(scope),
                };
            });
        }
    }
}

impl Registrar {
    pub(super) fn place(&mut self, placement: Placement) {
        if placement != self.share.placement {
            self.share.placement = placement.clone();
            self.share.atlas.send_modify(|atlas| Arc::make_mut(atlas).placement = placement);
            self.review_share();
        }
    }

    /// Works out all chores again.
    pub(super) fn review_share(&mut self) {
        let editions = self.holdings.all().filter_map(|(_, _, holding)| holding.committed.as_ref());
        editions.for_each(|edition| self.share.enter(edition));
    }

    pub(super) fn held(&mut self) -> BTreeMap<BankName, Held> {
        let mut banks = BTreeMap::from(
            [BankName::Grains, BankName::ResourceGrains].map(|bank| (bank, Held::default())),
        );
        for edition in self.holdings.all().filter_map(|(_, _, holding)| holding.committed.as_ref())
        {
            let is_minion = edition.scope().rtype.is_minion();
            let bank = if is_minion { BankName::Grains } else { BankName::ResourceGrains };
            let held = banks.entry(bank).or_default();
            for chunk in edition.inventory.iter().filter(|chunk| !chunk.is_damaged()) {
                held.chunks += 1;
                held.rows += u64::from(chunk.name().records);
            }
            if let Some(chore) = self.share.chores.get(edition.scope()) {
                held.lacking += chore.lacking.len() as u64;
                held.surplus += chore.surplus.len() as u64;
            }
        }
        banks
    }

    pub(super) fn custody(&mut self, chunks: &[ChunkHash]) -> Vec<Custody> {
        let mut committed = HashMap::new();
        let custody = chunks.iter().map(|&hash| {
            let Some(stored) = self.chunks.find(hash) else { return Custody::Absent };
            let (scope, chunk) = (stored.scope(), stored.name());
            let held = committed.entry(scope.clone()).or_insert_with(|| {
                self.holdings.edition(scope).map(|edition| edition.held()).unwrap_or_default()
            });
            match held.contains(&hash) && self.share.placement.owns(Shard { scope, chunk }) {
                true => Custody::Kept,
                false => Custody::Present,
            }
        });
        custody.collect()
    }

    /// Lets go of chunks that their owners keep, if `placement` still says who those are.
    pub(super) fn release(&mut self, placement: &Placement, chunks: &[Arrival]) {
        if *placement == self.share.placement {
            let released: HashSet<_> = chunks.iter().map(|arrival| arrival.chunk.hash).collect();
            let changes = chunks.chunk_by(|a, b| a.scope == b.scope).filter_map(|some| {
                let held = self.holdings.edition(&some[0].scope)?.inventory.iter();
                let kept = held.filter(|chunk| !released.contains(&chunk.name().hash));
                Some((some[0].scope.clone(), kept.cloned().collect()))
            });
            let changes = changes.collect();
            self.reshape(changes);
        }
    }

    /// Takes into these scopes' editions the chunks that have been fetched for them.
    pub(super) fn refill(&mut self, scopes: BTreeSet<Scope>) -> Result<()> {
        let mut changes = Vec::new();
        for scope in scopes {
            let Some(edition) = self.holdings.edition(&scope) else { continue };
            let Some(spread) = &mut edition.spread else { continue };
            let manifest = spread.manifest.clone();
            spread.lost.retain(|&hash| self.chunks.find(hash).is_none());
            let held = edition.held();
            let wanted = manifest.0.iter().filter(|&&chunk| {
                held.contains(&chunk.hash)
                    || self.share.placement.owns(Shard { scope: &scope, chunk })
            });
            let inventory = wanted.filter_map(|&chunk| self.chunks.get(&scope, chunk)).collect();
            changes.push((scope, inventory));
        }
        let outcomes = self.index.prepare(&changes, false);
        let mut prepared = outcomes.iter().map(Result::is_ok);
        changes.retain(|_| prepared.next() == Some(true));
        let scopes = Vec::from_iter(changes.iter().map(|(scope, _)| scope.clone()));
        self.reshape(changes);
        for scope in &scopes {
            if let Some(holding) = self.holdings.get(scope) {
                holding.close_spent_window();
            }
        }
        outcomes.into_iter().try_for_each(|outcome| Ok(outcome?))
    }

    /// Notes that no master has these chunks, and has their minions register again.
    pub(super) fn lose(&mut self, chunks: Vec<(Scope, ChunkHash)>) {
        for some in chunks.chunk_by(|a, b| a.0 == b.0) {
            let scope = &some[0].0;
            let gone =
                some.iter().map(|(_, hash)| *hash).filter(|&it| self.chunks.find(it).is_none());
            if self.mourn(scope, gone.collect()) {
                tracing::warn!("no master has all of {scope}, until its minion sends it again");
                self.holdings.tell(&scope.minion, self.window_ttl);
            }
        }
    }

    /// Ceases to vouch for these chunks. Returns whether they are the scope's first losses.
    pub(super) fn mourn(&mut self, scope: &Scope, gone: HashSet<ChunkHash>) -> bool {
        let Some(Edition { spread: Some(spread), .. }) = self.holdings.edition(scope) else {
            return false;
        };
        let had_losses = spread.has_losses();
        let listed = spread.manifest.0.iter().map(|chunk| chunk.hash);
        spread.lost.extend(listed.filter(|hash| gone.contains(hash)));
        self.share.mourning.insert(scope.clone(), Instant::now());
        !had_losses && spread.has_losses()
    }

    pub(super) fn keep_up_share(&mut self, now: Instant) {
        for (scope, _) in self.share.mourning.extract_if(.., |_, since| now >= *since + MOURNING) {
            if let Some(Edition { spread: Some(spread), .. }) = self.holdings.edition(&scope) {
                spread.lost.clear();
            }
        }
        let mut changes = Vec::new();
        for (scope, leaving) in &mut self.share.leaving {
            if leaving.extract_if(.., |chunk| chunk.untouched_for(now) >= LINGER).count() > 0
                && let Some(edition) = self.holdings.edition(scope)
            {
                let shown = edition.inventory.iter().chain(&*leaving).cloned().collect();
                changes.push((scope.clone(), shown));
            }
        }
        self.share.leaving.retain(|_, leaving| !leaving.is_empty());
        if !changes.is_empty() {
            self.index.publish(changes);
        }
    }

    /// Changes which chunks of their editions these scopes hold. The index has them prepared.
    fn reshape(&mut self, changes: Vec<(Scope, Inventory)>) {
        let mut shown = Vec::new();
        for (scope, inventory) in changes {
            let Some(edition) = self.holdings.edition(&scope) else { continue };
            let before = std::mem::replace(&mut edition.inventory, inventory);
            // After a change of route, it is an inventory like any other once all of it is here.
            if !self.share.placement.spreads(&scope) {
                edition.spread.take_if(|spread| spread.manifest.0.len() == edition.inventory.len());
            }
            shown.push(self.share.succeed(edition, &before));
        }
        let scopes = Vec::from_iter(shown.iter().map(|(scope, _)| scope.clone()));
        self.index.publish(shown);
        for scope in &scopes {
            if let Some(edition) = self.holdings.edition(scope) {
                self.share.enter(edition);
            }
        }
    }
}
