//! Starts the minion daemon: its sources, its outbox, and a link to each master.

mod config;
mod dialer;
mod drain;
mod functions;
mod minion;
mod minion_id;
mod parent_process;
mod serve;
mod supervisor;

use std::time::Duration;

use anyhow::Result;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::{self, Reloader, Signals, Systemd};
use brine_runtime::ipc;
use brine_wire::{Call, InstanceId};

use crate::automation::beacons::{self, Beacons};
use crate::automation::schedule::{self, Schedule};
use crate::client::{CallOrigin, Connector, Links};
use crate::exec::{self, CallContext, DaemonHandles, ExecSettings, PillarCache, Process};
use crate::jobs::{self, Jobs};
use crate::modules::mine;
use crate::resources::Backends;
use crate::resources::inventory::Inventories;
use crate::states::declared_states;
use minion::Minion;

pub(crate) use config::Config;
pub(crate) use functions::builtin_functions;
pub(crate) use minion_id::minion_id;
pub(crate) use parent_process::ParentProcess;

/// Runs until SIGTERM or SIGINT.
pub(crate) async fn run(
    config: Config,
    reloader: Reloader,
    systemd: Systemd,
    parent: Option<ParentProcess>,
) -> Result<()> {
    let mut signals = Signals::catch()?;
    daemon::open_file_limit()?;
    let (settings, functions) = (config.exec, config.functions);
    let watchdog = tokio::spawn(systemd.clone().feed_watchdog());
    let data_lock = tokio::select! {
        biased;
        data_lock = drain::lock_data_dir(&settings.paths.data, &systemd) => data_lock?,
        () = signals.stop() => return Ok(()),
    };
    // The first sign-on and the first pillar need the custom grains.
    let states = declared_states();
    let process =
        Process::OneShot { local: settings.masters.are_disabled, timeout: Duration::ZERO };
    let starting = CallContext::new(settings.clone(), functions.clone(), states.clone(), process);
    tokio::select! {
        () = exec::python::grains::refresh_once(&starting) => {}
        () = signals.stop() => return Ok(()),
    }
    let connector = Connector::new(&settings.masters, Some(InstanceId::new(Timestamp::now().0)))?;
    let ExecSettings { id, paths, grains, .. } = &*settings;
    let inventories =
        Inventories::start(config.inventory, paths, id, grains, &settings.sources.get())?;
    let (outbox, backends) = (settings.open_outbox()?, Backends::new(&settings.sources.get()));
    let jobs = Jobs::open(config.returns, paths, inventories.clone(), backends.clone())?;
    let (links, pillar) = (Links::default(), PillarCache::default());
    let beacons = Beacons::new(config.beacons, pillar.clone(), outbox.clone());
    let schedule =
        Schedule::new(config.schedule, jobs.local_runs.clone(), links.clone(), pillar.clone());
    jobs::register_functions(&functions, Some(&jobs));
    beacons::register_functions(&functions, Some(&beacons));
    schedule::register_functions(&functions, Some(&schedule));

    let process = Process::Daemon(DaemonHandles {
        inventories: inventories.clone(),
        links: links.clone(),
        outbox: outbox.clone(),
        pillar: pillar.clone(),
    });
    settings.disabled.remove_from(&functions, &states);
    let client_ctx = CallContext::new(settings.clone(), functions, states, process);
    let ctx = client_ctx.for_origin(CallOrigin::Internal);
    let clients = ipc::Server::bind(&paths.sockets)?;
    beacons.start(ctx.clone()).await;
    systemd.ready(&format!("minion {id} has started"));

    tokio::spawn(mine::run_updates(config.mine, ctx.clone(), pillar));
    schedule.start(config.startup, &ctx);
    if settings.pillar.is_local() {
        tokio::spawn(exec::pillar::fetch_first(ctx.clone()));
    }
    let minion = Minion { ctx, inventories, outbox, jobs, links, backends };
    let local_runs = minion.jobs.local_runs.clone();
    let handle_call = move |call: Call, sink: ipc::ReplySink| {
        let (ctx, local_runs) = (client_ctx.clone(), local_runs.clone());
        async move {
            let outcome = match call.function.as_str() {
                jobs::call_report::FUNCTION => jobs::call_report::accept(call, local_runs, ctx)?,
                _ => exec::run(call, ctx).await,
            };
            sink.send(outcome).await
        }
    };
    let lifecycle = async {
        signals.reload_until_stop(async || reload(&reloader, &minion).await).await;
        // A draining process must not feed the watchdog on behalf of its successor.
        watchdog.abort();
        systemd.stopping();
        drain::finish_jobs(&minion, &config.stop, parent, &mut signals).await
    };
    let _drain_lock = tokio::select! {
        failed = supervisor::stay_connected(connector, minion.clone()) => failed.map(|()| None)?,
        () = clients.serve(handle_call) => None,
        drain_lock = lifecycle => drain_lock,
    };
    minion.jobs.save_returns().await;
    drop(data_lock);
    Ok(())
}

/// Reloads the settings. A source whose definition is unchanged keeps running, as does its driver.
async fn reload(reloader: &Reloader, minion: &Minion) {
    let settings = &minion.ctx.settings;
    let apply = |config: Config| {
        settings.nodegroups.replace(config.exec.nodegroups.get());
        let (old, new) = (settings.sources.get(), config.exec.sources.get());
        let removed = old.keys().filter(|rtype| !new.contains_key(*rtype)).map(|it| (it, None));
        let is_unchanged =
            |rtype, source| old.get(rtype).is_some_and(|old| old.has_same_definition(source));
        let changed = new.iter().filter(|(rtype, source)| !is_unchanged(*rtype, source));
        for (rtype, source) in changed.map(|(rtype, source)| (rtype, Some(source))).chain(removed) {
            minion.backends.set(rtype, source);
            minion.inventories.set(rtype, source);
        }
        minion.links.connected().iter().for_each(|(_, link)| link.inventory_sync.start_uploaders());
        settings.sources.replace(new);
    };
    // `reload` has already logged any error.
    let _ = reloader.reload(config::RELOADABLE, Config::read_strictly, apply).await;
}
