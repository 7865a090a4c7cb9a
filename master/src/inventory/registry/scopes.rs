//! The registry's in-memory state: the scopes of each accepted minion.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brine_index::chunks::StoredChunk;
use brine_runtime::clock::Timestamp;
use brine_transport::Sender;
use brine_wire::minion::register::{InventoryHeads, Refusal};
use brine_wire::{ChunkRef, Epoch, MinionId, ResourceType, Scope, ScopeVersion, ToMinion, limits};
use serde::Serialize;

use super::manifests::InventoryVersion;
use super::window::{RegisterWindow, ResourceLimit};

#[derive(Default)]
pub(super) struct Scopes(BTreeMap<MinionId, MinionState>);

/// One accepted minion. Its scopes belong to its epoch, and are dropped when the epoch ends.
pub(super) struct MinionState {
    epoch: Epoch,
    pub(super) scopes: BTreeMap<ResourceType, ScopeState>,
    /// The connection on which to notify the minion of changes that it did not make.
    pub(super) daemon: Option<Sender<ToMinion>>,
}

#[derive(Default)]
pub(super) struct ScopeState {
    pub(super) committed: Option<InventoryVersion>,
    /// The committed inventory's local size when it was last measured.
    pub(super) committed_bytes: u64,
    pub(super) window: Option<Box<RegisterWindow<Arc<StoredChunk>>>>,
    /// The last registration's error. Cleared when one succeeds.
    pub(super) error: Option<String>,
}

/// One scope in `resource.status`.
#[derive(Debug, Default, Serialize)]
pub(crate) struct ScopeStatus {
    generation: Option<u64>,
    pub(crate) count: u64,
    /// Seconds since the minion registered it.
    age: Option<u64>,
    window: Option<WindowStatus>,
    pub(crate) last_error: Option<String>,
    /// Whether the error came from a registration, rather than from damage on this master's disk.
    #[serde(skip)]
    pub(crate) has_failed: bool,
}

#[derive(Debug, Serialize)]
struct WindowStatus {
    generation: u64,
    chunks: usize,
    count: u64,
    age: u64,
}

impl ScopeStatus {
    pub(crate) fn is_registering(&self) -> bool {
        self.window.is_some()
    }
}

impl Scopes {
    /// Starts, changes or ends a minion's epoch, and returns the scopes that this invalidates.
    pub(super) fn set_epoch(&mut self, minion: &MinionId, epoch: Option<Epoch>) -> Vec<Scope> {
        let ended = match epoch {
            Some(epoch) => self.0.insert(
                minion.clone(),
                MinionState { epoch, scopes: BTreeMap::new(), daemon: None },
            ),
            None => self.0.remove(minion),
        };
        let types = ended.into_iter().flat_map(|minion_state| minion_state.scopes.into_keys());
        types.map(|rtype| Scope { minion: minion.clone(), rtype }).collect()
    }

    /// Returns the minion's state if it is accepted under `epoch`.
    pub(super) fn minion_state(
        &mut self,
        minion: &MinionId,
        epoch: Epoch,
    ) -> Option<&mut MinionState> {
        self.0.get_mut(minion).filter(|minion_state| minion_state.epoch == epoch)
    }

    /// Returns a scope for writing under `epoch`, creating it if needed.
    pub(super) fn get_for_write(
        &mut self,
        scope: &Scope,
        epoch: Epoch,
    ) -> Result<&mut ScopeState, Refusal> {
        let minion_state = self.minion_state(&scope.minion, epoch);
        let minion_state = minion_state
            .ok_or_else(|| Refusal::Unavailable("the minion's key is not accepted".into()))?;
        if minion_state.scopes.len() >= limits::TYPES_PER_MINION
            && !minion_state.scopes.contains_key(&scope.rtype)
        {
            return Err(Refusal::Invalid(format!(
                "the minion has used {} types, which is the limit; delete its key to start over",
                limits::TYPES_PER_MINION
            )));
        }
        Ok(minion_state.scopes.entry(scope.rtype.clone()).or_default())
    }

    /// Returns a scope of an accepted minion, creating it if needed. Does not check the epoch.
    pub(super) fn get_or_create(&mut self, scope: &Scope) -> Option<&mut ScopeState> {
        Some(self.0.get_mut(&scope.minion)?.scopes.entry(scope.rtype.clone()).or_default())
    }

    pub(super) fn get(&mut self, scope: &Scope) -> Option<&mut ScopeState> {
        self.0.get_mut(&scope.minion)?.scopes.get_mut(&scope.rtype)
    }

    pub(super) fn window(
        &mut self,
        scope: &Scope,
    ) -> Option<&mut RegisterWindow<Arc<StoredChunk>>> {
        self.get(scope)?.window.as_deref_mut()
    }

    pub(super) fn minions(&self) -> impl Iterator<Item = &MinionId> {
        self.0.keys()
    }

    pub(super) fn epoch(&self, minion: &MinionId) -> Option<Epoch> {
        Some(self.0.get(minion)?.epoch)
    }

    pub(super) fn of_minion<'a>(
        &'a self,
        minion: &MinionId,
    ) -> impl Iterator<Item = (&'a ResourceType, &'a ScopeState)> + use<'a> {
        self.0.get(minion).into_iter().flat_map(|minion_state| &minion_state.scopes)
    }

    pub(super) fn inventory(&self, scope: &Scope) -> Option<&InventoryVersion> {
        self.0.get(&scope.minion)?.scopes.get(&scope.rtype)?.committed.as_ref()
    }

    pub(super) fn committed(&mut self, scope: &Scope) -> Option<&mut InventoryVersion> {
        self.get(scope)?.committed.as_mut()
    }

    /// Whether `version` has the minion's epoch and is either newer than the committed inventory,
    /// or equal to one that is damaged.
    pub(super) fn wants(&self, scope: &Scope, version: ScopeVersion) -> bool {
        self.0.get(&scope.minion).is_some_and(|minion_state| {
            let committed =
                minion_state.scopes.get(&scope.rtype).and_then(|state| state.committed.as_ref());
            minion_state.epoch == version.epoch
                && committed.is_none_or(|inventory| {
                    inventory.head.version < version
                        || (inventory.head.version == version && inventory.is_damaged())
                })
        })
    }

    /// Returns the minion's resource limit, and how much of it its other scopes use. Its own grains
    /// do not count as a resource.
    pub(super) fn resource_limit(&self, scope: &Scope, limit: u64) -> ResourceLimit {
        if scope.rtype.is_minion() {
            return ResourceLimit { limit: 1, used: 0 };
        }
        let scopes = self.of_minion(&scope.minion);
        let others = scopes.filter(|(rtype, _)| **rtype != scope.rtype && !rtype.is_minion());
        ResourceLimit { limit, used: others.map(|(_, state)| state.max_records()).sum() }
    }

    pub(super) fn iter_mut(
        &mut self,
    ) -> impl Iterator<Item = (&MinionId, &ResourceType, &mut ScopeState)> {
        self.0.iter_mut().flat_map(|(minion, minion_state)| {
            minion_state.scopes.iter_mut().map(move |(rtype, state)| (minion, rtype, state))
        })
    }

    /// Sends this master's heads to the minion's daemon, if it is connected.
    pub(super) fn send_heads(&self, minion: &MinionId, window_ttl: Duration) {
        let Some(MinionState { scopes, daemon: Some(daemon), .. }) = self.0.get(minion) else {
            return;
        };
        let inventories = scopes.values().filter_map(|state| state.committed.as_ref());
        let heads = inventories.map(InventoryVersion::for_minion).collect();
        daemon.notify(InventoryHeads { heads, window_ttl_ms: window_ttl.as_millis() as u64 });
    }
}

impl ScopeState {
    pub(super) fn window(&mut self, now: Instant) -> &mut RegisterWindow<Arc<StoredChunk>> {
        self.window.get_or_insert_with(|| Box::new(RegisterWindow::new(now)))
    }

    /// Sets the committed inventory, and closes the window unless it is for a later generation.
    pub(super) fn commit(&mut self, inventory: InventoryVersion) {
        (self.committed, self.error) = (Some(inventory), None);
        self.measure();
        self.close_obsolete_window();
    }

    pub(super) fn measure(&mut self) {
        let chunks = self.committed.iter().flat_map(|inventory| inventory.chunks.iter());
        self.committed_bytes = chunks.map(|chunk| chunk.size()).sum();
    }

    pub(super) fn window_bytes(&self) -> u64 {
        self.window.as_ref().map_or(0, |window| window.bytes())
    }

    /// The larger of the committed size and the window's size.
    pub(super) fn bytes(&self) -> u64 {
        self.committed_bytes.max(self.window_bytes())
    }

    /// Closes the window if it is no newer than an undamaged committed inventory.
    pub(super) fn close_obsolete_window(&mut self) {
        if let Some(inventory) = self.committed.as_ref().filter(|inventory| !inventory.is_damaged())
        {
            self.window.take_if(|window| window.generation() <= inventory.head.version.generation);
        }
    }

    /// Whether the chunk is in the committed sharded inventory and is not known to be lost.
    pub(super) fn is_in_cluster(&self, chunk: ChunkRef) -> bool {
        let sharded = self.committed.as_ref().and_then(|inventory| inventory.sharded.as_ref());
        sharded.is_some_and(|sharded| sharded.is_in_cluster(chunk))
    }

    pub(super) fn fail(&mut self, error: String) {
        (self.window, self.error) = (None, Some(error));
    }

    pub(super) fn status(&self, now: Instant) -> ScopeStatus {
        let head = self.committed.as_ref().map(|inventory| &inventory.head);
        ScopeStatus {
            generation: head.map(|head| head.version.generation.0),
            count: self.count(),
            age: head.map(|head| Timestamp::now().since(Timestamp(head.registered)).as_secs()),
            window: self.window.as_ref().map(|window| {
                let (chunks, count) = window.size();
                WindowStatus {
                    generation: window.generation().0,
                    chunks,
                    count,
                    age: window.age(now).as_secs(),
                }
            }),
            last_error: self.error.clone().or_else(|| self.damage_message()),
            has_failed: self.error.is_some(),
        }
    }

    fn damage_message(&self) -> Option<String> {
        let inventory = self.committed.as_ref().filter(|inventory| inventory.needs_resend())?;
        let effect = if inventory.is_lost { "fails queries" } else { "may fail a query" };
        Some(format!("the stored inventory is damaged, and {effect} until it is sent again"))
    }

    fn count(&self) -> u64 {
        self.committed.as_ref().map_or(0, |inventory| inventory.count)
    }

    /// The larger of the committed record count and the window's.
    fn max_records(&self) -> u64 {
        self.count().max(self.window.as_ref().map_or(0, |window| window.offered_records()))
    }
}
