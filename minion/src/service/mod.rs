//! Starts the minion's service: its sources, its outbox, and a link to each master.

mod stand_in;
mod succession;

use std::sync::Arc;

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::control;
use brine_common::service::{self, Reloads, Signals, Systemd};
use brine_wire::{Call, InstanceId};
pub(crate) use stand_in::StandIn;
pub(crate) use succession::{StopSettings, is_leaving};

use crate::beacons::Beacons;
use crate::config::{self, Config};
use crate::functions::{self, HeldPillar, Host, Origin};
use crate::inventory::Inventories;
use crate::jobs::Jobs;
use crate::link::{self, Caller, Links};
use crate::outbox::Outbox;
use crate::resources::Resources;
use crate::schedule::Schedule;

/// The handles of a running minion's parts.
#[derive(Clone)]
pub(crate) struct Minion {
    pub(crate) config: Arc<Config>,
    pub(crate) beacons: Beacons,
    pub(crate) inventories: Inventories,
    pub(crate) outbox: Outbox,
    pub(crate) jobs: Jobs,
    pub(crate) links: Links,
    pub(crate) pillar: HeldPillar,
    pub(crate) resources: Resources,
    pub(crate) schedule: Schedule,
}

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(
    config: Config,
    reloads: Reloads,
    systemd: Systemd,
    stand_in: Option<StandIn>,
) -> Result<()> {
    let mut signals = Signals::catch()?;
    service::open_file_limit()?;
    let (config, watchdog) = (Arc::new(config), tokio::spawn(systemd.clone().feed_watchdog()));
    let claim = tokio::select! {
        biased;
        claim = succession::claim(&config.paths.data, &systemd) => claim?,
        () = signals.stop() => return Ok(()),
    };
    let caller = Caller::new(&config, Some(InstanceId::new(Timestamp::now().0)))?;
    let minion = Minion {
        config: config.clone(),
        beacons: Beacons::new(&config),
        inventories: Inventories::start(&config)?,
        outbox: config.open_outbox()?,
        jobs: Jobs::open(&config)?,
        links: Links::default(),
        pillar: HeldPillar::default(),
        resources: Resources::new(&config),
        schedule: Schedule::new(&config),
    };
    let clients = control::Server::bind(&config.paths.sockets)?;
    Beacons::start(&minion).await;
    systemd.ready(&format!("minion {} has started", config.id));

    tokio::spawn(functions::keep_mine_filled(minion.clone()));
    Schedule::start(&minion);
    if config.pillar.is_local() {
        tokio::spawn(functions::fetch_first_pillar(minion.clone()));
    }
    let handles = minion.clone();
    let answer = move |call: Call, outlet: control::Outlet| {
        let host = Host::service(handles.clone(), Origin::Call);
        async move { outlet.send(functions::run(call, host).await).await }
    };
    let life = async {
        signals.reload_until_stop(async || reload(&reloads, &minion).await).await;
        // A process that stays behind must not vouch for the next one.
        watchdog.abort();
        systemd.stopping();
        succession::finish_jobs(&minion, stand_in, &mut signals).await
    };
    let _leaving = tokio::select! {
        failed = link::stay_connected(caller, minion.clone()) => failed.map(|()| None)?,
        () = clients.serve(answer) => None,
        leaving = life => leaving,
    };
    minion.jobs.save_returns().await;
    drop(claim);
    Ok(())
}

/// A source that is defined as before is left as it is, with its driver.
async fn reload(reloads: &Reloads, minion: &Minion) {
    let apply = |config: Config| {
        minion.config.nodegroups.replace(config.nodegroups.get());
        let (old, new) = (minion.config.sources.get(), config.sources.get());
        let removed = old.keys().filter(|rtype| !new.contains_key(*rtype)).map(|it| (it, None));
        let is_kept = |rtype, source| old.get(rtype).is_some_and(|old| old.is_defined_as(source));
        let changed = new.iter().filter(|(rtype, source)| !is_kept(*rtype, source));
        for (rtype, source) in changed.map(|(rtype, source)| (rtype, Some(source))).chain(removed) {
            minion.resources.set(rtype, source);
            minion.inventories.set(rtype, source);
        }
        minion.links.connected().iter().for_each(|(_, link)| link.registrar.open_lanes());
        minion.config.sources.replace(new);
    };
    // The reason has been logged.
    let _ = reloads.reload(config::LIVE, Config::read_strictly, apply).await;
}
