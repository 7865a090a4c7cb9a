//! Starts the master daemon: opens each component, wires them together, and listens.

pub(crate) mod leader;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_matchers::Nodegroups;
use brine_runtime::config::Paths;
use brine_runtime::daemon::{self, Reloader, Signals, Systemd};
use brine_runtime::reloadable::Reloadable;
use brine_runtime::{ipc, key_file, reserve};
use brine_transport::{LinkError, Listener};

use crate::api::request::Request;
use crate::api::{backup, status};
use crate::automation::reactor::{self, Reactor};
use crate::cluster::banks::Banks;
use crate::cluster::membership::{self, Cluster, SyncDigest};
use crate::cluster::raft::{RaftHandle, RaftStorage};
use crate::config::{self, Config};
use crate::content::files::Files;
use crate::content::git::Git;
use crate::content::pillar::Pillars;
use crate::data_dir::{self, DataDir};
use crate::events::EventLog;
use crate::inventory::registry::Registry;
use crate::inventory::shards::{self, Placement};
use crate::jobs::Jobs;
use crate::mine::Mine;
use crate::minions::keys::Keys;
use crate::minions::sessions::{self, Connections};
use crate::query::fleet::ConflictMonitor;
use crate::query::targeting::Collectors;
use crate::{stamp, store_id};

const RESERVE_INTERVAL: Duration = Duration::from_secs(10);

/// Handles to the components of a running master, for the code that serves minions and clients.
#[derive(Clone)]
pub(crate) struct Master {
    pub(crate) paths: Arc<Paths>,
    pub(crate) nodegroups: Reloadable<Nodegroups>,
    pub(crate) collectors: Reloadable<Collectors>,
    pub(crate) conflicts: ConflictMonitor,
    pub(crate) pillars: Pillars,
    pub(crate) files: Files,
    pub(crate) git: Git,
    pub(crate) keys: Keys,
    pub(crate) connections: Connections,
    pub(crate) registry: Registry,
    pub(crate) events: EventLog,
    pub(crate) cluster: Cluster,
    pub(crate) raft: RaftHandle,
    pub(crate) catalog: SyncDigest,
    pub(crate) banks: Banks,
    pub(crate) jobs: Jobs,
    pub(crate) mine: Mine,
    pub(crate) reactor: Reactor,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(config: Config, reloads: Reloader, systemd: Systemd) -> Result<()> {
    let mut signals = Signals::catch()?;
    let data = &config.paths.data;
    let DataDir { lock: _lock, keys: key_store, is_restored: restored } =
        data_dir::open(&config.paths)?;
    let keys_revision = key_store.revision();
    backup::remove_abandoned(data);
    let open_files = daemon::raise_open_file_limit()?;
    status::record_start_time();
    let key = key_file::load_or_generate(&config.paths.pki.join("master.key"))?;

    let catalog = SyncDigest::default();
    let events = EventLog::open(&data.join("events"), &config.events)?;
    let reactor = Reactor::open(data, config.reactor, &events, restored)?;
    let raft_storage = RaftStorage::open(data)?;
    let pool_port = config.peering.as_ref().map(|peering| peering.port);
    membership::prepare_start(data, &config.id, restored)?;
    let identity = (config.id.clone(), store_id::open(data)?);
    let decided = (key_store.has_decisions(), &raft_storage);
    let cluster =
        Cluster::open(&config.paths, identity, key, config.peering, config.routing, decided)?;
    let joining = cluster.clone();
    events.mark_as_history_while(move || joining.with_view(membership::View::is_joining));
    let (raft, plan_changes) = raft_storage.into_handle(&cluster)?;
    let (registry, duplicate_checks) = Registry::open(
        &data.join("registry"),
        config.registry,
        key_store.epochs(),
        cluster.with_view(Placement::of),
        &catalog,
        &events,
    )?;
    let keys = Keys::start(key_store, config.keys, &catalog, &registry, &events)?;

    let at = |port| SocketAddr::new(config.interface, port);
    let minions = listen(at(config.ret_port), "ret_port")?;
    let peers = pool_port.map(|port| listen(at(port), "cluster_pool_port")).transpose()?;
    let http = config
        .http_listen
        .map(|at| status::listen(at).map_err(|why| cannot_listen(at, "http_listen", why.into())));
    let http = http.transpose()?;
    let connections = Connections::default();
    let pillar_key = crate::content::pillar::cache_key(&config.paths.pki)?;
    let banks = Banks::open(data, &cluster, config.jobs.retention(), pillar_key)?;
    let nodegroups = Reloadable::new(config.nodegroups);
    let git = Git::start(data, config.git, &cluster, &events)?;
    let cache = (&banks.pillar, &catalog, keys.epochs());
    let pillars = Pillars::start(config.pillar, git.pillar.clone(), nodegroups.clone(), cache)?;
    let master = Master {
        jobs: Jobs::open(
            &banks.jobs,
            &config.jobs,
            &connections,
            keys.epochs(),
            &events,
            &cluster,
            restored,
        )?,
        mine: Mine::start(&banks.mine, &config.mine, &catalog),
        pillars,
        files: Files::new(config.files, git.files.clone()),
        git,
        paths: Arc::new(config.paths.clone()),
        nodegroups,
        collectors: Reloadable::new(config.collectors),
        conflicts: ConflictMonitor::default(),
        keys,
        connections,
        registry,
        events,
        cluster,
        raft,
        catalog,
        banks,
        reactor,
    };
    data_dir::finish_start(data, keys_revision)?;
    tokio::spawn(master.keys.clone().confirm_from_peers(master.cluster.clone()));
    master.banks.start();
    tokio::spawn(leader::run(master.clone(), plan_changes));
    if let Some(peers) = peers {
        tokio::spawn(membership::serve(peers, master.clone()));
    }
    tokio::spawn(shards::run_rebalancer(master.clone(), duplicate_checks));
    tokio::spawn(master.conflicts.clone().run(master.clone()));
    tokio::spawn(membership::run_reconciler(master.clone()));
    if let Some(http) = http {
        tokio::spawn(status::serve(http, master.clone()));
    }
    master.cluster.wait_for_discovery().await;
    tokio::spawn(reactor::run(master.clone()));

    let clients = reserve::with_reserve(|| ipc::Server::bind(&config.paths.sockets))?;
    reserve::refill();
    tokio::spawn(refill_reserve_periodically());

    let key_note =
        master.cluster.public_key().map(|key| format!(" with the key {}", key.fingerprint()));
    let (id, address, key_note) = (config.id, minions.address(), key_note.unwrap_or_default());
    systemd.ready(&format!("master {id} is listening on {address}{key_note}"));
    tokio::spawn(systemd.clone().feed_watchdog());
    let handles = master.clone();
    let handle_request = move |request: Request, sink| request.handle(handles.clone(), sink);
    tokio::select! {
        () = sessions::serve(minions, config.sessions, open_files, master.clone()) => {}
        () = clients.serve(handle_request) => {}
        () = master.cluster.wait_for_restart() => {
            let _ = master.events.flush().await.and(master.reactor.save_cursor().await);
            return Err(anyhow!("cannot restart: {}", systemd.restart_in_place()));
        }
        () = signals.reload_until_stop(async || reload(&reloads, &master).await) => {
            systemd.stopping();
        }
    }
    master.events.flush().await.and(master.reactor.save_cursor().await)?;
    stamp::update(data, |_| {})
}

async fn reload(reloads: &Reloader, master: &Master) {
    let apply = |config: Config| {
        master.nodegroups.replace(config.nodegroups);
        master.collectors.replace(config.collectors);
        master.reactor.replace_rules(config.reactor);
    };
    let outcome = reloads.reload(config::RELOADABLE, |it| Config::read_strictly(&it), apply).await;
    status::RELOAD_FAILED.set(outcome.is_err().into());
}

fn listen(at: SocketAddr, setting: &str) -> Result<Listener> {
    Listener::bind(at).map_err(|why| cannot_listen(at, &format!("interface or {setting}"), why))
}

fn cannot_listen(at: SocketAddr, settings: &str, why: LinkError) -> anyhow::Error {
    let advice = match &why {
        LinkError::Socket(error) if error.kind() == io::ErrorKind::AddrInUse => {
            format!("stop the program that `ss -ltnp sport = {}` shows, or change", at.port())
        }
        _ => "change".into(),
    };
    anyhow!("cannot listen on {at}: {why}; {advice} the setting {settings}")
}

/// Refills the disk reserve whenever there is free space for it.
async fn refill_reserve_periodically() {
    loop {
        tokio::time::sleep(RESERVE_INTERVAL).await;
        daemon::blocking(reserve::refill).await;
    }
}
