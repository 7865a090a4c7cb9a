//! Starts the minion's service: its sources, its outbox, and a link to each master.

use std::sync::Arc;

use anyhow::Result;
use brine_common::clock::Timestamp;
use brine_common::{control, service, stored};
use brine_wire::{Call, InstanceId};

use crate::beacons::Beacons;
use crate::config::Config;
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
pub(crate) async fn run(config: Config) -> Result<()> {
    let stop = service::stop_signal()?;
    let config = Arc::new(config);
    let data = &config.paths.data;
    let _claim = stored::claim(data, "brine-minion")?;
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
    tracing::info!("minion {} has started", config.id);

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
    tokio::select! {
        failed = link::stay_connected(caller, minion.clone()) => failed?,
        () = clients.serve(answer) => {}
        () = stop => tracing::info!("stopping"),
    }
    minion.jobs.save_returns().await;
    Ok(())
}
