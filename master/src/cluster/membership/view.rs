//! A snapshot of everything that this master knows about its cluster, and queries on it.

use std::collections::{BTreeMap, BTreeSet};

use brine_transport::Address;
use brine_wire::peer::banks::Checksum;
use brine_wire::peer::cluster::{
    Bootstrap, ClusterInfo, GetPeerState, MemberInfo, MemberList, PeerState, Rejoining,
};
use brine_wire::types::rotation::{KeyVersion, Keyring};
use brine_wire::{MemberId, PublicKey, StoreId};
use serde::{Deserialize, Serialize};

use super::Routing;

/// The cluster state that is stored on disk. Once there is a member list, it defines the members,
/// and `cluster_peers` does not.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ClusterState {
    #[serde(rename = "charter")]
    pub(crate) bootstrap: Option<Bootstrap>,
    #[serde(rename = "roll")]
    pub(crate) member_list: Option<MemberList>,
    pub(crate) caught_up: bool,
    /// The master last found at each address in `cluster_peers`.
    #[serde(rename = "routes")]
    pub(super) masters_by_address: BTreeMap<String, (MemberId, StoreId)>,
    /// The pinned peer key of each member that has answered at its address. With a key pinned, the
    /// cluster secret is not enough to impersonate the member.
    pub(super) peer_keys: BTreeMap<StoreId, PublicKey>,
    pub(super) removals: Removals,
    /// The newest key known to have been saved in the keyring.
    pub(super) stored_key: Option<KeyVersion>,
    /// A master key that a peer reported as replaced, without supplying the new one.
    pub(super) replaced_key: Option<PublicKey>,
    /// When this master first started with cluster settings and no data, in microseconds since
    /// 1970, or 0.
    pub(super) created: u64,
    /// Whether it has run standalone, in which case minions may have pinned its own key.
    pub(super) has_served_alone: bool,
    /// The master keys of a younger cluster that this master left. Minions may have pinned these
    /// too.
    pub(super) earlier_keys: Option<Keyring>,
    /// A rejoin to carry out at the next start.
    pub(crate) restart_as: Option<Rejoining>,
    pub(crate) rejoining: Option<Rejoining>,
    /// Stored in a separate file.
    #[serde(skip)]
    pub(super) keyring: Keyring,
}

/// The members that were removed, or dropped by a recovery.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Removals {
    pub(super) stores: BTreeSet<StoreId>,
    /// Addresses not to dial, even if `cluster_peers` still lists them.
    pub(super) addresses: BTreeMap<String, MemberId>,
    /// Hashes of the cluster secrets that the removed members knew.
    pub(super) secrets: BTreeSet<Checksum>,
}

impl ClusterState {
    pub(super) fn cluster(&self) -> Option<ClusterInfo> {
        Some(ClusterInfo {
            member_list: self.member_list.clone()?,
            bootstrapped_at: self.bootstrapped_at(),
        })
    }

    pub(super) fn bootstrapped_at(&self) -> u64 {
        self.bootstrap.as_ref().map_or(0, |bootstrap| bootstrap.bootstrapped_at)
    }
}

/// The state of the outgoing link to one address.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) enum DialState {
    #[default]
    Dialling,
    /// The address is this master's own.
    Local,
    Failed(String),
    Linked(Box<Linked>),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Linked {
    pub(crate) member: MemberId,
    pub(crate) store: StoreId,
    pub(super) key: PublicKey,
    pub(crate) state: PeerState,
    /// Whether this master has copied everything that the peer had when the link came up.
    pub(super) is_synced: bool,
}

#[derive(Debug, Clone)]
pub(crate) struct View {
    pub(crate) member: MemberId,
    pub(crate) store: StoreId,
    pub(super) has_fleet: bool,
    /// This master has just started with no data, and is waiting in case its old cluster connects.
    pub(super) is_discovering: bool,
    /// Masters that connected to us and whose cluster has a member with this master's id.
    pub(super) callers: BTreeMap<StoreId, MemberInfo>,
    /// The clusters of the masters that connected to us.
    pub(super) calling_clusters: BTreeMap<StoreId, ClusterInfo>,
    /// Whether, since startup, the peers have had a chance to report that this master was removed.
    pub(crate) has_checked_removal: bool,
    /// The members that this master is removing.
    pub(super) removing: Vec<StoreId>,
    /// Hashes of the cluster secrets that this master accepts.
    pub(super) secrets: BTreeSet<Checksum>,
    /// The addresses in `cluster_peers`.
    pub(super) configured_peers: BTreeSet<Address>,
    pub(crate) routing: Routing,
    pub(crate) state: ClusterState,
    pub(super) links: BTreeMap<Address, DialState>,
    /// The committed members, as the local Raft node sees them. `elected` is the leader that it
    /// sees.
    pub(super) committed: Option<MemberList>,
    pub(super) elected: Option<StoreId>,
}

impl View {
    pub(super) fn new(
        member: MemberId,
        store: StoreId,
        configured_peers: BTreeSet<Address>,
    ) -> Self {
        Self {
            member,
            store,
            has_fleet: false,
            is_discovering: false,
            callers: BTreeMap::new(),
            calling_clusters: BTreeMap::new(),
            has_checked_removal: false,
            removing: Vec::new(),
            secrets: BTreeSet::new(),
            configured_peers,
            routing: Routing::default(),
            state: ClusterState::default(),
            links: BTreeMap::new(),
            committed: None,
            elected: None,
        }
    }

    /// Whether this master has no cluster and expects none.
    pub(crate) fn is_standalone(&self) -> bool {
        self.state.member_list.is_none() && self.planned() == 1 && !self.may_have_cluster()
    }

    /// Whether this master has no cluster or fleet, but may belong to a cluster whose state it has
    /// lost.
    pub(super) fn may_have_cluster(&self) -> bool {
        self.state.member_list.is_none()
            && !self.has_fleet
            && (self.is_discovering || !self.callers.is_empty() || self.state.rejoining.is_some())
    }

    /// The member list, if this master is on it.
    pub(crate) fn member_list(&self) -> Option<&MemberList> {
        self.state.member_list.as_ref().filter(|member_list| member_list.contains(self.store))
    }

    pub(crate) fn planned(&self) -> usize {
        match &self.state.member_list {
            Some(member_list) => member_list.stores_by_member().len(),
            None => self.peer_state(None).expected_size(),
        }
    }

    /// Whether minions are admitted. This needs no quorum.
    pub(crate) fn is_serving(&self) -> bool {
        match self.state.member_list {
            _ if self.state.restart_as.is_some() || self.has_replaced_key() => false,
            Some(_) => self.member_list().is_some() && self.state.caught_up,
            None => self.has_fleet || self.is_standalone(),
        }
    }

    pub(super) fn has_replaced_key(&self) -> bool {
        self.state.replaced_key.is_some_and(|key| key == self.key_version().current)
    }

    /// Whether a removed member knows a cluster secret that is still accepted.
    pub(super) fn is_secret_exposed(&self) -> bool {
        !self.secrets.is_disjoint(&self.state.removals.secrets)
    }

    /// False if `store` has a pinned peer key other than `key`.
    pub(super) fn matches_pinned_key(&self, store: StoreId, key: PublicKey) -> bool {
        self.state.peer_keys.get(&store).is_none_or(|known| *known == key)
    }

    /// Whether the master is reachable and runs release 0.1.0.
    pub(crate) fn runs_v0_1(&self, store: StoreId) -> bool {
        self.link_to(store).is_some_and(|(_, peer)| peer.state.master_key.is_none())
    }

    /// The members that any member is removing. Empty if that would be all of them.
    pub(crate) fn leaving(&self) -> BTreeSet<StoreId> {
        let peers = self
            .linked()
            .filter(|(_, peer)| !peer.state.leaving.is_empty() && self.is_active_peer(peer.store));
        let reported = peers.flat_map(|(_, peer)| &peer.state.leaving);
        let mut leaving = BTreeSet::from_iter(reported.chain(&self.removing).copied());
        leaving.retain(|store| {
            self.member_list().is_some_and(|member_list| member_list.contains(*store))
        });
        if leaving.contains(&self.store) && self.others().iter().all(|it| leaving.contains(&it.1)) {
            leaving.clear();
        }
        leaving
    }

    /// Returns the leader if it and a majority of voters are reachable, or else the reason.
    pub(crate) fn leader(&self) -> Result<StoreId, String> {
        self.check_quorum()?;
        let leader = self.elected.filter(|&leader| self.is_reachable(leader));
        leader.ok_or_else(|| "the cluster has not elected a leader".into())
    }

    pub(crate) fn check_quorum(&self) -> Result<(), String> {
        let Some(member_list) = self.member_list() else {
            return Err(super::bootstrap::why_not_member(self));
        };
        let voters = member_list.members.iter().filter(|(_, member_info)| member_info.voter);
        let (reachable, unreachable): (Vec<_>, Vec<_>) =
            voters.partition(|(store, _)| self.is_reachable(**store));
        if reachable.len() > unreachable.len() {
            return Ok(());
        }
        let names: Vec<_> =
            unreachable.iter().map(|(_, member_info)| member_info.member.as_str()).collect();
        Err(format!(
            "the cluster has no quorum: {} of its {} voters are reachable; unreachable: {}",
            reachable.len(),
            reachable.len() + unreachable.len(),
            names.join(", ")
        ))
    }

    /// Whether every address has been tried at least once.
    pub(crate) fn has_dialled_all(&self) -> bool {
        let is_tried =
            |at| self.links.get(at).is_some_and(|dial_state| *dial_state != DialState::Dialling);
        self.addresses().iter().all(is_tried)
    }

    pub(crate) fn is_reachable(&self, store: StoreId) -> bool {
        store == self.store || self.link_to(store).is_some()
    }

    /// Every master with a working link, member or not.
    pub(crate) fn linked(&self) -> impl Iterator<Item = (&Address, &Linked)> {
        self.links.iter().filter_map(|(address, dial_state)| match dial_state {
            DialState::Linked(linked) => Some((address, &**linked)),
            _ => None,
        })
    }

    pub(crate) fn link_to(&self, store: StoreId) -> Option<(&Address, &Linked)> {
        self.linked().find(|(_, linked)| linked.store == store)
    }

    pub(crate) fn is_active_peer(&self, store: StoreId) -> bool {
        self.peer_link(store).is_some()
    }

    /// Whether a peer may still have data that this master missed while it was down.
    pub(crate) fn is_catching_up(&self) -> bool {
        let is_syncing =
            |(_, store): &(_, _)| self.peer_link(*store).is_some_and(|it| !it.1.is_synced);
        self.links.values().any(|dial_state| *dial_state == DialState::Dialling)
            || self.others().iter().any(is_syncing)
    }

    /// Whether this master has a member list but has not yet copied the cluster's data.
    pub(crate) fn is_joining(&self) -> bool {
        self.state.member_list.is_some() && !self.state.caught_up
    }

    /// Whether this master has finished its initial sync from at least one caught-up peer.
    pub(crate) fn has_synced_from_peer(&self) -> bool {
        let mut peers = self.others().into_iter().filter_map(|(_, store)| self.peer_link(store));
        peers.any(|(_, peer)| peer.state.caught_up && peer.is_synced)
    }

    /// The other members, reachable or not.
    pub(crate) fn others(&self) -> Vec<(MemberId, StoreId)> {
        let members = self.member_list().into_iter().flat_map(MemberList::stores_by_member);
        members
            .filter(|(_, store)| *store != self.store)
            .map(|(id, store)| (id.clone(), store))
            .collect()
    }

    /// The link to a master, if each has the other in its member list. Data is shared only over
    /// such links.
    pub(super) fn peer_link(&self, store: StoreId) -> Option<(&Address, &Linked)> {
        let (own, (address, linked)) = (self.member_list()?, self.link_to(store)?);
        let remote = linked.state.member_list.as_ref()?;
        let is_mutual =
            own.contains(store) && remote.contains(self.store) && remote.contains(store);
        is_mutual.then_some((address, linked))
    }

    /// The addresses to dial: `cluster_peers`, plus those of the members that it does not lead to.
    pub(super) fn addresses(&self) -> BTreeSet<Address> {
        let configured_stores: BTreeSet<_> =
            self.state.masters_by_address.values().map(|(_, store)| store).collect();
        let nodes =
            self.member_list_to_dial().into_iter().flat_map(|member_list| &member_list.members);
        let known = nodes.chain(self.callers.iter().filter(|_| self.may_have_cluster()));
        let others = known.filter(|(store, member_info)| {
            member_info.member != self.member && !configured_stores.contains(store)
        });
        others
            .filter_map(|(_, member_info)| member_info.address.parse().ok())
            .chain(self.configured_peers.clone())
            .filter(|address| !self.state.removals.addresses.contains_key(&address.to_string()))
            .collect()
    }

    /// The member list that this master is on, or is waiting to rejoin.
    fn member_list_to_dial(&self) -> Option<&MemberList> {
        self.member_list().or(self.state.rejoining.as_ref().map(|it| &it.cluster.member_list))
    }

    /// Builds the request for a peer's state.
    pub(super) fn peer_state_request(&self, peer: &MemberId) -> GetPeerState {
        let member_list = self
            .member_list_to_dial()
            .filter(|member_list| member_list.stores_by_member().contains_key(peer));
        let member_info = member_list.and_then(|member_list| {
            member_list.members.get(member_list.stores_by_member().get(&self.member)?)
        });
        GetPeerState {
            member_info: member_info.cloned(),
            cluster: self.member_list().and(self.state.cluster()),
        }
    }

    /// Builds the state that this master reports to a peer.
    pub(super) fn peer_state(&self, to: Option<StoreId>) -> PeerState {
        let ClusterState { bootstrap, member_list, caught_up, masters_by_address, keyring, .. } =
            &self.state;
        let is_member =
            to.zip(self.member_list()).is_some_and(|(to, member_list)| member_list.contains(to));
        let has_pinned_key = to.is_some_and(|to| self.state.peer_keys.contains_key(&to));
        let mut peer_state = PeerState {
            member_list: member_list.clone(),
            bootstrap: bootstrap.clone().filter(|_| is_member),
            has_fleet: self.has_fleet,
            may_have_cluster: self.may_have_cluster(),
            caught_up: *caught_up,
            routing: self.routing.describe_all(),
            bootstrapped_at: self.state.bootstrapped_at(),
            rejoining: self.state.rejoining.clone(),
            master_key: Some(keyring.current()),
            keyring: (is_member && has_pinned_key).then(|| keyring.clone()),
            removed: self.state.removals.stores.clone(),
            leaving: self.removing.iter().copied().collect(),
            ..PeerState::default()
        };
        for address in self.configured_peers.iter().map(Address::to_string) {
            match masters_by_address.get(&address).map(|(member, _)| member) {
                Some(member) if *member == self.member => {}
                Some(member) => drop(peer_state.reached.insert(member.clone(), address)),
                None => peer_state.unreached.push(address),
            }
        }
        peer_state
    }
}
