//! Starts the master daemon: opens each component, wires them together, and listens.
//!
//! What arrives is dispatched in one place for each kind of sender: `minions`, `peers`, `monitoring`, and
//! [`api::handle`] for clients.

mod clients;
pub(crate) mod config;
mod job_commits;
mod leader;
mod minions;
mod monitoring;
mod peers;
mod resource_pillar;
mod startup;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use brine_access::Principal;
use brine_http::{Limits, Server};
use brine_runtime::daemon::{self, Reloader, Signals, Systemd};
use brine_runtime::reloadable::Reloadable;
use brine_runtime::{ipc, key_file, reserve};
use brine_signin::Authenticator;
use brine_transport::{LinkError, Listener};

use crate::api::{self, Master, backup, runners, status};
use crate::audit::Audit;
use crate::automation::plans::Planner;
use crate::automation::reactor::{Reactor, ReactorDeps, RunnerExists};
use crate::automation::runs::Runs;
use crate::cluster::banks::Banks;
use crate::cluster::membership::{self, Cluster, StoredState, SyncDigest};
use crate::cluster::ownership::Ownership;
use crate::cluster::raft::RaftStorage;
use crate::content::files::Files;
use crate::content::git::Git;
use crate::content::pillar::Pillars;
use crate::content::python::MasterPython;
use crate::data_dir::{stamp, store_id};
use crate::events::{EventLog, Tail};
use crate::http;
use crate::inventory::history::History;
use crate::inventory::placement::Placement;
use crate::inventory::registry::Registry;
use crate::inventory::shards;
use crate::jobs::Jobs;
use crate::metrics;
use crate::mine::Mine;
use crate::minions::keys::Keys;
use crate::minions::rotation;
use crate::minions::sessions::{Connections, SessionSettings, Sessions};
use crate::query::fleet::{ConflictMonitor, Reach, Resolver, SqlLimits};
use crate::tokens::Tokens;
use config::Config;
use startup::DataDir;

const RESERVE_INTERVAL: Duration = Duration::from_secs(10);

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(config: Config, reloads: Reloader, systemd: Systemd) -> Result<()> {
    let mut signals = Signals::catch()?;
    let data = &config.paths.data;
    let DataDir { lock: _lock, keys: key_store, is_restored: restored } =
        startup::open_data_dir(&config.paths)?;
    let keys_revision = key_store.revision();
    backup::remove_abandoned(data);
    let open_files = daemon::raise_open_file_limit()?;
    status::record_start_time();
    let key = key_file::load_or_generate(&config.paths.pki.join("master.key"))?;

    let sync_digest = SyncDigest::default();
    let events = EventLog::open(&data.join("events"), &config.events)?;
    if config.api.is_some() {
        events.map_peers();
    }
    let reactor = Reactor::open(data, config.reactor, &events, restored)?;
    let raft_storage = RaftStorage::open(data)?;
    let pool_port = config.peer_config.as_ref().map(|peer_config| peer_config.port);
    membership::prepare_start(data, &config.id, restored)?;
    let identity = (config.id.clone(), store_id::open(data)?);
    let stored = StoredState {
        has_fleet: key_store.has_decisions() || raft_storage.has_plans(),
        has_cluster: raft_storage.has_cluster(),
    };
    let cluster =
        Cluster::open(&config.paths, identity, key, config.peer_config, config.routing, stored)?;
    let joining = cluster.clone();
    events.mark_as_history_while(move || joining.with_view(membership::View::is_joining));
    let (raft, plan_changes) = raft_storage.into_handle(&cluster)?;
    let (registry, queues) = Registry::open(
        &data.join("registry"),
        config.registry,
        key_store.epochs(),
        cluster.with_view(Placement::of),
        restored,
        &sync_digest,
        &events,
    )?;
    let audit = Audit::open(data, config.audit, &cluster)?;
    let (pki, logs) = (&config.paths.pki, (&events, &audit));
    let keys = Keys::start(key_store, config.keys, pki, &sync_digest, &registry, logs)?;

    let at = |port| SocketAddr::new(config.interface, port);
    let minion_port = listen(at(config.ret_port), "ret_port")?;
    let peer_port = pool_port.map(|port| listen(at(port), "cluster_pool_port")).transpose()?;
    let monitoring = config
        .http_listen
        .map(|at| listen_http(at, monitoring::LIMITS, "http_listen"))
        .transpose()?;
    let api_limits = http::limits(open_files);
    let api = config.api.map(|settings| open_api(settings, api_limits, &config.paths.pki));
    let api = api.transpose()?;
    let api_endpoint = api.as_ref().map(http::Api::endpoint);
    // Each of the API's connections may also have a static file open.
    let open_files = open_files - api.as_ref().map_or(0, |_| 2 * api_limits.connections as u64);
    let connections = Connections::default();
    let pillar_key = crate::content::pillar::cache_key(&config.paths.pki)?;
    let banks = Banks::open(data, &cluster, config.jobs.retention(), pillar_key)?;
    let nodegroups = Reloadable::new(config.nodegroups);
    let git = Git::start(data, config.git, &cluster, &events)?;
    let cache = (&banks.pillar, &sync_digest, keys.epochs());
    let files = Files::new(config.files, git.files.clone());
    let python =
        MasterPython::new(config.python, &config.pillar.code, &config.id, data, files.clone());
    let pillars = Pillars::start(
        config.pillar,
        git.pillar.clone(),
        python.clone(),
        nodegroups.clone(),
        cache,
    )?;
    let collectors = Reloadable::new(config.collectors);
    let resolver = Resolver {
        nodegroups: nodegroups.clone(),
        collectors: collectors.clone(),
        cluster: cluster.clone(),
        sync_digest: sync_digest.clone(),
        registry: registry.clone(),
        keys: keys.clone(),
        connections: connections.clone(),
        pillars: pillars.clone(),
        sql: SqlLimits::new(&config.sql),
        reach: Reach::default(),
    };
    let planner = Planner {
        cluster: cluster.clone(),
        raft: raft.clone(),
        sync_digest: sync_digest.clone(),
        keys: keys.clone(),
        resolver: resolver.clone(),
    };
    let ownership = Ownership::new(&cluster, &raft);
    let jobs = Jobs::open(
        &banks.jobs,
        &config.jobs,
        (&connections, keys.epochs(), &sync_digest),
        (&events, &audit),
        (&cluster, &ownership),
        crate::jobs::TopFiles { files: files.clone(), nodegroups: nodegroups.clone() },
        restored,
    )?;
    let master = Master {
        runs: Runs::open(&banks.jobs, &jobs, (&cluster, &ownership), restored)?,
        jobs,
        mine: Mine::start(&banks.mine, &config.mine, &sync_digest, keys.epochs(), resolver.clone()),
        pillars,
        files,
        python,
        git,
        orchestration: config.orchestration,
        orchestration_id: config.orchestration_id.into(),
        paths: Arc::new(config.paths.clone()),
        nodegroups,
        policy: Reloadable::new(config.policy),
        authenticator: Arc::new(Authenticator::new(config.sources)),
        tokens: Tokens::open(data, config.tokens, &cluster)?,
        public_settings: Reloadable::new(config.public),
        collectors,
        resolver,
        planner,
        conflicts: ConflictMonitor::default(),
        event_tail: Tail::default(),
        keys,
        connections,
        history: History::new(&registry, &cluster),
        registry,
        events,
        audit,
        cluster,
        raft,
        sync_digest,
        banks,
        reactor,
    };
    let pillar_api = api::for_python(&master, Principal::pillar());
    master.pillars.connect(&pillar_api);
    master.runs.connect(Arc::new(master.clone()));
    startup::finish_start(data, keys_revision)?;
    tokio::spawn(master.keys.clone().confirm_from_peers(master.cluster.clone()));
    master.banks.start();
    tokio::spawn(leader::run(master.clone(), plan_changes));
    if let Some(listener) = peer_port {
        tokio::spawn(serve_peers(listener, master.clone()));
    }
    tokio::spawn(shards::run_rebalancer(
        master.registry.clone(),
        master.cluster.clone(),
        queues.duplicate_checks,
    ));
    tokio::spawn(master.history.clone().publish_counted(queues.registered, master.events.clone()));
    tokio::spawn(master.history.clone().fetch_missing());
    tokio::spawn(master.conflicts.clone().run(master.resolver.clone(), master.events.clone()));
    tokio::spawn(membership::run_reconciler(master.cluster.clone(), master.clone()));
    tokio::spawn(rotation::run(
        master.cluster.clone(),
        master.raft.clone(),
        master.connections.clone(),
    ));
    if let Some(server) = monitoring {
        tokio::spawn(server.serve(monitoring::router(master.clone())));
    }
    master.cluster.wait_for_discovery().await;
    if let Some(api) = api {
        tokio::spawn(api.serve(api::Client::new(&master)));
    }
    tokio::spawn(master.runs.clone().run());
    tokio::spawn(master.reactor.clone().run(reactor_deps(&master)));

    let clients = reserve::with_reserve(|| ipc::Server::bind(&config.paths.sockets))?;
    let admission = clients.admission();
    admission.admit_others(master.policy.get().has_local_users())?;
    reserve::refill();
    tokio::spawn(refill_reserve_periodically());

    let key_note =
        master.cluster.public_key().map(|key| format!(" with the key {}", key.fingerprint()));
    let (id, address, key_note) = (config.id, minion_port.address(), key_note.unwrap_or_default());
    systemd.ready(&format!("master {id} is listening on {address}{key_note}"));
    tokio::spawn(systemd.clone().feed_watchdog());

    tokio::select! {
        () = serve_minions(minion_port, config.sessions, open_files, master.clone()) => {}
        () = clients::serve(clients, master.clone()) => {}
        () = master.cluster.wait_for_restart() => {
            master.audit.flush().await;
            let _ = master.events.flush().await.and(master.reactor.save_cursor().await);
            return Err(anyhow!("cannot restart: {}", systemd.restart_in_place()));
        }
        () = signals.reload_until_stop(async || reload(&reloads, &master, &admission, api_endpoint.as_ref()).await) => {
            systemd.stopping();
        }
    }
    master.audit.flush().await;
    master.events.flush().await.and(master.reactor.save_cursor().await)?;
    stamp::update(data, |_| {})
}

async fn serve_minions(
    listener: Listener,
    settings: SessionSettings,
    open_files: u64,
    master: Master,
) {
    let Master { cluster, raft, keys, connections, registry, events, .. } = master.clone();
    let sessions = Sessions { settings, cluster, raft, keys, connections, registry, events };
    sessions
        .serve(listener, open_files, move |minion, incoming| {
            minions::dispatch(minion, incoming, &master)
        })
        .await;
}

async fn serve_peers(listener: Listener, master: Master) {
    let (cluster, master) = (master.cluster.clone(), Arc::new(master));
    let dispatch = move |from, incoming| {
        let master = master.clone();
        async move { peers::dispatch(from, incoming, &master).await }
    };
    membership::serve(listener, cluster, dispatch).await;
}

fn reactor_deps(master: &Master) -> ReactorDeps {
    let Master { cluster, raft, events, files, jobs, registry, history, .. } = master.clone();
    let client = Arc::new(master.clone());
    // Whether there is a custom runner is known only once its module has run.
    let runner_exists: RunnerExists =
        if master.python.has_runners { |_| true } else { runners::exists };
    ReactorDeps { cluster, raft, events, files, jobs, registry, history, client, runner_exists }
}

async fn reload(
    reloads: &Reloader,
    master: &Master,
    admission: &ipc::Admission,
    api: Option<&http::Endpoint>,
) {
    let has_certificate = api.is_none_or(http::Endpoint::reload_certificate);
    let apply = |config: Config| {
        if let Err(error) = admission.admit_others(config.policy.has_local_users()) {
            tracing::error!("{error:#}");
        }
        master.policy.replace(config.policy);
        master.authenticator.reload(config.sources);
        master.tokens.settings().replace(config.tokens);
        master.public_settings.replace(config.public);
        master.nodegroups.replace(config.nodegroups);
        master.collectors.replace(config.collectors);
        master.reactor.replace_rules(config.reactor);
    };
    let reloadable = [config::RELOADABLE, brine_signin::RELOADABLE].concat();
    let outcome = reloads.reload(&reloadable, |it| Config::read_strictly(&it), apply).await;
    metrics::RELOAD_FAILED.set((outcome.is_err() || !has_certificate).into());
}

fn listen(at: SocketAddr, setting: &str) -> Result<Listener> {
    Listener::bind(at).map_err(|why| cannot_listen(at, &format!("interface or {setting}"), why))
}

fn listen_http(at: SocketAddr, limits: Limits, setting: &str) -> Result<Server> {
    Server::bind(at, limits).map_err(|why| cannot_listen(at, setting, why.into()))
}

fn open_api(settings: http::ApiSettings, limits: Limits, pki: &Path) -> Result<http::Api> {
    let addresses = (settings.host.as_str(), settings.port).to_socket_addrs();
    let at = addresses.into_iter().flatten().min_by_key(SocketAddr::is_ipv6);
    let at = at.ok_or_else(|| anyhow!("the API's host, {:?}, has no address", settings.host))?;
    http::Api::new(listen_http(at, limits, "api")?, settings, pki)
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
