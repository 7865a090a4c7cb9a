//! Cluster membership, and the links between masters.
//!
//! `dial` maintains a link to each peer and receives its state. Everything known is collected in a
//! `view`, from which `bootstrap` computes this master's persistent cluster state. Links between
//! members also carry Raft and replication; `serve` is their server side.
//!
//! `rejoin` turns this master into a new node, and `rotation` replaces the master key that minions
//! trust, which `keyring` stores. `sync_digest` is what peers compare to find the keys and
//! inventories that they are missing.

mod bootstrap;
mod dial;
mod keyring;
mod link;
mod members;
mod reconciler;
mod rejoin;
mod retry;
pub(crate) mod ring;
pub(crate) mod rotation;
mod routing;
mod serve;
mod settings;
mod sync_digest;
mod view;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use brine_runtime::config::Paths;
use brine_runtime::daemon::blocking;
use brine_runtime::key_file;
use brine_runtime::locked::Locked;
use brine_runtime::storage::Format;
use brine_transport::{Address, Credentials, KeyOffer, Sender};
use brine_wire::link::sign_on::Port;
use brine_wire::peer::banks::Checksum;
use brine_wire::peer::cluster::{Bootstrap, GetPeerState, MemberList};
use brine_wire::peer::messages::ToPeer;
use brine_wire::types::rotation::Keyring;
use brine_wire::{BootstrapId, KeyPair, MasterIdentity, MemberId, PublicKey, StoreId};
pub(crate) use dial::CatchingUp;
use futures_util::future::join_all;
pub(crate) use keyring::copy_rotated_keys;
use link::PeerAuth;
pub(crate) use members::{LeavingGuard, prepare_add, report};

pub(crate) use reconciler::{Components, recover, run_reconciler};
pub(crate) use rejoin::{
    delete_discarded_data, other_cluster_problems, prepare_start, rejoin_as_new_node,
};
pub(crate) use retry::Retry;
pub(crate) use routing::{Route, Routing};
pub(crate) use serve::serve;
pub(crate) use settings::{ClusterSettings, PeerConfig};
pub(crate) use sync_digest::{Revision, SyncDigest};
use tokio::sync::watch;

use view::ClusterState;
pub(crate) use view::View;

const STATE: Format = Format::CLUSTER;
const STATE_FILE: &str = "cluster";

/// Holds the key that identifies this node to its peers. No other master has it.
const PEER_KEY_FILE: &str = "peer.key";

/// A handle to another member, valid while the link is up.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) member: MemberId,
    pub(crate) store: StoreId,
    pub(crate) sender: Sender<ToPeer>,
    address: Address,
}

/// The credentials presented to minions, or `None` while they are not admitted. A change ends their
/// sessions, unless only the key changed.
pub(crate) type MinionAuth = Option<Arc<Credentials<MasterIdentity>>>;

#[derive(Clone)]
pub(crate) struct Cluster(Arc<ClusterInner>);

struct ClusterInner {
    identity: MasterIdentity,
    own_key: KeyPair,
    /// `None` without `cluster_id` and `cluster_secret`.
    auth: Option<PeerAuth>,
    view: watch::Sender<View>,
    minion_auth: watch::Sender<MinionAuth>,
    /// The inputs from which `minion_auth` was last built.
    auth_inputs: Mutex<Option<(ServingState, Keyring)>>,
    master_keys: Mutex<Arc<[KeyOffer]>>,
    pki: PathBuf,
    /// Outgoing links, by dialled address.
    links: Mutex<BTreeMap<Address, PeerLink>>,
    /// The path of the cluster state file. The lock serializes updates.
    file: tokio::sync::Mutex<PathBuf>,
}

#[derive(Default)]
struct PeerLink {
    sender: Option<Sender<ToPeer>>,
    chunks_received: u64,
}

/// What the key store and the Raft store hold when the master starts.
pub(crate) struct StoredState {
    /// This master has accepted or rejected a minion's key, or has a plan.
    pub(crate) has_fleet: bool,
    /// The Raft state belongs to a cluster.
    pub(crate) has_cluster: bool,
}

impl Cluster {
    pub(crate) fn open(
        Paths { data, pki, .. }: &Paths,
        (member, store): (MemberId, StoreId),
        own_key: KeyPair,
        peer_config: Option<PeerConfig>,
        routing: Routing,
        stored: StoredState,
    ) -> Result<Self> {
        let file = data.join(STATE_FILE);
        let listed = peer_config.iter().flat_map(|peer_config| peer_config.peers.clone()).collect();
        let mut view = View::new(member.clone(), store, listed);
        view.routing = routing;
        view.state = STATE.load(&file)?.unwrap_or_default();
        let is_new = view.state.member_list.is_none() && view.state.rejoining.is_none();
        ensure!(
            !is_new || !stored.has_cluster,
            "{} is missing, though this master is a member of a cluster; move {} away, and it \
             rejoins with an empty disk",
            file.display(),
            data.display()
        );
        let first_key =
            view.state.bootstrap.as_ref().map_or_else(|| own_key.clone(), Bootstrap::key);
        view.state.keyring = keyring::load(pki, first_key.public())?;
        keyring::check_complete(&view, pki)?;
        view.has_fleet = is_new && stored.has_fleet;
        view.is_discovering = is_new && peer_config.is_some() && !view.has_fleet;
        view.has_checked_removal = view.others().is_empty();
        let secrets = peer_config.iter().flat_map(|peer_config| &peer_config.secrets);
        view.secrets = secrets.map(|secret| Checksum::of(&[secret.expose().as_bytes()])).collect();
        check_settings(&view, peer_config.is_some())?;
        let cluster = peer_config.as_ref().map(|peer_config| peer_config.id.clone());
        let identity = MasterIdentity { cluster, bootstrap_id: None, member, store };
        let new_auth = |peer_config| {
            key_file::load_or_generate(&data.join(PEER_KEY_FILE))
                .map(|key| PeerAuth::new(peer_config, identity.clone(), key))
        };
        let cluster = Self(Arc::new(ClusterInner {
            auth: peer_config.map(new_auth).transpose()?,
            identity,
            own_key,
            view: watch::Sender::new(view),
            minion_auth: watch::Sender::new(None),
            auth_inputs: Mutex::default(),
            master_keys: Mutex::default(),
            pki: pki.clone(),
            links: Mutex::default(),
            file: file.into(),
        }));
        cluster.refresh_minion_auth();
        Ok(cluster)
    }

    /// Calls `f` with the view. Updates to the view block meanwhile, so keep it short.
    pub(crate) fn with_view<T>(&self, f: impl FnOnce(&View) -> T) -> T {
        f(&self.0.view.borrow())
    }

    /// Waits until `f` returns `Some` for the view.
    pub(crate) async fn wait_for<T>(&self, mut f: impl FnMut(&View) -> Option<T>) -> T {
        let mut views = self.0.view.subscribe();
        loop {
            if let Some(found) = f(&views.borrow_and_update()) {
                return found;
            }
            // `self` holds the sender, so the channel stays open.
            let _ = views.changed().await;
        }
    }

    /// Calls all other members concurrently. Returns the replies, and the comma-separated ids of
    /// the members that gave none.
    pub(crate) async fn broadcast<T, Answer: Future<Output = Result<T>>>(
        &self,
        ask: impl Fn(Peer) -> Answer,
    ) -> (Vec<T>, String) {
        let asked = self.with_view(View::others).into_iter().map(|(member, store)| {
            let answer = self.peer(store).map(&ask);
            async move { (member, async { answer?.await.ok() }.await) }
        });
        let (mut answers, mut absent) = (Vec::new(), Vec::new());
        for (member, answer) in join_all(asked).await {
            match answer {
                Some(answer) => answers.push(answer),
                None => absent.push(member.to_string()),
            }
        }
        (answers, absent.join(", "))
    }

    /// Returns a handle to another member, if it is reachable.
    pub(crate) fn peer(&self, store: StoreId) -> Option<Peer> {
        let (address, member) = self.with_view(|view| {
            view.peer_link(store).map(|(address, linked)| (address.clone(), linked.member.clone()))
        })?;
        let sender = self.links().get(&address)?.sender.clone()?;
        Some(Peer { member, store, sender, address })
    }

    /// Counts chunks that were pulled from a peer, for `cluster.members`.
    pub(crate) fn count_chunks_received(&self, peer: &Peer, count: usize) {
        if let Some(link) = self.links().get_mut(&peer.address) {
            link.chunks_received += count as u64;
        }
    }

    /// The port on which this master listens for peers. Fails if it has no cluster settings.
    pub(crate) fn peer_port(&self) -> Result<u16> {
        Ok(self.peer_auth()?.peer_config.port)
    }

    fn peer_auth(&self) -> Result<&PeerAuth> {
        let auth = self.0.auth.as_ref();
        auth.context("set cluster_id and cluster_secret on this master, and restart it")
    }

    pub(crate) fn minion_auth(&self) -> watch::Receiver<MinionAuth> {
        self.0.minion_auth.subscribe()
    }

    /// The current master key that minions trust. `None` until the cluster is bootstrapped.
    pub(crate) fn public_key(&self) -> Option<PublicKey> {
        let is_known = self.with_view(|view| view.state.bootstrap.is_some() || view.is_serving());
        is_known.then(|| self.with_view(View::key_version).current)
    }

    /// Updates the view with the committed members and the leader, as the local Raft node sees
    /// them.
    pub(crate) fn set_raft_state(&self, committed: Option<MemberList>, elected: Option<StoreId>) {
        self.0.view.send_if_modified(|view| {
            let has_changed = view.committed != committed || view.elected != elected;
            (view.committed, view.elected) = (committed, elected);
            has_changed
        });
    }

    /// Waits until a master with no data and no `cluster_peers` has given its old cluster time to
    /// connect.
    pub(crate) async fn wait_for_discovery(&self) {
        self.wait_for(|view| {
            (!view.is_discovering || !view.configured_peers.is_empty()).then_some(())
        })
        .await;
        self.refresh_minion_auth();
    }

    /// Records that a standalone master now has keys or plans of its own.
    pub(crate) fn mark_has_fleet(&self) {
        self.0.view.send_if_modified(|view| {
            view.is_standalone() && !std::mem::replace(&mut view.has_fleet, true)
        });
    }

    /// Waits until the daemon must restart so that this master can become a new node.
    pub(crate) async fn wait_for_restart(&self) {
        self.wait_for(|view| view.state.restart_as.as_ref().map(drop)).await;
    }

    fn record_caller(&self, store: StoreId, GetPeerState { member_info, cluster }: GetPeerState) {
        self.0.view.send_if_modified(|view| {
            let before = (view.callers.remove(&store), view.calling_clusters.remove(&store));
            view.callers.extend(member_info.clone().map(|member_info| (store, member_info)));
            view.calling_clusters.extend(cluster.clone().map(|cluster| (store, cluster)));
            before != (member_info, cluster)
        });
    }

    /// Updates the cluster state, on disk first and then in the view.
    async fn update_state(&self, update: impl FnOnce(&View) -> Result<ClusterState>) -> Result<()> {
        let file = self.0.file.lock().await;
        let view = self.with_view(View::clone);
        let mut state = update(&view)?;
        let keyring = state.keyring.clone();
        // Save the member list first, so that a key is never stored with a member list older than
        // it.
        let has_new_keys = keyring != view.state.keyring && !keyring.keys.is_empty();
        if has_new_keys {
            let is_same = view.state.keyring.first == keyring.first;
            state.keyring =
                if is_same { view.state.keyring.clone() } else { Keyring::new(keyring.first) };
        }
        if state != view.state {
            let (path, saved) = (file.clone(), state.clone());
            blocking(move || STATE.save(&path, &saved)).await?;
            self.0.view.send_modify(|view| view.state = state);
        }
        self.refresh_minion_auth();
        if has_new_keys {
            let (pki, saved) = (self.0.pki.clone(), keyring.clone());
            blocking(move || keyring::save(&pki, &saved)).await?;
            self.0.view.send_modify(|view| view.state.keyring = keyring);
            self.refresh_minion_auth();
        }
        Ok(())
    }

    /// The master key from before any rotation. Minions of release 0.1.0 know no other.
    fn original_key(&self) -> KeyPair {
        let bootstrap_key = self.with_view(|view| view.state.bootstrap.as_ref().map(|it| it.key()));
        bootstrap_key.unwrap_or_else(|| self.0.own_key.clone())
    }

    fn master_keys(&self) -> Arc<[KeyOffer]> {
        self.0.master_keys.locked().clone()
    }

    fn refresh_minion_auth(&self) {
        let mut last = self.0.auth_inputs.locked();
        let now = self.with_view(|view| (serving_state(view), view.state.keyring.clone()));
        if last.as_ref() == Some(&now) {
            return;
        }
        let offers = keyring::offers(self.original_key(), &now.1);
        *self.0.master_keys.locked() = offers.clone();
        let credentials = now.0.map(|bootstrap_id| {
            let identity = MasterIdentity { bootstrap_id, ..self.0.identity.clone() };
            let credentials =
                Credentials::new(Port::Minions, self.original_key(), identity, link::HEARTBEAT);
            Arc::new(credentials.with_offers(offers))
        });
        let ends_sessions = last.as_ref().is_none_or(|(serving_state, _)| *serving_state != now.0);
        self.0.minion_auth.send_if_modified(|minion_auth| {
            *minion_auth = credentials;
            ends_sessions
        });
        *last = Some(now);
    }

    fn links(&self) -> MutexGuard<'_, BTreeMap<Address, PeerLink>> {
        self.0.links.locked()
    }
}

/// `None` if minions are not admitted. Otherwise the id of the cluster they are admitted to, if
/// there is one.
type ServingState = Option<Option<BootstrapId>>;

fn serving_state(view: &View) -> ServingState {
    let is_open = view.is_serving() && !view.leaving().contains(&view.store);
    is_open.then(|| view.member_list().map(|member_list| member_list.incarnation.bootstrap_id))
}

/// Refuses settings that would make a member run standalone or under another id.
fn check_settings(view: &View, has_peer_config: bool) -> Result<()> {
    ensure!(
        has_peer_config || view.state.rejoining.is_none(),
        "this master's data is a cluster member's, so it needs cluster_id and cluster_secret"
    );
    let Some(member_list) = view.member_list() else { return Ok(()) };
    let (stored_id, size) =
        (&member_list.members[&view.store].member, member_list.stores_by_member().len());
    ensure!(
        *stored_id == view.member,
        "this master's data belongs to the cluster's member {stored_id}; set `id` to that"
    );
    ensure!(
        has_peer_config || size == 1,
        "this master is one of a cluster of {size}, so it needs cluster_id and cluster_secret"
    );
    if size > 1 && view.configured_peers.is_empty() {
        tracing::warn!(
            "list the other members in cluster_peers, or with an empty disk this master could start alone"
        );
    }
    Ok(())
}
