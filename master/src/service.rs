//! Starts the master: opens each part, hands it the others that it needs, and listens.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_common::stored::{self, Format};
use brine_common::target::Nodegroups;
use brine_common::transport::{Credentials, Listener};
use brine_common::{control, key_file, service};
use brine_wire::sign_on::Port;
use brine_wire::{MasterIdentity, PublicKey, StoreId};

use crate::cluster::{Catalog, Cluster};
use crate::config::Config;
use crate::control::Request;
use crate::events::EventLog;
use crate::jobs::Jobs;
use crate::keys::{KeyStore, Keys};
use crate::mine::Mine;
use crate::registry::Registry;
use crate::sessions::{self, Roster};

const STORE_ID: Format = Format { name: "store-id", version: 1 };

/// The heartbeat of the links that a master dials.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// The handles of a running master's parts, for the code that serves minions and clients.
#[derive(Clone)]
pub(crate) struct Master {
    pub(crate) public_key: PublicKey,
    pub(crate) nodegroups: Arc<Nodegroups>,
    pub(crate) keys: Keys,
    pub(crate) roster: Roster,
    pub(crate) registry: Registry,
    pub(crate) events: EventLog,
    pub(crate) cluster: Cluster,
    pub(crate) catalog: Catalog,
    pub(crate) jobs: Jobs,
    pub(crate) mine: Mine,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(config: Config) -> Result<()> {
    let stop = service::stop_signal()?;
    let data = &config.paths.data;
    let _claim = stored::claim(data, "brine-master")?;
    service::raise_open_file_limit()?;
    let key = key_file::own(&config.paths.pki.join("master.key"))?;
    let identity = MasterIdentity {
        cluster: config.cluster.as_ref().map(|plan| plan.id.clone()),
        member: config.id.clone(),
        store: store_id(data)?,
    };
    let credentials = |port| Credentials::new(port, key.clone(), identity.clone(), HEARTBEAT);

    let catalog = Catalog::default();
    let events = EventLog::open(&data.join("events"), &config.events)?;
    let key_store = KeyStore::open(data)?;
    let registry = Registry::open(
        &data.join("registry"),
        config.registry,
        key_store.epochs(),
        &catalog,
        &events,
    )?;
    let keys = Keys::start(key_store, config.keys, &catalog, &registry, &events)?;

    let minions = listen(SocketAddr::new(config.interface, config.ret_port), "ret_port")?;
    let cluster = Cluster::new(identity.clone());
    if let Some(plan) = config.cluster {
        let peers = listen(SocketAddr::new(config.interface, plan.port), "cluster_pool_port")?;
        cluster.join(plan, peers, credentials(Port::Peers), &catalog, &keys, &registry);
    }
    let roster = Roster::default();
    let master = Master {
        jobs: Jobs::open(data, &config.jobs, &roster, keys.epochs(), &events)?,
        public_key: key.public(),
        nodegroups: Arc::new(config.nodegroups),
        keys,
        roster,
        registry,
        events,
        cluster,
        catalog,
        mine: Mine::open(data)?,
    };
    let clients = control::Server::bind(&config.paths.sockets)?;

    tracing::info!(
        "master {} is listening on {} with the key {}",
        config.id,
        minions.address(),
        key.public().fingerprint()
    );
    let handles = master.clone();
    let answer = move |request: Request, outlet| request.answer(handles.clone(), outlet);
    tokio::select! {
        () = sessions::serve(minions, credentials(Port::Minions), config.sessions, master.clone()) => {}
        () = clients.serve(answer) => {}
        () = stop => tracing::info!("stopping"),
    }
    master.events.flush().await
}

fn listen(at: SocketAddr, setting: &str) -> Result<Listener> {
    Listener::bind(at)
        .with_context(|| format!("cannot listen on {at} (the settings interface and {setting})"))
}

fn store_id(data: &Path) -> Result<StoreId> {
    let path = data.join("store-id");
    if let Some(id) = STORE_ID.load(&path)? {
        return Ok(id);
    }
    let id = StoreId(brine_wire::random());
    STORE_ID.save(&path, &id)?;
    Ok(id)
}
