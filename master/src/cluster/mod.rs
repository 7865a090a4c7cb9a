//! A master's place in its cluster, and its links to the other members.
//!
//! `dial` keeps a link to each peer, over which it hears where that one stands. All that is known
//! makes a `view`, from which `founding` decides what this master's papers are. Between members,
//! each link also carries consensus and replication, and `serve` is the other end of all of it.
//!
//! Keys and inventories are replicated here: `follow` asks the peer's `catalog` what is new, and
//! `pull` fetches what is lacking.

mod catalog;
mod dial;
mod follow;
mod founding;
mod governor;
mod link;
mod members;
mod pull;
pub(crate) mod ring;
mod routing;
mod serve;
mod settings;
pub(crate) mod sources;
mod status;
mod trouble;
mod view;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use brine_common::locked::Locked;
use brine_common::service::blocking;
use brine_common::stored::Format;
use brine_common::transport::{Address, Credentials, Sender};
use brine_wire::cluster::{FoundingId, Roll, Seat};
use brine_wire::peer_link::ToPeer;
use brine_wire::sign_on::Port;
use brine_wire::{KeyPair, MasterIdentity, MemberId, PublicKey, StoreId};
pub(crate) use catalog::Catalog;
pub(crate) use dial::CatchingUp;
use futures_util::future::join_all;
pub(crate) use governor::{govern, recover};
use link::Door;
pub(crate) use members::{add, report};
pub(crate) use pull::fetch;
pub(crate) use routing::{Route, Routing};
pub(crate) use serve::serve;
pub(crate) use settings::{ClusterSettings, Peering};
pub(crate) use status::{PeerStatus, status};
use tokio::sync::watch;
pub(crate) use trouble::Trouble;
use view::Papers;
pub(crate) use view::View;

const PAPERS: Format = Format::CLUSTER;

/// The way to another member, for as long as the link lasts.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) member: MemberId,
    pub(crate) store: StoreId,
    pub(crate) sender: Sender<ToPeer>,
}

/// What minions are answered with, or none while they are not let in. Their sessions end when it
/// changes.
pub(crate) type Reception = Option<Arc<Credentials<MasterIdentity>>>;

#[derive(Clone)]
pub(crate) struct Cluster(Arc<Shared>);

struct Shared {
    identity: MasterIdentity,
    own_key: KeyPair,
    /// Absent without `cluster_id` and `cluster_secret`.
    door: Option<Door>,
    view: watch::Sender<View>,
    reception: watch::Sender<Reception>,
    /// What the reception was last made from.
    front: Mutex<Option<Front>>,
    /// By the address that was dialled.
    lines: Mutex<BTreeMap<Address, Line>>,
    /// The file of the papers, which one task at a time may change.
    file: tokio::sync::Mutex<PathBuf>,
}

#[derive(Default)]
struct Line {
    sender: Option<Sender<ToPeer>>,
    chunks_received: u64,
}

impl Cluster {
    /// `has_fleet` says whether the master has keys or plans.
    pub(crate) fn open(
        data: &Path,
        (member, store): (MemberId, StoreId),
        own_key: KeyPair,
        peering: Option<Peering>,
        routing: Routing,
        has_fleet: bool,
    ) -> Result<Self> {
        let file = data.join("cluster");
        let listed = peering.iter().flat_map(|peering| peering.peers.clone()).collect();
        let mut view = View::new(member.clone(), store, listed);
        view.routing = routing;
        view.papers = PAPERS.load(&file)?.unwrap_or_default();
        view.has_fleet = has_fleet && view.papers.roll.is_none();
        view.is_listening = peering.is_some() && view.papers.roll.is_none() && !has_fleet;
        if let Some(roll) = view.roll() {
            check_settings(&view, roll, peering.is_some())?;
        }
        let cluster = peering.as_ref().map(|peering| peering.id.clone());
        let identity = MasterIdentity { cluster, founding: None, member, store };
        let cluster = Self(Arc::new(Shared {
            door: peering.map(|peering| Door::new(peering, identity.clone(), own_key.clone())),
            identity,
            own_key,
            view: watch::Sender::new(view),
            reception: watch::Sender::new(None),
            front: Mutex::default(),
            lines: Mutex::default(),
            file: file.into(),
        }));
        cluster.open_reception();
        Ok(cluster)
    }

    /// Looks at the view. It cannot change meanwhile, so be quick.
    pub(crate) fn look<T>(&self, look: impl FnOnce(&View) -> T) -> T {
        look(&self.0.view.borrow())
    }

    /// Waits until `look` finds something in the view.
    pub(crate) async fn wait_for<T>(&self, mut look: impl FnMut(&View) -> Option<T>) -> T {
        let mut views = self.0.view.subscribe();
        loop {
            if let Some(found) = look(&views.borrow_and_update()) {
                return found;
            }
            // `self` holds the sender, so the channel stays open.
            let _ = views.changed().await;
        }
    }

    /// Asks all other members at once. Returns the answers, and the names of those that gave none.
    pub(crate) async fn canvass<T, Answer: Future<Output = Result<T>>>(
        &self,
        ask: impl Fn(Peer) -> Answer,
    ) -> (Vec<T>, String) {
        let asked = self.look(View::others).into_iter().map(|(member, store)| {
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

    /// The way to another member, if it is within reach.
    pub(crate) fn peer(&self, store: StoreId) -> Option<Peer> {
        let (address, member) = self.look(|view| {
            view.fellow(store).map(|(address, linked)| (address.clone(), linked.member.clone()))
        })?;
        Some(Peer { member, store, sender: self.lines().get(&address)?.sender.clone()? })
    }

    pub(crate) fn reception(&self) -> watch::Receiver<Reception> {
        self.0.reception.subscribe()
    }

    /// The key that minions know this master by. It is not known until the cluster is founded.
    pub(crate) fn public_key(&self) -> Option<PublicKey> {
        let is_known = self.look(|view| view.papers.charter.is_some() || view.is_serving());
        is_known.then(|| self.key().public())
    }

    /// Takes what this master's part in the consensus has seen.
    pub(crate) fn observe(&self, committed: Option<Roll>, elected: Option<StoreId>) {
        self.0.view.send_if_modified(|view| {
            let is_news = view.committed != committed || view.elected != elected;
            (view.committed, view.elected) = (committed, elected);
            is_news
        });
    }

    /// Waits while a blank master that lists no peer is listening for a cluster that misses it.
    pub(crate) async fn know_whether_alone(&self) {
        self.wait_for(|view| (!view.is_listening || !view.listed.is_empty()).then_some(())).await;
        self.open_reception();
    }

    /// A master that is alone has made its first decision.
    pub(crate) fn note_fleet(&self) {
        self.0.view.send_if_modified(|view| {
            view.is_alone() && !std::mem::replace(&mut view.has_fleet, true)
        });
    }

    fn note_caller(&self, store: StoreId, seat: Option<Seat>) {
        self.0.view.send_if_modified(|view| {
            let before = view.callers.remove(&store);
            view.callers.extend(seat.clone().map(|seat| (store, seat)));
            before != seat
        });
    }

    /// Changes the papers, on disk first.
    async fn amend(&self, amend: impl FnOnce(&View) -> Result<Papers>) -> Result<()> {
        let file = self.0.file.lock().await;
        let view = self.look(View::clone);
        let papers = amend(&view)?;
        if papers != view.papers {
            let (path, saved) = (file.clone(), papers.clone());
            blocking(move || PAPERS.save(&path, &saved)).await?;
            self.0.view.send_modify(|view| view.papers = papers);
        }
        self.open_reception();
        Ok(())
    }

    fn key(&self) -> KeyPair {
        let chartered = self.look(|view| view.papers.charter.as_ref().map(|it| it.key()));
        chartered.unwrap_or_else(|| self.0.own_key.clone())
    }

    fn open_reception(&self) {
        let now = self.look(front);
        if self.0.front.locked().replace(now) == Some(now) {
            return;
        }
        self.0.reception.send_replace(now.map(|founding| {
            let identity = MasterIdentity { founding, ..self.0.identity.clone() };
            Arc::new(Credentials::new(Port::Minions, self.key(), identity, link::HEARTBEAT))
        }));
    }

    fn lines(&self) -> MutexGuard<'_, BTreeMap<Address, Line>> {
        self.0.lines.locked()
    }
}

/// Whether minions are let in, and if so as minions of which cluster.
type Front = Option<Option<FoundingId>>;

fn front(view: &View) -> Front {
    view.is_serving().then(|| view.roll().map(|roll| roll.lineage.founding))
}

/// A member must not be made to act alone, or as another, by an edit of its settings.
fn check_settings(view: &View, roll: &Roll, has_peering: bool) -> Result<()> {
    let (seated, size) = (&roll.seats[&view.store].member, roll.members().len());
    ensure!(
        *seated == view.member,
        "this master's data belongs to the cluster's member {seated}; set `id` to that"
    );
    ensure!(
        has_peering || size == 1,
        "this master is one of a cluster of {size}, so it needs cluster_id and cluster_secret"
    );
    if size > 1 && view.listed.is_empty() {
        tracing::warn!(
            "list the other members in cluster_peers, or with an empty disk this master could start alone"
        );
    }
    Ok(())
}
