//! Keeps the service's links: one to every master, or under failover one to any.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_common::service::blocking;
use brine_common::transport::{Address, Backoff};
use brine_wire::StoreId;
use brine_wire::events::tag_part;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Caller;
use super::dialer::{Dialer, Miss, SOUND, SoleLink};
use super::failover::Failover;
use super::tour::{Tour, Turn};
use crate::outbox::NewEvent;
use crate::service::Minion;

/// Within this long of losing its master, the service has begun to try every other.
const SEARCH_SPAN: Duration = Duration::from_secs(3);

/// Runs for ever, unless it cannot begin.
pub(crate) async fn stay_connected(caller: Caller, minion: Minion) -> Result<()> {
    let masters = &minion.config.masters;
    if let Some(failover) = masters.failover {
        return keep_one(failover, &caller, &minion).await;
    }
    let started = Arc::new(OnceCell::new());
    let links = masters.addresses.iter().map(|address| {
        keep(Dialer::new(address.clone(), &caller, &minion), minion.clone(), started.clone())
    });
    links.collect::<JoinSet<_>>().join_all().await;
    Ok(())
}

async fn keep(mut dialer: Dialer, minion: Minion, started: Arc<OnceCell<()>>) {
    loop {
        let miss = match dialer.dial(|| {}).await {
            Ok(link) => {
                started.get_or_init(|| announce_start(&minion)).await;
                dialer.attend(link).await
            }
            Err(miss) => miss,
        };
        dialer.pause(&miss).await;
    }
}

async fn keep_one(failover: Failover, caller: &Caller, minion: &Minion) -> Result<()> {
    let config = minion.config.clone();
    let (choice, _lock) = blocking(move || failover.lead(&config)).await?;
    let (mut order, mut backoff) = (choice.order().to_vec(), Backoff::default());
    let first = order.first().cloned().context("there is no master")?;
    let (mut current, mut returned) = (None, None);
    loop {
        let (mut dialer, link) = match returned.take() {
            Some(found) => found,
            None => search(&order, caller, minion).await?,
        };
        let (address, store, began) = (dialer.address.clone(), link.store(), Instant::now());
        if current.replace(address.clone()).as_ref() != Some(&address) {
            let (choice, address) = (choice.clone(), address.clone());
            blocking(move || choice.save(Some(&address))).await;
            announce_start(minion).await;
        }
        let interval = failover.failback.filter(|_| address != first);
        let home = Dialer::new(first.clone(), caller, minion);
        let miss = tokio::select! {
            miss = dialer.attend(link) => miss,
            Some(found) = async { Some(fail_back(home, interval?, store, minion).await) } => {
                tracing::info!("leaving the master at {address}, since {first} is back");
                returned = Some(found);
                continue;
            }
        };
        if began.elapsed() > SOUND {
            backoff = Backoff::default();
        }
        sleep(backoff.next_wait()).await;
        returned = outlast(dialer, Err(miss)).await;
        order = choice.after(&address);
    }
}

/// Finds the first master that lets the service in.
async fn search(order: &[Address], caller: &Caller, minion: &Minion) -> Result<(Dialer, SoleLink)> {
    loop {
        let start = |address, turn| insist(Dialer::new(address, caller, minion), turn);
        let found = Tour::new(order.to_vec(), SEARCH_SPAN, start).next().await;
        let (dialer, outcome) = found.context("there is no master")?;
        if let Some(found) = outlast(dialer, outcome).await {
            return Ok(found);
        }
    }
}

/// Stays with a master for as long as it keeps another service in this one's place. A clone that
/// moved on would run jobs beside its original, for another master.
async fn outlast(
    mut dialer: Dialer,
    mut outcome: Result<SoleLink, Miss>,
) -> Option<(Dialer, SoleLink)> {
    while let Err(miss @ Miss::Duplicate) = &outcome {
        dialer.pause(miss).await;
        outcome = dialer.dial(|| {}).await;
    }
    outcome.ok().map(|link| (dialer, link))
}

/// Tries one master until it lets the service in, or keeps another in its place.
async fn insist(mut dialer: Dialer, mut turn: Turn) -> (Dialer, Result<SoleLink, Miss>) {
    loop {
        match dialer.dial(|| turn.pass()).await {
            Err(miss) if miss != Miss::Duplicate => {
                turn.pass();
                dialer.pause(&miss).await;
            }
            outcome => return (dialer, outcome),
        }
    }
}

/// Signs on to the first master at a moment when the one in use is owed no return, since a return
/// goes only to the master that asked.
async fn fail_back(
    mut first: Dialer,
    interval: Duration,
    in_use: StoreId,
    minion: &Minion,
) -> (Dialer, SoleLink) {
    loop {
        sleep(interval).await;
        if !minion.jobs.owes(in_use)
            && let Ok(link) = first.dial(|| {}).await
            && !minion.jobs.owes(in_use)
        {
            return (first, link);
        }
    }
}

/// Queued only once a master has let the service in, so that it cannot expire while the key waits.
async fn announce_start(minion: &Minion) {
    let id = &minion.config.id;
    let time = jiff::Timestamp::now().strftime("%a %b %e %T %Y");
    let (tag, data) =
        (format!("salt/minion/{}/start", tag_part(id)), format!("Minion {id} started at {time}"));
    let event = NewEvent { tag, data: data.into(), key: None, one_master: false };
    if let Err(error) = minion.outbox.enqueue(event).await {
        tracing::warn!("the start event is not sent: {error:#}");
    }
}
