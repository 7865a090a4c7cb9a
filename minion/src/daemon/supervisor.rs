//! Maintains the daemon's links: one to every master, or under failover a single link to any of
//! them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use brine_outbox::NewEvent;
use brine_runtime::daemon::blocking;
use brine_transport::{Address, Backoff};
use brine_wire::StoreId;
use brine_wire::minion::events::escape_tag_part;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::dialer::{DialFailure, Dialer, ReservedLink, STABLE_AFTER};
use super::minion::Minion;
use crate::client::{ConnectRace, Connector, Failover, HeadStart};

/// After losing its master, the daemon starts an attempt on every other master within this time.
const SEARCH_WINDOW: Duration = Duration::from_secs(3);

/// Runs forever, unless setup fails.
pub(super) async fn stay_connected(connector: Connector, minion: Minion) -> Result<()> {
    let masters = &minion.ctx.settings.masters;
    if let Some(failover) = masters.failover {
        return maintain_failover_link(failover, &connector, &minion).await;
    }
    let started = Arc::new(OnceCell::new());
    let links = masters.addresses.iter().map(|address| {
        maintain_link(
            Dialer::new(address.clone(), &connector, &minion),
            minion.clone(),
            started.clone(),
        )
    });
    links.collect::<JoinSet<_>>().join_all().await;
    Ok(())
}

async fn maintain_link(mut dialer: Dialer, minion: Minion, started: Arc<OnceCell<()>>) {
    loop {
        let failure = match dialer.dial(|| {}).await {
            Ok(link) => {
                started.get_or_init(|| send_start_event(&minion)).await;
                dialer.run_session(link).await
            }
            Err(failure) => failure,
        };
        dialer.wait_before_retry(&failure).await;
    }
}

async fn maintain_failover_link(
    failover: Failover,
    connector: &Connector,
    minion: &Minion,
) -> Result<()> {
    let masters = minion.ctx.settings.masters.clone();
    let (selection, _lock) = blocking(move || failover.acquire(&masters)).await?;
    let (mut order, mut backoff) = (selection.order().to_vec(), Backoff::default());
    let first = order.first().cloned().context("there is no master")?;
    let (mut current, mut next_link) = (None, None);
    loop {
        let (mut dialer, link) = match next_link.take() {
            Some(found) => found,
            None => search(&order, connector, minion).await?,
        };
        let (address, store, began) = (dialer.address.clone(), link.store(), Instant::now());
        if current.replace(address.clone()).as_ref() != Some(&address) {
            let (selection, address) = (selection.clone(), address.clone());
            blocking(move || selection.save(Some(&address))).await;
            send_start_event(minion).await;
        }
        let interval = failover.failback.filter(|_| address != first);
        let preferred = Dialer::new(first.clone(), connector, minion);
        let failure = tokio::select! {
            failure = dialer.run_session(link) => failure,
            Some(found) = async { Some(fail_back(preferred, interval?, store, minion).await) } => {
                tracing::info!("leaving the master at {address}, since {first} is back");
                next_link = Some(found);
                continue;
            }
        };
        if began.elapsed() > STABLE_AFTER {
            backoff = Backoff::default();
        }
        sleep(backoff.next_wait()).await;
        next_link = retry_while_duplicate(dialer, Err(failure)).await;
        order = selection.order_after(&address);
    }
}

/// Returns a link to the first master that admits the daemon.
async fn search(
    order: &[Address],
    connector: &Connector,
    minion: &Minion,
) -> Result<(Dialer, ReservedLink)> {
    loop {
        let start = |address, head_start| {
            dial_until_admitted(Dialer::new(address, connector, minion), head_start)
        };
        let found = ConnectRace::new(order.to_vec(), SEARCH_WINDOW, start).next().await;
        let (dialer, outcome) = found.context("there is no master")?;
        if let Some(found) = retry_while_duplicate(dialer, outcome).await {
            return Ok(found);
        }
    }
}

/// Keeps retrying a master for as long as it rejects this daemon as a duplicate. A clone that
/// failed over would run another master's jobs alongside the original.
async fn retry_while_duplicate(
    mut dialer: Dialer,
    mut outcome: Result<ReservedLink, DialFailure>,
) -> Option<(Dialer, ReservedLink)> {
    while let Err(failure @ DialFailure::Duplicate) = &outcome {
        dialer.wait_before_retry(failure).await;
        outcome = dialer.dial(|| {}).await;
    }
    outcome.ok().map(|link| (dialer, link))
}

/// Retries one master until it admits the daemon or rejects it as a duplicate.
async fn dial_until_admitted(
    mut dialer: Dialer,
    mut head_start: HeadStart,
) -> (Dialer, Result<ReservedLink, DialFailure>) {
    loop {
        match dialer.dial(|| head_start.give_up()).await {
            Err(failure) if failure != DialFailure::Duplicate => {
                head_start.give_up();
                dialer.wait_before_retry(&failure).await;
            }
            outcome => return (dialer, outcome),
        }
    }
}

/// Signs on to the preferred master once the current one has no running jobs or queued returns,
/// since a return goes only to the master that sent the job.
async fn fail_back(
    mut first: Dialer,
    interval: Duration,
    in_use: StoreId,
    minion: &Minion,
) -> (Dialer, ReservedLink) {
    loop {
        sleep(interval).await;
        if !minion.jobs.has_pending_for(in_use)
            && let Ok(link) = first.dial(|| {}).await
            && !minion.jobs.has_pending_for(in_use)
        {
            return (first, link);
        }
    }
}

/// Queues the start event. Called only after a master admits the daemon, so that the event cannot
/// expire while the key is pending.
async fn send_start_event(minion: &Minion) {
    let id = &minion.ctx.settings.id;
    let time = jiff::Timestamp::now().strftime("%a %b %e %T %Y");
    let (tag, data) = (
        format!("salt/minion/{}/start", escape_tag_part(id)),
        format!("Minion {id} started at {time}"),
    );
    let event = NewEvent { tag, data: data.into(), key: None, one_master: false };
    if let Err(error) = minion.outbox.enqueue(event).await {
        tracing::warn!("the start event is not sent: {error:#}");
    }
}
