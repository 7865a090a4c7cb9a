//! Starts the master: opens each part, hands it the others that it needs, and listens.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use brine_common::stored::{self, Format};
use brine_common::target::Nodegroups;
use brine_common::transport::Listener;
use brine_common::{control, key_file, service};
use brine_wire::StoreId;

use crate::banks::Banks;
use crate::cluster::{self, Catalog, Cluster};
use crate::config::Config;
use crate::consensus::{self, Archive, Council};
use crate::control::Request;
use crate::events::EventLog;
use crate::files::Files;
use crate::git::Git;
use crate::jobs::Jobs;
use crate::keys::{KeyStore, Keys};
use crate::mine::Mine;
use crate::pillar::Pillars;
use crate::reactor::{self, Reactor};
use crate::registry::Registry;
use crate::sessions::{self, Roster};
use crate::shards::{self, Placement};

const STORE_ID: Format = Format { name: "store-id", version: 1 };

/// The handles of a running master's parts, for the code that serves minions and clients.
#[derive(Clone)]
pub(crate) struct Master {
    pub(crate) nodegroups: Arc<Nodegroups>,
    pub(crate) pillars: Pillars,
    pub(crate) files: Files,
    pub(crate) git: Git,
    pub(crate) keys: Keys,
    pub(crate) roster: Roster,
    pub(crate) registry: Registry,
    pub(crate) events: EventLog,
    pub(crate) cluster: Cluster,
    pub(crate) council: Council,
    pub(crate) catalog: Catalog,
    pub(crate) banks: Banks,
    pub(crate) jobs: Jobs,
    pub(crate) mine: Mine,
    pub(crate) reactor: Reactor,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(config: Config) -> Result<()> {
    let stop = service::stop_signal()?;
    let data = &config.paths.data;
    let _claim = stored::claim(data, "brine-master")?;
    service::raise_open_file_limit()?;
    let key = key_file::own(&config.paths.pki.join("master.key"))?;

    let catalog = Catalog::default();
    let events = EventLog::open(&data.join("events"), &config.events)?;
    let reactor = Reactor::open(data, config.reactor, &events)?;
    let key_store = KeyStore::open(data)?;
    let archive = Archive::open(data)?;
    let has_fleet = key_store.has_decisions() || archive.has_plans();
    let pool_port = config.peering.as_ref().map(|peering| peering.port);
    let own = (config.id.clone(), store_id(data)?);
    let cluster = Cluster::open(data, own, key, config.peering, config.routing, has_fleet)?;
    let (council, plan_changes) = archive.council(&cluster);
    let (registry, audits) = Registry::open(
        &data.join("registry"),
        config.registry,
        key_store.epochs(),
        cluster.look(Placement::of),
        &catalog,
        &events,
    )?;
    let keys = Keys::start(key_store, config.keys, &catalog, &registry, &events)?;

    let at = |port| SocketAddr::new(config.interface, port);
    let minions = listen(at(config.ret_port), "ret_port")?;
    let peers = pool_port.map(|port| listen(at(port), "cluster_pool_port")).transpose()?;
    let roster = Roster::default();
    let banks = Banks::open(data, &cluster, config.jobs.keep())?;
    let nodegroups = Arc::new(config.nodegroups);
    let git = Git::start(data, config.git, &events)?;
    let cache = (&banks.pillar, &catalog, keys.epochs());
    let pillars = Pillars::start(config.pillar, git.pillar.clone(), nodegroups.clone(), cache)?;
    let master = Master {
        jobs: Jobs::open(&banks.jobs, &config.jobs, &roster, keys.epochs(), &events, &cluster)?,
        mine: Mine::start(&banks.mine, &catalog),
        pillars,
        files: Files::new(config.files, git.files.clone()),
        git,
        nodegroups,
        keys,
        roster,
        registry,
        events,
        cluster,
        council,
        catalog,
        banks,
        reactor,
    };
    master.banks.start();
    tokio::spawn(consensus::attend(master.clone(), plan_changes));
    if let Some(peers) = peers {
        tokio::spawn(cluster::serve(peers, master.clone()));
    }
    tokio::spawn(shards::keep(master.clone(), audits));
    tokio::spawn(cluster::govern(master.clone()));
    master.cluster.know_whether_alone().await;
    tokio::spawn(reactor::attend(master.clone()));

    let clients = control::Server::bind(&config.paths.sockets)?;

    let shown =
        master.cluster.public_key().map(|key| format!(" with the key {}", key.fingerprint()));
    tracing::info!(
        "master {} is listening on {}{}",
        config.id,
        minions.address(),
        shown.unwrap_or_default()
    );
    let handles = master.clone();
    let answer = move |request: Request, outlet| request.answer(handles.clone(), outlet);
    tokio::select! {
        () = sessions::serve(minions, config.sessions, master.clone()) => {}
        () = clients.serve(answer) => {}
        () = stop => tracing::info!("stopping"),
    }
    master.events.flush().await.and(master.reactor.save_place().await)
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
