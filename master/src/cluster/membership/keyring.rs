//! Stores the master keys that minions authenticate this master by, and replicates them between
//! members.
//!
//! A new key never goes into the Raft log, which a removed member may have read. It is sent in
//! `PeerState`, and only to members that have proved their peer key.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_runtime::storage::Format;
use brine_transport::KeyOffer;
use brine_wire::peer::cluster::Bootstrap;
use brine_wire::types::rotation::{KeyVersion, Keyring};
use brine_wire::{KeyPair, PublicKey};

use super::view::{ClusterState, Linked, View};

/// In `pki_dir`, next to `master.key`. The first rotation creates it.
const FILE: &str = "rotated.keys";

const FORMAT: Format = Format::MASTER_KEYS;

/// Ignores a file left by another cluster.
pub(super) fn load(pki: &Path, first: PublicKey) -> Result<Keyring> {
    let stored: Option<Keyring> = FORMAT.load(&pki.join(FILE))?;
    Ok(stored.filter(|keyring| keyring.first == first).unwrap_or(Keyring::new(first)))
}

pub(super) fn save(pki: &Path, keyring: &Keyring) -> Result<()> {
    FORMAT.save(&pki.join(FILE), keyring)
}

/// Copies the rotated keys for a backup or restore. Newer keys in `to` are kept, because minions
/// may trust no other.
pub(crate) fn copy_rotated_keys(from: &Path, to: &Path) -> Result<()> {
    let Some(mut keyring) = FORMAT.load::<Keyring>(&from.join(FILE))? else { return Ok(()) };
    // A damaged file is replaced.
    if let Ok(later) = load(to, keyring.first) {
        keyring.merge(&later);
    }
    save(to, &keyring)
}

/// Fails if the keyring is out of date and no other member can supply it, since every minion would
/// refuse this master.
pub(super) fn check_complete(view: &View, pki: &Path) -> Result<()> {
    let own = view.key_version();
    let is_lost = view.state.stored_key.is_some_and(|it| it.first == own.first && it > own);
    ensure!(
        !is_lost || !view.others().is_empty() || view.state.rejoining.is_some(),
        "{} is missing or out of date, and minions authenticate this master by a key in it; restore it \
         from a backup",
        pki.join(FILE).display()
    );
    Ok(())
}

/// Merges the keys and removals that members report, and activates each key that a majority of
/// voters has.
pub(super) fn advance(view: &View, state: &mut ClusterState, own_key: &KeyPair) {
    let first = state.bootstrap.as_ref().map_or_else(|| own_key.clone(), Bootstrap::key).public();
    if state.keyring.first != first {
        state.keyring = Keyring::new(first);
    }
    state.stored_key = Some(view.key_version()).filter(|key| key.generation > 0);
    let Some(member_list) = &state.member_list else {
        state.keyring.keys.values_mut().for_each(|key| key.is_active = true);
        return;
    };
    if !member_list.contains(view.store) {
        return;
    }
    let mut members: Vec<&Linked> = view.linked().map(|(_, peer)| peer).collect();
    members.retain(|peer| member_list.contains(peer.store) && peer.state.master_key.is_some());
    state.peer_keys.retain(|store, _| member_list.contains(*store));
    members.retain(|peer| *state.peer_keys.entry(peer.store).or_insert(peer.key) == peer.key);
    // Ignore peers with a newer member list: using an older one, this master could pass their key
    // to a removed member.
    members.retain(|peer| {
        peer.state
            .member_list
            .as_ref()
            .is_some_and(|it| it == member_list || member_list.is_newer_than(it))
    });
    for Linked { state: peer_state, .. } in &members {
        state.removals.stores.extend(&peer_state.removed);
        peer_state.keyring.iter().for_each(|remote| state.keyring.merge(remote));
    }
    if let Some(earlier) = &state.earlier_keys {
        state.keyring.merge(earlier);
        earlier.keys.values().for_each(|key| state.keyring.adopt(&key.key()));
    }
    if state.has_served_alone {
        state.keyring.adopt(own_key);
    }
    let voters =
        Vec::from_iter(member_list.members.iter().filter(|(_, member_info)| member_info.voter));
    for (public, key) in &mut state.keyring.keys {
        let has_key = |peer: &Linked| {
            peer.state.keyring.as_ref().is_some_and(|it| it.keys.contains_key(public))
        };
        let holders = voters.iter().filter(|(store, _)| {
            **store == view.store || members.iter().any(|it| it.store == **store && has_key(it))
        });
        key.is_active |= holders.count() * 2 > voters.len();
    }
}

/// Every key that a connecting minion or peer may ask for, with the current one first.
pub(super) fn offers(first: KeyPair, keyring: &Keyring) -> Arc<[KeyOffer]> {
    let current = keyring.current();
    let mut keys = Vec::from_iter(keyring.keys.values().map(|it| (it.generation, it.key())));
    keys.push((0, first));
    keys.sort_by_key(|(_, key)| key.public() != current.current);
    let offers = keys.into_iter().map(|(generation, key)| {
        // A caller that asks for a key that is not active here got it from a member where it is
        // active.
        let own = KeyVersion { generation, current: key.public(), ..current };
        KeyOffer::new(key, if generation > 0 { current.max(own) } else { current })
    });
    offers.collect()
}
