//! Decides whether this master bootstraps a cluster or joins one.
//!
//! One master writes the bootstrap record, and only once all planned masters are linked to it,
//! agree on the peer list, and have no cluster. A master accepts only one bootstrap record, except
//! in a recovery. So even if a founder is wiped at the worst moment, at most one bootstrap record
//! ever gets a quorum.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use brine_wire::peer::cluster::{
    Bootstrap, ClusterInfo, Incarnation, MemberInfo, MemberList, Rejoining,
};
use brine_wire::{BootstrapId, MemberId, StoreId};

use super::view::{ClusterState, DialState, Linked, View};

/// Computes the next cluster state from the view. `new_bootstrap` creates a bootstrap record for
/// the given initial members.
pub(super) fn advance(
    view: &View,
    new_bootstrap: impl FnOnce(MemberList) -> Bootstrap,
) -> ClusterState {
    let mut state =
        ClusterState { masters_by_address: masters_by_address(view), ..view.state.clone() };
    // A master with its own keys or plans must not merge them into a cluster's.
    let has_no_other_fleet = !view.has_fleet || state.member_list.is_some();
    for (_, Linked { state: peer_state, .. }) in view.linked().filter(|_| has_no_other_fleet) {
        if let Some(member_list) = &peer_state.member_list {
            apply_member_list(&mut state, view, member_list, peer_state.bootstrap.as_ref());
        }
    }
    if let Some(member_list) = &view.committed {
        apply_member_list(&mut state, view, member_list, None);
    }
    if state.member_list.is_none()
        && !view.is_standalone()
        && let Ok(members) = initial_members(view)
    {
        return bootstrapped_state(
            view,
            new_bootstrap(first_member_list(view.store, members)),
            view.has_fleet,
        );
    }
    state.caught_up |= has_caught_up(view);
    state
}

/// Returns the state of a standalone master that becomes a one-member cluster, so that others can
/// be added.
pub(super) fn bootstrap_alone(
    view: &View,
    at: String,
    new_bootstrap: impl FnOnce(MemberList) -> Bootstrap,
) -> ClusterState {
    let member_info = MemberInfo { member: view.member.clone(), address: at, voter: true };
    bootstrapped_state(
        view,
        new_bootstrap(first_member_list(view.store, [(view.store, member_info)].into())),
        true,
    )
}

/// Returns the state that starts a new era after a lost quorum. Its members are the reachable ones,
/// whether their disks are intact or empty.
pub(super) fn recover(
    view: &View,
    new_bootstrap: impl FnOnce(MemberList) -> Bootstrap,
) -> Result<ClusterState> {
    let restored = view.state.rejoining.as_ref().filter(|_| view.state.bootstrap.is_some());
    let own = view.member_list().filter(|_| view.state.caught_up);
    let Some(member_list) = own.or(restored.map(|it| &it.cluster.member_list)) else {
        bail!("this master does not have a cluster's data; run it on one that does")
    };
    ensure!(view.check_quorum().is_err(), "the cluster has a quorum, so it needs no recovery");
    let is_intact = |peer: &Linked| {
        let theirs = peer.cluster().map(|it| it.member_list.incarnation.bootstrap_id);
        peer.state.caught_up && theirs == Some(member_list.incarnation.bootstrap_id)
    };
    if let Some((_, peer)) = view.linked().find(|it| restored.is_some() && is_intact(it.1)) {
        bail!("this master's data was restored, and that of {} was not; run it there", peer.member);
    }
    let reachable = member_list.stores_by_member().into_iter().filter_map(|(member, store)| {
        let member_info = MemberInfo { voter: true, ..member_list.members[&store].clone() };
        let successor =
            || view.linked().find(|(_, peer)| peer.can_join(member_list) && peer.member == *member);
        let store = match store {
            _ if *member == view.member => view.store,
            store if view.is_reachable(store) => store,
            _ => successor()?.1.store,
        };
        Some((store, member_info))
    });
    let incarnation = Incarnation {
        era: member_list.incarnation.era + 1,
        nonce: fastrand::u64(..),
        ..member_list.incarnation
    };
    let next = MemberList { incarnation, index: 0, members: reachable.collect() };
    let mut state = bootstrapped_state(view, new_bootstrap(next.clone()), true);
    // After a restore, record no removals: the other disks are lost, and the resulting key rotation
    // would make the backup useless.
    if restored.is_none() {
        record_removals(&mut state, view, member_list, &next);
    }
    Ok(state)
}

/// Explains why this master is not a member of a cluster.
pub(super) fn why_not_member(view: &View) -> String {
    if view.state.member_list.is_some() {
        return "this master was removed from its cluster; to use it again, empty its data directory"
            .into();
    }
    if let Some(why) = view.state.rejoining.as_ref().and_then(|it| why_rejoining(view, it)) {
        return why;
    }
    let found = view.linked().find_map(|(_, peer)| Some((peer, peer.state.member_list.as_ref()?)));
    match found {
        Some((peer, _)) if view.has_fleet => format!(
            "this master has a fleet of its own, so it cannot join the cluster of {}; \
             empty its data directory first",
            peer.member
        ),
        Some((peer, member_list)) if member_list.stores_by_member().contains_key(&view.member) => {
            format!(
                "the cluster of {} has a member {} with another disk; this master takes its place once \
             a leader finds it at that member's address, or by cluster.add or cluster.recover",
                peer.member, view.member
            )
        }
        Some((peer, _)) => format!(
            "the cluster was bootstrapped without this master; on {} run: brine-run cluster.add ADDRESS",
            peer.member
        ),
        None => {
            let why = initial_members(view).err().unwrap_or_else(|| "it will be shortly".into());
            format!("the cluster is not bootstrapped: {why}")
        }
    }
}

/// Returns `None` if the reason is the same as for any master with an empty disk.
fn why_rejoining(view: &View, rejoining: &Rejoining) -> Option<String> {
    let found =
        Vec::from_iter(view.linked().filter_map(|(_, it)| Some((it, it.cluster()?.member_list))));
    let awaited = &rejoining.cluster.member_list;
    let same = found.iter().find(|(_, member_list)| {
        member_list.incarnation.bootstrap_id == awaited.incarnation.bootstrap_id
    });
    Some(match (same, found.first()) {
        (Some((peer, member_list)), _)
            if rejoining.has_data && member_list.stores_by_member().contains_key(&view.member) =>
        {
            format!(
                "this master's data was restored, so the cluster of {} knows this member with another \
                 disk; it rejoins once the other members have a leader, or by cluster.recover there",
                peer.member
            )
        }
        (Some(_), _) => return None,
        _ if !rejoining.has_data => format!(
            "this master is joining an older cluster with its cluster_id, and waits for one of {}",
            Vec::from_iter(awaited.stores_by_member().into_keys().map(MemberId::as_str)).join(", ")
        ),
        (None, Some((peer, _))) => format!(
            "this master's data was restored from another cluster than that of {}; to join that \
             one, empty its data directory",
            peer.member
        ),
        (None, None) => "this master's data was restored, and it waits for the other members; if \
                         all their disks are lost, run: brine-run cluster.recover"
            .into(),
    })
}

impl Linked {
    /// The cluster that the peer is a member of.
    pub(super) fn cluster(&self) -> Option<ClusterInfo> {
        let member_list = self
            .state
            .member_list
            .as_ref()
            .filter(|member_list| member_list.contains(self.store))?;
        Some(ClusterInfo {
            member_list: member_list.clone(),
            bootstrapped_at: self.state.bootstrapped_at,
        })
    }

    pub(crate) fn can_join(&self, member_list: &MemberList) -> bool {
        self.has_no_data() && may_join(self.state.rejoining.as_ref(), member_list)
    }

    /// Whether the peer has no cluster, keys or plans, and so loses nothing by joining.
    pub(crate) fn has_no_data(&self) -> bool {
        self.state.member_list.is_none() && !self.state.has_fleet
    }
}

/// A master that kept one cluster's keys must not join another cluster.
fn may_join(rejoining: Option<&Rejoining>, member_list: &MemberList) -> bool {
    rejoining.is_none_or(|it| {
        !it.has_data
            || it.cluster.member_list.incarnation.bootstrap_id
                == member_list.incarnation.bootstrap_id
    })
}

fn masters_by_address(view: &View) -> BTreeMap<String, (MemberId, StoreId)> {
    let masters_by_address = view.configured_peers.iter().filter_map(|address| {
        let master = match view.links.get(address) {
            Some(DialState::Local) => (view.member.clone(), view.store),
            Some(DialState::Linked(linked)) => (linked.member.clone(), linked.store),
            _ => view.state.masters_by_address.get(&address.to_string())?.clone(),
        };
        Some((address.to_string(), master))
    });
    masters_by_address.collect()
}

/// Adopts `member_list` if it succeeds the stored one or, with none stored, if it includes this
/// master.
fn apply_member_list(
    state: &mut ClusterState,
    view: &View,
    member_list: &MemberList,
    bootstrap: Option<&Bootstrap>,
) {
    let store = view.store;
    let is_joinable =
        member_list.contains(store) && may_join(state.rejoining.as_ref(), member_list);
    if !state.member_list.as_ref().map_or(is_joinable, |own| member_list.is_newer_than(own)) {
        return;
    }
    let fits =
        |bootstrap: &&Bootstrap| bootstrap.initial_members.incarnation == member_list.incarnation;
    match state.bootstrap.iter().chain(bootstrap).find(fits) {
        Some(bootstrap) => state.bootstrap = Some(bootstrap.clone()),
        None if member_list.contains(store) => return,
        None => {}
    }
    state.rejoining = None;
    if let Some(before) = state.member_list.replace(member_list.clone()) {
        record_removals(state, view, &before, member_list);
    }
}

/// Records the members that are in `before` but not `after`. One that only changed its disk does
/// not count.
fn record_removals(state: &mut ClusterState, view: &View, before: &MemberList, after: &MemberList) {
    let (removals, staying) = (&mut state.removals, after.stores_by_member());
    for (store, member_info) in
        before.members.iter().filter(|it| !staying.contains_key(&it.1.member))
    {
        removals.stores.insert(*store);
        removals.secrets.extend(&view.secrets);
        // Keep dialling across a recovery: two survivors that recovered separately must still find
        // each other.
        if before.incarnation == after.incarnation && after.contains(view.store) {
            let of_member = state
                .masters_by_address
                .iter()
                .filter(|(_, (member, _))| *member == member_info.member);
            let addresses = of_member.map(|(address, _)| address).chain([&member_info.address]);
            removals.addresses.extend(addresses.map(|it| (it.clone(), member_info.member.clone())));
        }
    }
    removals.addresses.retain(|address, member| {
        !after
            .members
            .values()
            .any(|member_info| member_info.member == *member || member_info.address == *address)
    });
}

/// Whether this master has copied from every reachable member that has the data, and has the newest
/// master key. If all members are reachable and none has the data, there is nothing to wait for.
fn has_caught_up(view: &View) -> bool {
    if view.member_list().is_none() {
        return false;
    }
    let others = view.others();
    let peers: Vec<_> =
        others.iter().filter_map(|(_, store)| Some(view.peer_link(*store)?.1)).collect();
    let mut sources = peers.iter().filter(|peer| peer.state.caught_up).peekable();
    let own = view.key_version();
    let mut keys = peers.iter().filter_map(|peer| peer.state.master_key);
    let has_key = keys.all(|key| key.generation <= own.generation);
    (sources.peek().is_some() || peers.len() == others.len())
        && sources.all(|peer| peer.is_synced)
        && has_key
}

/// Returns the members of a new cluster if this master should bootstrap it now, or else the reason
/// not to.
fn initial_members(view: &View) -> Result<BTreeMap<StoreId, MemberInfo>, String> {
    if let Some(MemberInfo { member, address, .. }) = view.callers.values().next() {
        return Err(format!("{member} at {address} has a cluster with a member of this id"));
    }
    let mut peers = BTreeMap::<&MemberId, (String, &Linked)>::new();
    let (mut absent, own) = (Vec::new(), view.peer_state(None));
    for address in &view.configured_peers {
        match view.links.get(address) {
            Some(DialState::Local) => {}
            Some(DialState::Linked(peer)) => {
                if let Some((other, duplicate)) =
                    peers.insert(&peer.member, (address.to_string(), peer))
                    && duplicate.store != peer.store
                {
                    let id = &peer.member;
                    return Err(format!(
                        "the masters at {other} and {address} both have the id {id}"
                    ));
                }
            }
            Some(DialState::Failed(why)) => absent.push(format!("{address} ({why})")),
            _ => absent.push(address.to_string()),
        }
    }
    let everyone: BTreeSet<_> = peers.keys().copied().chain([&view.member]).collect();
    for (id, (_, Linked { state: peer_state, .. })) in &peers {
        let theirs: BTreeSet<_> = peer_state.reached.keys().chain([*id]).collect();
        let both_know_all = absent.is_empty() && peer_state.unreached.is_empty();
        if peer_state.expected_size() != own.expected_size()
            || (both_know_all && theirs != everyone)
        {
            return Err(format!(
                "the peer lists disagree: {id} expects {}, and {} expects {}",
                names(id, &peer_state.reached, &peer_state.unreached),
                view.member,
                names(&view.member, &own.reached, &own.unreached),
            ));
        }
    }
    if !absent.is_empty() {
        return Err(format!("waiting for {}", absent.join(", ")));
    }
    if let Some((id, (_, peer))) = peers.iter().find(|(_, it)| !it.1.state.unreached.is_empty()) {
        return Err(format!("waiting for {id} to reach {}", peer.state.unreached.join(", ")));
    }
    if let Some((id, _)) = peers.iter().find(|(_, (_, peer))| peer.state.member_list.is_some()) {
        return Err(format!("{id} has a cluster already"));
    }
    if view.may_have_cluster() || peers.values().any(|(_, peer)| peer.state.may_have_cluster) {
        return Err("checking that these masters do not belong to an older cluster".into());
    }
    let fleets = peers.iter().filter(|(_, (_, peer))| peer.state.has_fleet).map(|(id, _)| *id);
    let fleets: Vec<_> = fleets.chain(view.has_fleet.then_some(&view.member)).collect();
    match fleets[..].first().or(everyone.first()) {
        _ if fleets.len() > 1 => {
            let (one, other) = (fleets[0], fleets[1]);
            Err(format!(
                "{one} and {other} each have a fleet, and only one initial member may have one"
            ))
        }
        Some(&founder) if *founder != view.member => {
            Err(format!("waiting for {founder} to bootstrap it"))
        }
        _ => {
            let mut own_addresses =
                peers.values().flat_map(|(_, it)| it.state.reached.get(&view.member));
            let own =
                (view.store, &view.member, own_addresses.next().ok_or("it has no peers")?.clone());
            let others = peers.into_iter().map(|(id, (address, peer))| (peer.store, id, address));
            let members = others.chain([own]).map(|(store, member, address)| {
                (store, MemberInfo { member: member.clone(), address, voter: true })
            });
            Ok(members.collect())
        }
    }
}

fn names(own: &MemberId, reached: &BTreeMap<MemberId, String>, unreached: &[String]) -> String {
    let ids: BTreeSet<_> = reached.keys().chain([own]).map(MemberId::as_str).collect();
    Vec::from_iter(ids.into_iter().chain(unreached.iter().map(String::as_str))).join(", ")
}

fn first_member_list(founder: StoreId, members: BTreeMap<StoreId, MemberInfo>) -> MemberList {
    let incarnation =
        Incarnation { bootstrap_id: BootstrapId::generate(founder), era: 0, nonce: 0 };
    MemberList { incarnation, index: 0, members }
}

fn bootstrapped_state(view: &View, bootstrap: Bootstrap, caught_up: bool) -> ClusterState {
    let member_list = Some(bootstrap.initial_members.clone());
    let (bootstrap, masters_by_address) = (Some(bootstrap), masters_by_address(view));
    ClusterState {
        member_list,
        bootstrap,
        caught_up,
        masters_by_address,
        rejoining: None,
        ..view.state.clone()
    }
}

#[cfg(test)]
mod tests {
    use brine_transport::Address;
    use brine_wire::{KeyPair, PublicKey};

    use super::*;

    fn address(n: usize) -> Address {
        format!("m{n}:4520").parse().unwrap()
    }

    fn empty_master(n: usize, random: &mut fastrand::Rng) -> View {
        let store = StoreId(random.u128(..).to_le_bytes());
        View::new(format!("m{n}").parse().unwrap(), store, (0..3).map(address).collect())
    }

    fn dial_state(from: &View, to: &View) -> DialState {
        if from.store == to.store {
            return DialState::Local;
        }
        let peer_state = to.peer_state(Some(from.store));
        let (member, store) = (to.member.clone(), to.store);
        DialState::Linked(Box::new(Linked {
            member,
            store,
            key: PublicKey([0; 32]),
            state: peer_state,
            is_synced: true,
        }))
    }

    fn step(view: &mut View) {
        view.state = advance(view, |member_list| {
            Bootstrap::new(member_list, &KeyPair::from_secret([1; 32]), vec![])
        });
    }

    /// Peer states arrive late and out of order, links fail, and the founder loses its disk.
    #[test]
    fn exactly_one_bootstrap_gets_a_quorum_despite_loss_and_delay() {
        for seed in 0..300 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut masters: Vec<_> = (0..3).map(|n| empty_master(n, random)).collect();
            let mut in_flight = Vec::new();
            let mut holders = BTreeMap::<Incarnation, BTreeSet<StoreId>>::new();
            for turn in 0..900 {
                let (from, to, is_fault_free) = (random.usize(..3), random.usize(..3), turn > 300);
                let update = dial_state(&masters[from], &masters[to]);
                match random.u8(..40) {
                    _ if is_fault_free => drop(masters[from].links.insert(address(to), update)),
                    0 => masters[0] = empty_master(0, random),
                    1..3 => {
                        drop(masters[from].links.insert(address(to), DialState::Failed("".into())))
                    }
                    3..22 => in_flight.push((masters[from].store, to, update)),
                    _ if in_flight.is_empty() => {}
                    _ => {
                        let (origin, to, update) =
                            in_flight.swap_remove(random.usize(..in_flight.len()));
                        let origin = masters.iter_mut().find(|master| master.store == origin);
                        origin.map(|origin| origin.links.insert(address(to), update));
                    }
                }
                step(&mut masters[from]);
                if let Some(member_list) = masters[from].member_list() {
                    holders.entry(member_list.incarnation).or_default().insert(masters[from].store);
                }
            }
            let quorate = holders.values().filter(|holders| holders.len() >= 2).count();
            assert_eq!(quorate, 1, "seed {seed}: {holders:?}");
        }
    }

    #[test]
    fn the_master_with_a_fleet_bootstraps_and_two_fleets_are_refused() {
        let random = &mut fastrand::Rng::with_seed(1);
        for (fleets, bootstrapped) in [(vec![2], true), (vec![1, 2], false)] {
            let mut masters: Vec<_> = (0..3).map(|n| empty_master(n, random)).collect();
            fleets.iter().for_each(|&n| masters[n].has_fleet = true);
            for (from, to) in (0..27).map(|n| (n / 3 % 3, n % 3)) {
                let update = dial_state(&masters[from], &masters[to]);
                masters[from].links.insert(address(to), update);
                masters[from].state = advance(&masters[from], |member_list| {
                    Bootstrap::new(member_list, &KeyPair::from_secret([1; 32]), vec![from as u8])
                });
            }
            let author = masters[0].state.bootstrap.as_ref().map(|bootstrap| bootstrap.plans[0]);
            assert_eq!(author, bootstrapped.then_some(2));
            assert!(bootstrapped || why_not_member(&masters[0]).contains("each have a fleet"));
        }
    }
}
