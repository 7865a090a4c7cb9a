//! Starts the minion daemon: its sources, its outbox, and a link to each master.

mod drain;
mod parent_process;

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{self, Reloader, Signals, Systemd};
use brine_runtime::ipc;
use brine_wire::{Call, InstanceId};
pub(crate) use drain::{StopSettings, is_draining};
pub(crate) use parent_process::ParentProcess;

use brine_outbox::Outbox;

use crate::beacons::Beacons;
use crate::config::{self, Config};
use crate::inventory::Inventories;
use crate::jobs::Jobs;
use crate::link::{self, Connector, Links};
use crate::modules::{self, CallContext, Origin, PillarCache};
use crate::resources::Resources;
use crate::schedule::Schedule;

/// Handles to the components of a running minion.
#[derive(Clone)]
pub(crate) struct Minion {
    pub(crate) config: Arc<Config>,
    pub(crate) beacons: Beacons,
    pub(crate) inventories: Inventories,
    pub(crate) outbox: Outbox,
    pub(crate) jobs: Jobs,
    pub(crate) links: Links,
    pub(crate) pillar: PillarCache,
    pub(crate) resources: Resources,
    pub(crate) schedule: Schedule,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(
    config: Config,
    reloads: Reloader,
    systemd: Systemd,
    parent: Option<ParentProcess>,
) -> Result<()> {
    let mut signals = Signals::catch()?;
    daemon::open_file_limit()?;
    let (config, watchdog) = (Arc::new(config), tokio::spawn(systemd.clone().feed_watchdog()));
    let data_lock = tokio::select! {
        biased;
        data_lock = drain::outcome(&config.paths.data, &systemd) => data_lock?,
        () = signals.stop() => return Ok(()),
    };
    let connector = Connector::new(&config, Some(InstanceId::new(Timestamp::now().0)))?;
    let minion = Minion {
        config: config.clone(),
        beacons: Beacons::new(&config),
        inventories: Inventories::start(&config)?,
        outbox: config.open_outbox()?,
        jobs: Jobs::open(&config)?,
        links: Links::default(),
        pillar: PillarCache::default(),
        resources: Resources::new(&config),
        schedule: Schedule::new(&config),
    };
    let clients = ipc::Server::bind(&config.paths.sockets)?;
    Beacons::start(&minion).await;
    systemd.ready(&format!("minion {} has started", config.id));

    tokio::spawn(modules::run_mine_updates(minion.clone()));
    Schedule::start(&minion);
    if config.pillar.is_local() {
        tokio::spawn(modules::fetch_first_pillar(minion.clone()));
    }
    let handles = minion.clone();
    let handle_call = move |call: Call, sink: ipc::ReplySink| {
        let ctx = CallContext::daemon(handles.clone(), Origin::Call);
        async move { sink.send(modules::run(call, ctx).await).await }
    };
    let lifecycle = async {
        signals.reload_until_stop(async || reload(&reloads, &minion).await).await;
        // A draining process must not feed the watchdog on behalf of its successor.
        watchdog.abort();
        systemd.stopping();
        drain::finish_jobs(&minion, parent, &mut signals).await
    };
    let _drain_lock = tokio::select! {
        failed = link::stay_connected(connector, minion.clone()) => failed.map(|()| None)?,
        () = clients.serve(handle_call) => None,
        drain_lock = lifecycle => drain_lock,
    };
    minion.jobs.save_returns().await;
    drop(data_lock);
    Ok(())
}

/// Reloads the settings. A source whose definition is unchanged keeps running, as does its driver.
async fn reload(reloads: &Reloader, minion: &Minion) {
    let apply = |config: Config| {
        minion.config.nodegroups.replace(config.nodegroups.get());
        let (old, new) = (minion.config.sources.get(), config.sources.get());
        let removed = old.keys().filter(|rtype| !new.contains_key(*rtype)).map(|it| (it, None));
        let is_unchanged =
            |rtype, source| old.get(rtype).is_some_and(|old| old.has_same_definition(source));
        let changed = new.iter().filter(|(rtype, source)| !is_unchanged(*rtype, source));
        for (rtype, source) in changed.map(|(rtype, source)| (rtype, Some(source))).chain(removed) {
            minion.resources.set(rtype, source);
            minion.inventories.set(rtype, source);
        }
        minion.links.connected().iter().for_each(|(_, link)| link.inventory_sync.start_uploaders());
        minion.config.sources.replace(new);
    };
    // `reload` has already logged any error.
    let _ = reloads.reload(config::RELOADABLE, Config::read_strictly, apply).await;
}
